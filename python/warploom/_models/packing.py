"""Removes the padding from a batch, and puts it back."""

from typing import Any

import torch

from warploom._models.attention import NAME, Batch
from warploom._models.swap import Replacement


class Packing:
    """Lays the tokens that `kept` [batch, position] marks in one row. Making one waits for the device, once."""

    def __init__(self, kept: Any, order: Any = None) -> None:
        """`order` [batch, position] lists each row's positions in the order in which they are to lie."""
        self.shape = kept.shape
        if order is None:
            self.places = kept.flatten().nonzero()[:, 0]
        else:
            places = order + torch.arange(0, kept.numel(), kept.size(1), device=kept.device)[:, None]
            self.places = places[kept.gather(1, order)]
        self.counts = kept.sum(1, dtype=torch.int32)
        self.offsets = torch.nn.functional.pad(self.counts.cumsum(0, dtype=torch.int32), (1, 0))

    def pack(self, x: Any) -> Any:
        return x.expand(*self.shape, *x.shape[2:]).flatten(0, 1).index_select(0, self.places)[None]

    def unpack(self, x: Any) -> Any:
        """Padding gets zeros."""
        return x.new_zeros(self.shape.numel(), x.size(-1)).index_copy_(0, self.places, x[0]).unflatten(0, self.shape)


class Encoder(Replacement):
    """Runs a stack of layers that have no use for positions on real tokens alone."""

    def forward(self, hidden_states: Any, attention_mask: Any = None, **options: Any) -> Any:
        config, mask = self.config, attention_mask
        is_padding = (
            mask is not None
            and mask.dtype == torch.bool
            and mask.size(1) == 1
            and (mask.size(2) == 1 or mask.stride(2) == 0)
        )
        if mask is None and self.warploom.batch_invariant:
            is_padding, mask = True, hidden_states.new_ones(1, 1, 1, 1, dtype=torch.bool)
        if (
            not is_padding
            or config._attn_implementation != NAME
            or config.is_decoder
            or config.chunk_size_feed_forward
            or options.get("output_hidden_states", config.output_hidden_states)
            or torch.compiler.is_compiling()
            or (mask.is_cuda and torch.cuda.is_current_stream_capturing())
        ):
            return super().forward(hidden_states, attention_mask, **options)
        # The pooler reads the first position even if it is padding. It goes after the real tokens, as a query alone.
        real = mask[:, 0, 0].expand(hidden_states.shape[:2])
        kept = real.clone()
        kept[:, 0] = True
        packing = Packing(kept, real.logical_not().sort(dim=1, stable=True).indices)
        batch = Batch(real.sum(1, dtype=torch.int32), packing.offsets)
        output = super().forward(packing.pack(hidden_states), None, warploom_batch=batch, **options)
        output.last_hidden_state = packing.unpack(output.last_hidden_state)
        return output
