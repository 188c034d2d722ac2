#pragma once

#include "device/tile.cuh"
#include "ops/kv_cache/codec.cuh"

namespace warploom::device {

/// A tile of keys or values as the cache stores them.
template <class Config, int kChannels, bool kQuantised = Config::kFormat != kPlain>
struct StoredTile {
  static constexpr int kColumns = round_up(code_bits(Config::kFormat) * kChannels / 16, 16);

  PermutedTile<typename Config::Element, Config::kBlockKeys, kColumns> rows;
};

template <class Config, int kChannels>
struct StoredTile<Config, kChannels, true> : StoredTile<Config, kChannels, false> {
  u32 parameters[Config::kBlockKeys];
};

/// Writes the values of one chunk of codes to `tile`, from `column` on.
template <class Codec, class Tile>
WL_DEVICE void expand_chunk(Tile& tile, int row, int column, const uint4& chunk, typename Codec::Scales scales) {
  const u32 words[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
  const auto pair = [&](int i) { return Codec::pair(words[i / Codec::kPairs], i % Codec::kPairs, scales); };
  WL_UNROLL for (int i = 0; i < Codec::kPairs; ++i) {
    *tile.chunk(row, column + 8 * i) = {pair(4 * i), pair(4 * i + 1), pair(4 * i + 2), pair(4 * i + 3)};
  }
}

}  // namespace warploom::device
