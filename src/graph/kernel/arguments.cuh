// What the host passes to a fused kernel.
#pragma once

#include "device/divisor.cuh"

namespace warploom::device {

inline constexpr int kMostFusedThreads = 512, kMostClusterBlocks = 8, kMostArgumentBytes = 4096;
/// The threads of a block that works on square tiles: lanes are 4 down by 8 across, and warps 4 down by 2 across.
inline constexpr int kTileThreads = 256, kTileLaneBits = 3, kTileWarpBits = 1, kTileSideThreads = 16;
/// Before the words that a block's threads exchange: two barriers, and what a cluster exchanges.
inline constexpr int kMostRowReductions = 8, kClusterBytes = 16 + 2 * kMostRowReductions * kMostClusterBlocks * 4;

WL_SHARED constexpr int exchange_bytes(int values, int threads) { return kClusterBytes + 2 * values * threads * 4; }

/// How the threads cover a space of batch x rows x columns. Blocks count tiles first, then groups, then the batch.
struct Geometry {
  Divisor tiles, groups;     ///< Blocks across the columns, and down the rows.
  int lane_bits, warp_bits;  ///< How many of the low bits of a thread's lane, and of its warp, count across.
  int prefetches;            ///< Whether the round after next is worth bringing into L2.
  /// If an input repeats `copies` times every `period` groups, the groups that share it run one after another.
  Divisor copies, period;
  i64 rows, columns;
  i64 row_step;     ///< From one round of a block to its next.
  i64 tile_step;    ///< From one block to its neighbour.
  i64 vector_step;  ///< From one of a thread's vectors to its next.
  i64 chunk_step;   ///< From those vectors to the next ones, if they do not cover the row.
};

/// The words are addresses, sizes, strides and scalars, in the order that the generated code expects.
template <int kWords>
struct Entry {
  Geometry geometry;
  i64 words[kWords];
};

/// Several calls can share one launch.
template <int kWords, int kEntries>
struct FusedArguments {
  Entry<kWords> entries[kEntries];
  int first_blocks[kEntries];
};

/// How the elements of a tensor lie within a thread's tile.
enum Direction {
  kApart,
  kAcross,  ///< Neighbouring columns are neighbours in memory.
  kDown     ///< Neighbouring rows are.
};

}  // namespace warploom::device
