"""A paged cache of keys and values."""

from typing import Any, Literal

from warploom import _core
from warploom._dispatch import Array, call
from warploom._errors import InvalidArgumentError
from warploom._frameworks import allocate_bytes, dtype_name

PageTable = Any  # An array, or a pair of them.


def table_pair(page_table: Any) -> tuple[Any, Any]:
    return page_table if isinstance(page_table, tuple) and len(page_table) == 2 else (page_table, None)


class KVCache:
    """Pages of `page_size` tokens. The caller decides which sequence has which page.

    A page table is int32 [batch, pages], or a pair of them for keys and values: token t of a sequence is in slot
    t % page_size of its page t // page_size. New tokens are [batch, position, head, channel], or [token, head,
    channel]. A page id, slot or length that is out of range drops the write or reads as NaN; see `take_index_error`.

    Args:
        dtype: Of the queries and of what is appended. A PyTorch type gives PyTorch storage; any other, NumPy's on
            the CPU and CuPy's on a GPU.
        format: None stores `dtype`. The others need a 16-bit `dtype` and head sizes that are multiples of 64.
        device: Such as "cuda", "cuda:1" or "cpu".
        value_dim: `head_dim` by default.
        values_in_keys: MLA: a value is the first `value_dim` channels of its key, and calls leave `v` out.

    Attributes:
        storage: uint8 [num_pages, bytes], not initialised. A page is one row, so it can be swapped out or sent as it
            is. For a cache over pools, the key pool.
    """

    def __init__(
        self,
        num_pages: int,
        page_size: int,
        kv_heads: int,
        head_dim: int,
        *,
        dtype: Any,
        format: Literal["fp8", "int8", "int4"] | None = None,
        device: Any,
        value_dim: int | None = None,
        values_in_keys: bool = False,
    ) -> None:
        layout, page_bytes = _core.cache_layout(
            page_size, kv_heads, head_dim, dtype_name(dtype), format, value_dim or head_dim, values_in_keys
        )
        if not 0 <= num_pages < 2**31:
            raise InvalidArgumentError(f"KVCache: num_pages is {num_pages}; expected 0 to 2^31 - 1")
        self.storage = allocate_bytes((num_pages, page_bytes), dtype, device)
        self._rest: tuple[Any, Any] = (None, tuple(layout))

    @classmethod
    def from_pools(cls, keys: Any, values: Any, *, layout: Literal["NHD", "HND"] = "NHD") -> "KVCache":
        """A cache over pools that exist already, with any strides. Nothing is copied.

        Args:
            values: If this is a view of the first channels of `keys`, values are stored in keys.
            layout: "NHD" is [page, slot, head, channel], as vLLM has it and FlashInfer by default. "HND" is [page,
                head, slot, channel], as cuDNN has it.
        """
        if layout not in ("NHD", "HND") or keys.ndim != 4 or values.ndim != 4:
            raise InvalidArgumentError(
                f"KVCache.from_pools: the pools are {list(keys.shape)} and {list(values.shape)} in layout {layout!r};"
                " expected four axes each, in 'NHD' or 'HND'"
            )
        cache = cls.__new__(cls)
        cache.storage, values = (pool.swapaxes(1, 2) if layout == "HND" else pool for pool in (keys, values))
        cache._rest = (values, None)
        return cache

    def append(
        self, k: Array, v: Array | None, page_table: PageTable, starts: Array, *, cu_seqlens: Array | None = None
    ) -> None:
        """Writes tokens after the `starts[b]` that sequence b already has. `starts` is int32 [batch]."""
        call("cache_append", (k, v, self.storage, *self._rest, *table_pair(page_table), starts, cu_seqlens))

    def write(self, k: Array, v: Array | None, slots: Array) -> None:
        """Writes each token to slot `page * page_size + index`. `slots` is int32 or int64; -1 skips its token."""
        call("cache_write", (k, v, self.storage, *self._rest, slots))

    def gather(self, page_table: PageTable, lengths: Array, *, max_length: int | None = None) -> tuple[Array, Array]:
        """Keys and values as [batch, position, head, channel], with zeros past `lengths`.

        There are `max_length` positions, or as many as the table covers.
        """
        k, v = call("cache_gather", (self.storage, *self._rest, *table_pair(page_table), lengths, max_length))
        return k, v

    def copy_pages(self, sources: Array, targets: Array) -> None:
        """Copies page `sources[i]` to page `targets[i]`. A page that is written may appear only once."""
        call("cache_copy", (self.storage, *self._rest, sources, targets))
