"""Decoders over the paged cache: prompts with no padding, and single steps as CUDA graphs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import DynamicCache

from warploom._errors import InvalidArgumentError
from warploom._models.attention import NAME, Batch
from warploom._models.cache import PagedCache
from warploom._models.packing import Packing
from warploom._models.rope import rope_of
from warploom._models.swap import Replacement, is_watched


class Rotary(Replacement):
    """Its tables are computed only if a layer asks for them."""

    def accepts(self) -> bool:
        return rope_of(self.config) is not None

    def forward(self, x: Any, position_ids: Any) -> Any:
        if torch.compiler.is_compiling():
            return super().forward(x, position_ids)
        return _Lazy(lambda: super(Rotary, self).forward(x, position_ids))


class _Lazy:
    def __init__(self, make: Callable[[], Any]) -> None:
        self.make, self.value = make, None

    def __iter__(self) -> Any:
        self.value = self.value or self.make()
        return iter(self.value)


class RecordedStep:
    """Runs `step` as it is the first time, which compiles its kernels. After that it replays a graph."""

    def __init__(self, key: Any) -> None:
        self.key = key
        self.inputs: list[Any] = []
        self.graph: Any = None

    def __call__(self, step: Callable[..., Any], *inputs: Any) -> Any:
        if not self.inputs:
            self.inputs = [x if x is None else x.clone() for x in inputs]
            return step(*inputs)
        for own, given in zip(self.inputs, inputs, strict=True):
            if given is not None:
                own.copy_(given)
        if self.graph is None:
            graph = torch.cuda.CUDAGraph()
            # `torch.cuda.graph` would also wait for the device and empty the allocator's cache.
            with torch.cuda.stream(torch.cuda.Stream(self.inputs[0].device)):
                graph.capture_begin(capture_error_mode="thread_local")
                try:
                    self.output = step(*self.inputs)
                finally:
                    graph.capture_end()
            self.graph = graph
        self.graph.replay()
        return type(self.output)(last_hidden_state=self.output.last_hidden_state.clone())


class Decoder(Replacement):
    def accepts(self) -> bool:
        return not getattr(self.config, "add_cross_attention", False) and getattr(self.config, "is_causal", True)

    def prepare(self) -> None:
        self.warploom_version = object()  # A recorded step holds the addresses of one version's tensors.

    def train(self, mode: bool = True) -> Any:
        self.prepare()
        return super().train(mode)

    def can_page(self) -> bool:
        is_spread = len({str(x.device) for x in self.parameters()}) > 1
        return not (self.training or torch.is_grad_enabled() or is_spread) and self.config._attn_implementation == NAME

    def forward(self, input_ids: Any = None, *arguments: Any, **options: Any) -> Any:
        cache = options.get("past_key_values")
        if cache is None and self.warploom.batch_invariant and not arguments and self.can_page():
            mask = options.get("attention_mask")
            # Positions with no mask may mark several documents in a row.
            if (options.get("position_ids") is None if mask is None else mask.ndim == 2) and not _wants_routing(
                self, options
            ):
                cache = PagedCache(self.warploom.cache_format)
        if not isinstance(cache, PagedCache):
            return super().forward(input_ids, *arguments, **options)
        if arguments or self.training or self.config._attn_implementation != NAME:
            raise InvalidArgumentError("a Warploom cache needs keyword arguments, eval mode and Warploom's attention")
        wants_tuple = (
            not options.pop("return_dict", True)
            if options.get("return_dict") is not None
            else not self.config.return_dict
        )
        for name in ("past_key_values", "use_cache", "return_dict"):
            options.pop(name, None)
        with torch.no_grad():
            output = self._run_paged(cache, input_ids, **options)
        output = type(output)(**output, past_key_values=cache)
        return output.to_tuple() if wants_tuple else output

    def _run_paged(
        self,
        cache: PagedCache,
        input_ids: Any,
        attention_mask: Any = None,
        position_ids: Any = None,
        inputs_embeds: Any = None,
        **options: Any,
    ) -> Any:
        if (input_ids is None) == (inputs_embeds is None):
            raise InvalidArgumentError("expected exactly one of input_ids and inputs_embeds")
        tokens = inputs_embeds if input_ids is None else input_ids
        (batch, count), past = tokens.shape[:2], cache.positions
        if attention_mask is not None and attention_mask.shape != (batch, past + count):
            raise InvalidArgumentError(
                f"attention_mask has shape {list(attention_mask.shape)};"
                f" with a Warploom cache, expected {[batch, past + count]}"
            )
        cache.reserve(batch, count, tokens.device)
        real = None if attention_mask is None else attention_mask[:, past:].to(tokens.device)
        if position_ids is None and real is not None and self.warploom.batch_invariant and rope_of(self.config):
            position_ids = cache.lengths[:, None] + (real != 0).cumsum(1) - 1
        elif position_ids is None:
            position_ids = torch.arange(past, past + count, device=tokens.device)[None]

        inputs = tokens, position_ids, real
        if count > 1 and (real is not None or self.warploom.batch_invariant):
            output = self._run_packed(cache, options, *inputs)
        elif count == 1 and (step := self._recorded_step(cache, inputs, options)):
            output = step(partial(self._run_rows, cache, options), *inputs)
        else:
            output = self._run_rows(cache, options, *inputs)
        cache.positions, cache.last_mask = past + count, attention_mask
        return output

    def _run_layers(self, batch: Batch, added: Any, options: dict[str, Any], tokens: Any, positions: Any) -> Any:
        """`added` is how many tokens each sequence gains, unless this fails."""
        # With four axes, transformers passes a mask on as it is. No layer reads this one.
        inputs = {"position_ids": positions, "attention_mask": batch.lengths[None, None, None]}
        inputs["inputs_embeds" if tokens.is_floating_point() else "input_ids"] = tokens
        batch.lengths += added
        try:
            return super().forward(**inputs, **options, use_cache=False, return_dict=True, warploom_batch=batch)
        except BaseException:
            batch.lengths -= added
            raise

    def _run_rows(self, cache: PagedCache, options: dict[str, Any], tokens: Any, positions: Any, real: Any) -> Any:
        """For one position, or several with no padding."""
        new_tokens = None if real is None else (real[:, 0] != 0).int()
        added = tokens.size(1) if new_tokens is None else new_tokens
        return self._run_layers(Batch(cache.lengths, None, cache, new_tokens), added, options, tokens, positions)

    def _run_packed(self, cache: PagedCache, options: dict[str, Any], tokens: Any, positions: Any, real: Any) -> Any:
        packing = Packing(tokens.new_ones(tokens.shape[:2], dtype=torch.bool) if real is None else real != 0)
        if options.get("token_type_ids") is not None:
            options["token_type_ids"] = packing.pack(options["token_type_ids"])
        batch = Batch(cache.lengths, packing.offsets, cache)
        output = self._run_layers(batch, packing.counts, options, packing.pack(tokens), packing.pack(positions))
        output.last_hidden_state = packing.unpack(output.last_hidden_state)
        if output.hidden_states is not None:
            output.hidden_states = tuple(x if x is None else packing.unpack(x) for x in output.hidden_states)
        return output

    def _recorded_step(self, cache: PagedCache, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """None if the step has to run as it is."""
        if not (self.warploom.cuda_graphs and inputs[0].is_cuda) or any(
            x is not None and x is not False for x in options.values()
        ):
            return None
        if torch.is_autocast_enabled() or torch.cuda.is_current_stream_capturing():
            return None
        key = (
            self.warploom_version,
            torch.is_inference_mode_enabled(),
            [x if x is None else (x.shape, x.dtype) for x in inputs],
        )
        if cache.step is None or cache.step.key != key:
            if not self._is_replayable():
                return None
            cache.step = RecordedStep(key)
        return cache.step

    def _is_replayable(self) -> bool:
        """Whether all that a step does is launch kernels."""
        config = self.config
        if (
            config.output_hidden_states
            or _wants_routing(self, {})
            or (hasattr(config, "rope_parameters") and not rope_of(config))
        ):
            return False
        return all(
            type(module).__module__.startswith(("torch.nn.", "transformers."))
            and (module is self or not is_watched(module))
            and (isinstance(module, Replacement) or not type(module).__name__.endswith("Experts"))
            for module in self.modules()
        )


def _wants_routing(model: Any, options: dict[str, Any]) -> bool:
    """Those logits are one for each position, padding included."""
    return bool(options.get("output_router_logits") or getattr(model.config, "output_router_logits", False))


def cache_for(model: Any) -> PagedCache:
    decoder = next((module for module in model.modules() if isinstance(module, Decoder)), None)
    if decoder is None:
        raise InvalidArgumentError(
            f"paged_cache: {type(model).__name__} has no accelerated decoder; call accelerate first"
        )
    return PagedCache(decoder.warploom.cache_format)


class Generator(Replacement):
    """Has `generate` use the paged cache in place of its default one."""

    def _prepare_cache_for_generation(self, config: Any, inputs: dict[str, Any], *rest: Any, **more: Any) -> Any:
        is_default = inputs.get("past_key_values") is None and config.cache_implementation in (None, "dynamic")
        result = super()._prepare_cache_for_generation(config, inputs, *rest, **more)
        decoder, mask = self.base_model, inputs.get("attention_mask")
        if (
            is_default
            and type(inputs.get("past_key_values")) is DynamicCache
            and isinstance(decoder, Decoder)
            and decoder.can_page()
            and not _wants_routing(self, inputs)
            # After padding on the right, the next token comes from a position that the paged cache leaves out.
            and (mask is None or (mask.ndim == 2 and bool(mask[:, -1].all())))
        ):
            inputs["past_key_values"] = cache_for(decoder)
        return result
