"""The paged cache, as transformers' `generate` wants to see one."""

from typing import Any

import torch
from transformers import Cache

from warploom._errors import InvalidArgumentError
from warploom._kv_cache import KVCache

PAGE_SIZE = 64


class PagedCache(Cache):  # type: ignore[misc]
    """Holds each sequence's real tokens, and no padding. Page p of sequence b is number p x batch + b."""

    def __init__(self, format: Any = None) -> None:
        super().__init__(layers=[])
        self.format = format
        self.reset()

    def reset(self) -> None:
        self.pages: dict[int, KVCache] = {}
        self.positions = 0  # With padding.
        self.lengths: Any = None
        self.table: Any = None
        self.last_mask: Any = None
        self.step: Any = None  # A recorded decode step, which holds the addresses of all of these.

    def reserve(self, batch: int, new_positions: int, device: Any) -> None:
        if self.lengths is None:
            self.lengths = torch.zeros(batch, dtype=torch.int32, device=device)
        if batch != len(self.lengths):
            raise InvalidArgumentError(f"the batch has {batch} sequences; expected the cache's {len(self.lengths)}")
        needed = -(-(self.positions + new_positions) // PAGE_SIZE)
        if self.table is None or needed > self.table.size(1):
            # Growing copies the pages and records the step again, so it leaves room.
            self._set_table(needed + max(needed // 4, 4))
            for pages in self.pages.values():
                old, pages.storage = pages.storage, pages.storage.new_empty(self.table.numel(), pages.storage.size(1))
                pages.storage[: len(old)] = old

    def _set_table(self, width: int) -> None:
        numbers = torch.arange(width * len(self.lengths), dtype=torch.int32, device=self.lengths.device)
        self.table, self.step = numbers.view(width, -1).t().contiguous(), None

    def pages_of(self, layer: int, k: Any) -> KVCache:
        if layer not in self.pages:
            self.pages[layer] = KVCache(
                self.table.numel(), PAGE_SIZE, *k.shape[-2:], dtype=k.dtype, format=self.format, device=k.device
            )
        return self.pages[layer]

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.positions

    def update(self, *_arguments: Any, **_options: Any) -> Any:
        raise InvalidArgumentError(
            "a Warploom cache is given to a model that is not accelerated; expected a DynamicCache"
        )

    def crop(self, tokens_to_remove: int) -> None:
        """A positive number is how many positions stay."""
        count = min(-tokens_to_remove, self.positions) if tokens_to_remove <= 0 else self.positions - tokens_to_remove
        if count > 0:
            mask = self.last_mask
            self.lengths -= (
                count
                if mask is None
                else (mask[:, self.positions - count : self.positions] != 0).sum(1, dtype=torch.int32)
            )
            self.positions -= count

    def batch_select_indices(self, indices: Any) -> None:
        if self.lengths is None:
            return
        indices = torch.arange(len(self.lengths), device=self.lengths.device)[
            torch.as_tensor(indices).to(self.lengths.device)
        ]
        width, is_same_size = self.table.size(1), len(indices) == len(self.lengths)
        for pages in self.pages.values():
            by_sequence = pages.storage.unflatten(0, (width, -1))
            if is_same_size:
                used = by_sequence[: -(-self.positions // PAGE_SIZE)]
                used.copy_(used[:, indices])
            else:
                pages.storage = by_sequence[:, indices].flatten(0, 1)
        self.last_mask = None if self.last_mask is None else self.last_mask[indices]
        if is_same_size:
            self.lengths.copy_(self.lengths[indices])
        else:
            self.lengths = self.lengths[indices]
            self._set_table(width)

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.lengths is not None:
            self.batch_select_indices(torch.arange(len(self.lengths)).repeat_interleave(repeats))

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"step": None}
