"""Warploom's operations as PyTorch operators, for autograd, torch.compile, dispatch modes and tensor subclasses."""

from collections.abc import Callable
from typing import Any

import torch

from warploom import _core

_CACHE = "Tensor(a!) storage, Tensor(b!)? value_pool, int[]? layout"
_TABLES = "Tensor page_table, Tensor? value_table"
_ROPE = "float[]? rope, Tensor? positions, Tensor? rope_bases"
SCORES = "bool causal, float? scale, SymInt? window_left, SymInt? window_right, str alignment"
RULES = "str? score_mod, str? mask_mod, Tensor[] arrays"


def operator(name: str, schema: str, shapes: Callable[..., Any], adapt: Callable[[Any], Any] = lambda x: x) -> Any:
    """`shapes` makes empty results from the arguments. `adapt` fits the library's results to the schema."""

    def run(*arguments: Any) -> Any:
        return adapt(getattr(_core, name)(arguments, True))

    written = ("storage", "value_pool") if _CACHE in schema else ()
    registered = torch.library.custom_op(f"warploom::{name}", run, mutates_args=written, schema=schema)
    registered.register_fake(shapes)
    return registered


def listed(results: Any) -> list[Any]:
    return list(results) if isinstance(results, tuple) else [results]


def _nothing(*_arguments: Any) -> None:
    return None


def attention_results(q: Any, channels: int, statistics: int) -> list[Any]:
    out = torch.empty_like(q) if q.size(-1) == channels else q.new_empty(*q.shape[:-1], channels)
    rows, dtype = (*q.shape[:-3], q.size(-2), q.size(-3)), q.dtype if q.itemsize == 8 else torch.float32
    return [out, *(q.new_empty(rows, dtype=dtype) for _ in range(statistics))]


block_mask = operator(
    "block_mask",
    f"(Tensor like, SymInt batch, SymInt heads, SymInt queries, SymInt keys, Tensor? mask, {RULES}) -> Tensor",
    lambda like, batch, heads, *rest: like.new_empty(
        batch, heads, *((size + 127) // 128 for size in rest[:2]), dtype=torch.uint8
    ),
)


def _spec_of(storage: Any, value_pool: Any, layout: Any) -> tuple[int, int, int, Any, int]:
    """Page size, heads, key channels, type and value channels."""
    if layout is None:
        return storage.size(1), storage.size(2), storage.size(3), storage.dtype, value_pool.size(3)
    page_size, heads, channels, dtype, _, value_channels, _ = layout
    return page_size, heads, channels, getattr(torch, _core.DTYPE_NAMES[dtype]), value_channels


# An operator that writes to its arguments may not return a list, so this one always gives the log-sum-exp.
_paged_attention = operator(
    "paged_attention",
    f"(Tensor q, {_CACHE}, {_TABLES}, Tensor kv_lengths, Tensor? k, Tensor? v, Tensor? q_lengths,"
    f" Tensor? cu_seqlens_q, Tensor? q_bias, Tensor? k_bias, Tensor? v_bias, {_ROPE}, int? logn_length,"
    f" Tensor? read_only_lengths, {SCORES}, float? softcap, Tensor? alibi_slopes, Tensor? sinks,"
    f" bool batch_invariant, {RULES}, str engine, bool return_lse) -> (Tensor, Tensor)",
    lambda q, *rest: tuple(attention_results(q, _spec_of(*rest[:3])[-1], 1)),
)


def paged_attention(*arguments: Any) -> Any:
    results = _paged_attention(*arguments[:-1], True)
    return results if arguments[-1] else results[0]


merge_attention = operator(
    "merge_attention",
    "(Tensor out, Tensor lse, Tensor other_out, Tensor other_lse) -> (Tensor, Tensor)",
    lambda out, lse, *_: (torch.empty_like(out), lse.new_empty(lse.shape)),
)

cache_append = operator(
    "cache_append",
    f"(Tensor k, Tensor? v, {_CACHE}, {_TABLES}, Tensor starts, Tensor? cu_seqlens) -> ()",
    _nothing,
    _nothing,
)
cache_write = operator("cache_write", f"(Tensor k, Tensor? v, {_CACHE}, Tensor slots) -> ()", _nothing, _nothing)
cache_copy = operator("cache_copy", f"({_CACHE}, Tensor sources, Tensor targets) -> ()", _nothing, _nothing)


def _gathered(storage: Any, value_pool: Any, layout: Any, table: Any, *rest: Any) -> tuple[Any, ...]:
    page_size, heads, channels, dtype, value_channels = _spec_of(storage, value_pool, layout)
    positions = table.size(1) * page_size if rest[-1] is None else rest[-1]
    return tuple(
        storage.new_empty(table.size(0), positions, heads, size, dtype=dtype) for size in (channels, value_channels)
    )


cache_gather = operator(
    "cache_gather",
    f"(Tensor storage, Tensor? value_pool, int[]? layout, {_TABLES}, Tensor lengths, SymInt? max_length)"
    " -> (Tensor, Tensor)",
    _gathered,
)

apply_rope = operator(
    "apply_rope",
    f"(Tensor x, {_ROPE}, Tensor? starts, Tensor? cu_seqlens, bool backward) -> Tensor",
    lambda x, *_: torch.empty_like(x),
)


def _keep_rope(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    _, ctx.rope, *places, ctx.was_backward = inputs
    ctx.save_for_backward(*places)


def _rope_gradient(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    return apply_rope(gradient, ctx.rope, *ctx.saved_tensors, not ctx.was_backward), *[None] * 6


apply_rope.register_autograd(_rope_gradient, setup_context=_keep_rope)


sparse_linear = operator(
    "sparse_linear",
    "(Tensor x, Tensor weight, SymInt rows) -> Tensor",
    lambda x, _, rows: x.new_empty(x.size(0), rows, dtype=torch.int32 if x.dtype == torch.int8 else x.dtype),
)

interleaved_attention = operator(
    "interleaved_attention",
    "(Tensor qkv, int heads, float? scale, Tensor? cu_seqlens, Tensor? qkv_scale, Tensor? out_scale, str engine)"
    " -> Tensor",
    lambda qkv, *_: qkv.new_empty(qkv.size(0) // 3, *qkv.shape[1:]),
)
