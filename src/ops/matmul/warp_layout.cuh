#pragma once

#include "device/tile.cuh"
#include "ops/matmul/codes.cuh"
#include "ops/matmul/epilogue.cuh"

namespace warploom::device {

/// Like `PermutedTile`, for any number of rows. Neighbouring rows are permuted far apart, so that the plain loads which
/// go with quantised weights have no bank conflicts either.
template <class T, int kRowCount, int kColumnCount>
struct alignas(128) TokenTile {
  using Element = T;
  static constexpr int kRows = kRowCount, kColumns = kColumnCount, kChunkColumns = 16 / sizeof(T),
                       kRowChunks = kColumns / kChunkColumns;

  uint4 chunks[kRows][kRowChunks];

  WL_DEVICE uint4* chunk(u32 row, u32 column) {
    return &chunks[row][column / kChunkColumns ^ (0x73516240U >> row % 8 * 4 & 7)];
  }
};

template <class Config>
struct WarpProductLayout {
  using A = typename Config::A;
  using B = typename Config::B;
  using T = typename A::Type;
  static constexpr int kRows = Config::kTileRows, kSideColumns = Config::kTileColumns / Config::kSides;
  static constexpr int kWarps = Config::kWarpsDown * Config::kWarpsAcross * Config::kWarpsDeep,
                       kThreads = kWarps * kWarpSize;
  static constexpr int kStrips = divide_up(kRows, 16) / Config::kWarpsDown,
                       kWarpColumns = kSideColumns / Config::kWarpsAcross;
  static constexpr bool kWidens = sizeof(T) > sizeof(typename B::Type);
  static constexpr int kPerElement = B::kPacking == kWholeElements ? 1 : 2;
  /// A step is 64 bytes of each row of `b`. Each warp takes its own steps of a stage.
  static constexpr int kStepDepth = 64 / sizeof(typename B::Type) * kPerElement;
  static constexpr int kDepth = kStepDepth * Config::kSteps * Config::kWarpsDeep;
  /// So many neighbours along the depth have one scale.
  static constexpr int kSpan =
      greatest_common_divisor(greatest_common_divisor(A::kDepthToScale, B::kDepthToScale), kStepDepth);
  static constexpr int kSpans = kDepth / kSpan;

  using TileA =
      Choose<A::kMajor == kDepthMajor, TokenTile<T, kRows, kDepth>, PermutedTile<T, kDepth, round_up(kRows, 16)>>;
  using TileB = Choose<B::kMajor == kDepthMajor, PermutedTile<typename B::Type, kSideColumns, kDepth / kPerElement>,
                       PermutedTile<typename B::Type, kDepth, kSideColumns>>;
  using Weights = Widening<B, T, B::kScaled>;  ///< Its scales make up for any shrinkage.
  using Writer = Epilogue<Config, kWarpColumns>;
  using Sums = Accumulator<kWarpColumns * Config::kSides, typename Config::Sum>;

  struct Stage {
    TileA a;
    TileB b[Config::kSides];
  };

  /// The padding spreads a row's spans over the banks.
  template <bool kUsed, int kLines>
  struct alignas(8) Scales {
    float scales[kUsed ? kSpans : 1][kUsed ? kLines + 2 : 2];
    u32 offsets[kUsed && B::kHasZeros ? kSpans : 1][kUsed && B::kHasZeros ? kLines + 2 : 2];
  };
  struct StageScales {
    Scales<A::kScaled, kRows> a;
    Scales<B::kScaled, kSideColumns> b[Config::kSides];
  };

  union Shared {
    struct {
      Stage stages[Config::kStages];
      StageScales scales[2];
    } ring;
    struct {
      typename Writer::Slots slots[kWarps / Config::kWarpsDeep];
      uint4 sums[Config::kWarpsDeep == 1 ? 1 : kWarps][Config::kWarpsDeep == 1 ? 1 : kStrips * Sums::kCount / 4]
                [kWarpSize];
    } ending;
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes);
};

}  // namespace warploom::device
