#pragma once

#include "device/pipeline.cuh"
#include "device/tile.cuh"
#include "ops/attention/staged_scores.cuh"

namespace warploom::device {

template <class Config>
struct HopperLayout {
  using T = typename Config::Element;
  static constexpr int kWarpgroups = Config::kWarpgroups, kStages = Config::kStages, kKeys = Config::kBlockKeys;
  static constexpr int kRows = 64 * kWarpgroups, kDepth = round_up(Config::kKeyChannels, 16);
  static constexpr int kBoxRows = greatest_common_divisor(Config::kPageSize, kKeys);
  /// A warp starts its boxes one after another, and alone could not keep up with small ones.
  static constexpr int kLoadingWarps = Config::kKeyLoad == kLoadByThreads || kKeys > 2 * kBoxRows ? 4 : 1;
  static constexpr int kThreads = (kWarpgroups + 1) * kWarpgroupSize;
  /// The producer describes tile n once every warpgroup has begun tile n - 2, and so may be writing out tile n - 3.
  static constexpr u32 kWorkSlots = 4;

  static constexpr bool kStagesScores = Config::kStaged != kStagedNothing;

  struct Shared {
    SwizzledTile<T, 64, kDepth> q[kWarpgroups];
    SwizzledTile<T, kKeys, kDepth> k[kStages];
    SwizzledTile<T, kKeys, Config::kSliceChannels> v[kStages];
    [[no_unique_address]] OptionalArray<StagedTile<Config, kRows>, kStagesScores ? kStages : 0> staged;
    Work work[kWorkSlots];  ///< Announced together with Q. One with no key blocks ends the kernel.
    Pipeline<1> q_pipelines[kWarpgroups];
    Pipeline<kStages> k_pipeline, v_pipeline;
    KeyStep steps[kStages];  ///< Announced together with K, under a block mask.
    ptx::Barrier ragged_values;
    u32 next_tiles[2];  ///< From the first loading warp to the others.
  };
  static_assert(sizeof(Shared) == Config::kSharedBytes);
};

}  // namespace warploom::device
