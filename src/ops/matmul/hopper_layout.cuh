#pragma once

#include "device/pipeline.cuh"
#include "device/tile.cuh"
#include "ops/matmul/epilogue.cuh"

namespace warploom::device {

template <class Config>
struct HopperProductLayout {
  using A = typename Config::A;
  using B = typename Config::B;
  static constexpr int kRows = Config::kTileRows, kColumns = Config::kTileColumns,
                       kSideColumns = kColumns / Config::kSides;
  static constexpr int kDepth = 128 / sizeof(typename A::Type);
  static constexpr int kWarpgroups = kRows == 64 ? 1 : 2, kStrips = kRows / 64 / kWarpgroups;
  static constexpr int kThreads = (kWarpgroups + 1) * kWarpgroupSize;
  /// The two blocks of a cluster make neighbouring tiles, and fetch what those share once.
  static constexpr int kBlocksDown = Config::kSharesB ? 2 : 1, kBlocksAcross = Config::kSharesA ? 2 : 1;
  static constexpr int kBlocks = kBlocksDown * kBlocksAcross;
  /// So many neighbouring columns have one scale.
  static constexpr int kScaleColumns = greatest_common_divisor(B::kRowsToScale, kSideColumns);
  static constexpr bool kThreadsLoad = A::kIndexed || A::kScaled || B::kScaled || Config::kGrouping == kGroupedDepth;
  static constexpr int kLoadingWarps = kThreadsLoad ? 4 : 1;

  template <class Format, int kLines>
  using Tile = Choose<Format::kMajor == kDepthMajor, SwizzledTile<typename Format::Type, kLines, kDepth>,
                      SwizzledTile<typename Format::Type, kDepth, kLines>>;
  using TileA = Tile<A, kRows>;
  using TileB = Tile<B, kSideColumns>;
  using Writer = Epilogue<Config, kSideColumns>;

  struct Shared {
    TileA a[Config::kStages];
    TileB b[Config::kStages][Config::kSides];  ///< One product spans both sides.
    typename Writer::Slots slots[4 * kWarpgroups];
    Pipeline<Config::kStages> pipeline;
    float a_scales[A::kScaled ? Config::kStages : 1][A::kScaled ? kRows : 2];
    float b_scales[B::kScaled ? Config::kStages : 1][B::kScaled ? kColumns / kScaleColumns : 2];
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes);

  /// Calls `visit(work)` for each of this block's tiles.
  template <class Visit>
  static WL_DEVICE void for_each_tile(const ProductArguments& args, const Visit& visit) {
    Schedule<Config::kGrouping, kRows * kBlocksDown, kSideColumns * kBlocksAcross> schedule(args);
    Work work;
    for (int number = blockIdx.x / kBlocks; schedule.find(number, work); number += gridDim.x / kBlocks) {
      work.row += blockIdx.x % kBlocksDown * kRows;
      work.column += blockIdx.x % kBlocksAcross * kSideColumns;
      if (!visit(work)) break;
    }
  }
};

}  // namespace warploom::device
