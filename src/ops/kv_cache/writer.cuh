#pragma once

#include "ops/kv_cache/arguments.cuh"
#include "ops/kv_cache/codec.cuh"
#include "ops/rope/rotary.cuh"

namespace warploom::device {

/// A warp adds one head of one token to a cache.
template <class Config>
WL_DEVICE void store_token(const CacheArguments& cache, const NewTokens& tokens, const RopeTable<Config>& rope,
                           const Token& token, int head) {
  using T = typename Config::Element;
  // Every load comes before the first use of any.
  const TokenRow<Config> key_source(tokens.keys, token, head);
  WarpRow<Config::kKeyChannels> key;
  WarpRow<Config::kValueChannels> value;
  key.fill(key_source);
  if constexpr (!Config::kValuesInKeys) value.fill(TokenRow<Config>(tokens.values, token, head));
  const Destination to = destination_of(cache, tokens, Config::kPageSize, token);
  Rotary<Config>(tokens.rope, rope, token).apply(key, key_source);
  if (to.state == Destination::kBad) *cache.error_flag = 1;
  if (to.state != Destination::kWrite) return;

  const auto store = [&](const auto& row, const Pool& pool, int page) {
    Codec<T, Config::kFormat>::template store<Config::kAlignedPools>(
        row, address_of<T>(pool.rows, page, head, to.slot), pool.rows.column,
        address_of<u32>(pool.parameters, page, head, to.slot));
  };
  store(key, cache.keys, to.key_page);
  if constexpr (!Config::kValuesInKeys) store(value, cache.values, to.value_page);
}

}  // namespace warploom::device
