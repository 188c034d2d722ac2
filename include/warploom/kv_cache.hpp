#pragma once

#include <cstdint>
#include <optional>

#include "warploom/export.hpp"
#include "warploom/stream.hpp"
#include "warploom/tensor.hpp"

namespace warploom {

/// How keys and values are stored. The quantised formats keep 4 more bytes for each token and head.
enum class CacheFormat : std::uint8_t { plain, fp8, int8, int4 };

struct WARPLOOM_API CacheSpec {
  int page_size = 64;
  int kv_heads = 1;
  int head_dim = 128;
  DType dtype = bf16;  ///< Of the queries, and of what is appended.
  CacheFormat format = CacheFormat::plain;
  int value_dim = 0;            ///< Zero means `head_dim`.
  bool values_in_keys = false;  ///< MLA: a value is the first `value_dim` channels of its key.

  std::int64_t page_bytes() const;
};

/// Where each sequence's pages are: int32 [batch, pages]. Token t is in slot t % page_size of page t / page_size.
struct PageTable {
  PageTable(const Tensor& both) : keys(both), values(both) {}
  PageTable(const Tensor& key_pages, const Tensor& value_pages) : keys(key_pages), values(value_pages) {}

  Tensor keys, values;
};

/// A paged cache of keys and values: a view of memory that the caller owns. That memory needs no initialisation.
///
/// A page id, slot or length that is out of range drops the write or reads as NaN, and sets the flag of
/// `take_index_error`. New tokens are [batch, position, head, channel], or [token, head, channel]. With values in keys,
/// `v` is left out.
class WARPLOOM_API KVCache {
 public:
  /// `storage` is uint8 [pages, spec.page_bytes()], and each page starts at a multiple of 16 bytes.
  KVCache(const Tensor& storage, const CacheSpec& spec);
  /// Over pools that exist already, each [page, slot, head, channel] with any strides. If `values` is a view of the
  /// first channels of `keys`, it is stored once.
  KVCache(const Tensor& keys, const Tensor& values);

  /// Writes tokens after the `starts[b]` that sequence b already has. `starts` is int32 [batch].
  void append(const Tensor& k, const std::optional<Tensor>& v, const PageTable& page_table, const Tensor& starts,
              const std::optional<Tensor>& cu_seqlens = {}, Stream stream = {}) const;
  /// Writes each token to slot `page * page_size + index`. `slots` is int32 or int64, shaped like the tokens. A slot of
  /// -1 skips its token.
  void write(const Tensor& k, const std::optional<Tensor>& v, const Tensor& slots, Stream stream = {}) const;
  /// Reads sequences into `k` and `v`, each [batch, position, head, channel], with zeros past `lengths`.
  void gather(const Tensor& k, const Tensor& v, const PageTable& page_table, const Tensor& lengths,
              Stream stream = {}) const;
  /// Copies page `from[i]` to page `to[i]`; both are int32 or int64. A page that is written may appear only once.
  void copy_pages(const Tensor& from, const Tensor& to, Stream stream = {}) const;

  /// One side of the cache. Quantised codes appear packed into elements of the cache's type.
  struct Pool {
    Tensor rows;        ///< [page, slot, head, element]
    Tensor parameters;  ///< int32 [page, slot, head], if quantised.
  };

  const CacheSpec& spec() const { return spec_; }
  const Pool& keys() const { return keys_; }
  const Pool& values() const { return values_; }

 private:
  CacheSpec spec_;
  Pool keys_, values_;
};

}  // namespace warploom
