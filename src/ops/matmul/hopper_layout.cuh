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
  static constexpr int kProducerWarps = Config::kProducerWarps,
                       kThreads = kWarpgroups * kWarpgroupSize + kProducerWarps * kWarpSize;
  /// The two blocks of a cluster make neighbouring tiles, and fetch what those share once.
  static constexpr int kBlocksDown = Config::kSharesB ? 2 : 1, kBlocksAcross = Config::kSharesA ? 2 : 1;
  static constexpr int kBlocks = kBlocksDown * kBlocksAcross;
  /// So many neighbouring columns have one scale.
  static constexpr int kScaleColumns = greatest_common_divisor(B::kRowsToScale, kSideColumns);
  static constexpr bool kWidens = sizeof(typename A::Type) > sizeof(typename B::Type), kScalesSums = !kWidens &&
                                                                                                     (A::kScaled ||
                                                                                                      B::kScaled);
  static constexpr bool kThreadsWriteTiles = kWidens || A::kIndexed || Config::kGrouping == kGroupedDepth;
  static constexpr int kLoadingWarps = kThreadsWriteTiles ? kProducerWarps : kScalesSums ? 3 : 1;

  using Right = Choose<kWidens, typename A::Type, typename B::Type>;
  template <class T, Major kMajor, int kLines>
  using Tile = Choose<kMajor == kDepthMajor, SwizzledTile<T, kLines, kDepth>, SwizzledTile<T, kDepth, kLines>>;
  using TileA = Tile<typename A::Type, A::kMajor, kRows>;
  using TileB = Tile<Right, B::kMajor, kSideColumns>;
  using Writer = Epilogue<Config, kSideColumns>;

  /// What a stage's weights are widened from: 16-byte chunks of codes, each with its scales and its zero.
  static constexpr int kChunkDepth = B::kPacking == kWholeElements ? 16 : 32,
                       kChunkScales = kChunkDepth == 32 && B::kDepthToScale == 16 ? 2 : 1;
  static constexpr int kCodePasses =
      kWidens ? divide_up(kColumns * kDepth / kChunkDepth, kProducerWarps* kWarpSize) : 1;
  struct CodeSlot {
    static constexpr int kPlaces = kWidens ? kProducerWarps * kWarpSize : 1;
    uint4 chunks[kCodePasses][kPlaces];
    u32 scales[kCodePasses * kChunkScales][B::kScaled ? kPlaces : 1], zeros[kCodePasses][B::kHasZeros ? kPlaces : 1];
  };

  struct Shared {
    TileA a[Config::kStages];
    TileB b[Config::kStages][Config::kSides];  ///< One product spans both sides.
    typename Writer::Slots slots[4 * kWarpgroups];
    CodeSlot codes[Config::kCodeStages];
    Pipeline<Config::kStages> pipeline;
    float a_scales[Config::kStages][kScalesSums && A::kScaled ? kRows : 2];
    float b_scales[Config::kStages][kScalesSums && B::kScaled ? kColumns / kScaleColumns : 2];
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
