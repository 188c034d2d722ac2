#pragma once

#include "ops/kv_cache/arguments.cuh"
#include "ops/kv_cache/codec.cuh"
#include "ops/rope/rotary.cuh"

namespace warploom::device {

/// A warp adds one token to a cache, a head at a time.
template <class Config>
class TokenWriter {
 public:
  WL_DEVICE TokenWriter(const CacheArguments& cache, const NewTokens& tokens, const Token& token)
      : cache_(cache), tokens_(tokens), token_(token), to_(destination_of(cache, tokens, Config::kPageSize, token)) {}

  WL_DEVICE void write_key(int head, const Rotary<Config>& rotary) const {
    store(rotary.apply(BiasedRow<T>(tokens_.keys, token_, head)), cache_.keys, to_.key_page, head);
  }

  WL_DEVICE void write_value(int head) const {
    if constexpr (!Config::kValuesInKeys) {
      WarpRow<Config::kValueChannels> row;
      row.fill(BiasedRow<T>(tokens_.values, token_, head));
      store(row, cache_.values, to_.value_page, head);
    }
  }

 private:
  using T = typename Config::Element;

  /// The destination is tested last, so that the row's loads do not wait for the page table's.
  template <class Row>
  WL_DEVICE void store(const Row& row, const Pool& pool, int page, int head) const {
    if (to_.state == Destination::kBad) *cache_.error_flag = 1;
    if (to_.state != Destination::kWrite) return;
    Codec<T, Config::kFormat>::store(row, address_of<T>(pool.rows, page, head, to_.slot), pool.rows.column,
                                     address_of<u32>(pool.parameters, page, head, to_.slot));
  }

  const CacheArguments& cache_;
  const NewTokens& tokens_;
  Token token_;
  Destination to_;
};

}  // namespace warploom::device
