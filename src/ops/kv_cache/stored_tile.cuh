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

/// A warpgroup turns a quantised tile into values.
template <class Config, int kChannels, class Tile>
WL_DEVICE void expand_tile(Tile& tile, StoredTile<Config, kChannels>& stored) {
  using Codec = device::Codec<typename Config::Element, Config::kFormat>;
  constexpr int kChunkChannels = 8 * Codec::kPairs, kRowThreads = 2 * Tile::kRows <= kWarpgroupSize ? 2 : 1;
  constexpr int kChunks = kChannels / kChunkChannels / kRowThreads;
  WL_NO_UNROLL for (int task = static_cast<int>(threadIdx.x); task < Tile::kRows * kRowThreads;
                    task += kWarpgroupSize) {
    const int row = task % Tile::kRows, first = task / Tile::kRows * kChunks;
    const auto scales = Codec::scales(stored.parameters[row], stored.parameters[row]);
    // The compiler will not move a load past a store to shared memory, so the next chunk is asked for early.
    uint4 next = *stored.rows.chunk(row, 8 * first);
    WL_UNROLL for (int i = 0; i < kChunks; ++i) {
      const uint4 chunk = next;
      if (i + 1 < kChunks) next = *stored.rows.chunk(row, 8 * (first + i + 1));
      expand_chunk<Codec>(tile, row, (first + i) * kChunkChannels, chunk, scales);
    }
  }
}

}  // namespace warploom::device
