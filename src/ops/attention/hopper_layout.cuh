#pragma once

#include "device/pipeline.cuh"
#include "device/tile.cuh"
#include "ops/attention/staged_scores.cuh"

namespace warploom::device {

template <class Config>
struct HopperLayout {
  using T = typename Config::Element;
  static constexpr int kWarpgroups = Config::kWarpgroups, kStages = Config::kStages, kKeys = Config::kBlockKeys;
  static constexpr int kRows = 64 * kWarpgroups, kDepth = round_up(Config::kKeyChannels, 32 / sizeof(T));
  static constexpr int kQueryStages = Config::kQueryStages;
  static constexpr bool kHasCodes = sizeof(T) == 1;
  static constexpr int kTurningWarps = 3;
  static constexpr int kBoxRows = greatest_common_divisor(Config::kPageSize, kKeys);
  /// A warp starts its boxes one after another, and alone could not keep up with small ones.
  static constexpr int kLoadingWarps = Config::kKeyLoad == kLoadByThreads || kKeys > 2 * kBoxRows ? 4 : 1;
  static constexpr int kThreads = (kWarpgroups + 1) * kWarpgroupSize;
  /// The producer describes a tile once every warpgroup has begun the one `kQueryStages` + 1 earlier, and so may be
  /// writing out the one before that.
  static constexpr u32 kWorkSlots = kQueryStages == 1 ? 4 : 8;
  static_assert(kQueryStages + 3 <= kWorkSlots);

  static constexpr bool kStagesScores = Config::kStaged != kStagedNothing;

  struct Shared {
    SwizzledTile<T, 64, kDepth, Config::kKeyLine> q[kQueryStages][kWarpgroups];
    SwizzledTile<T, kKeys, kDepth, Config::kKeyLine> k[kStages];
    SwizzledTile<T, kKeys, Config::kSliceChannels, Config::kValueLine> v[kStages];
    [[no_unique_address]] OptionalArray<SwizzledTile<T, Config::kSliceChannels, kKeys, kKeys <= 64 ? 64 : 128>,
                                        kHasCodes ? kStages : 0>
        turned;
    [[no_unique_address]] OptionalArray<StagedTile<Config, kRows>, kStagesScores ? kStages : 0> staged;
    Work work[kWorkSlots];  ///< Announced together with Q. One with no key blocks ends the kernel.
    Pipeline<kQueryStages> q_pipelines[kWarpgroups];
    Pipeline<kStages> k_pipeline, v_pipeline, turned_pipeline;
    KeyStep steps[kStages];  ///< Announced together with K, under a block mask.
    ptx::Barrier ragged_values;
    u32 next_tiles[2];          ///< From the first loading warp to the others.
    bool ends_values[kStages];  ///< Announced in place of a block, to the warps that turn them.
  };
  static_assert(sizeof(Shared) == Config::kSharedBytes);
};

}  // namespace warploom::device
