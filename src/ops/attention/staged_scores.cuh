// On Hopper, a block of the bias or the mask can come with its keys, through the copy engine. Threads that read it from
// global memory keep L1, which is also the shared memory, from the tensor cores.
#pragma once

#include "device/pipeline.cuh"
#include "device/tile.cuh"
#include "ops/attention/block_walk.cuh"

namespace warploom::device {

/// Queries by keys, as in memory, even if the problem is transposed.
template <class Config, int kRows>
using StagedTile =
    SwizzledTile<Choose<Config::kStaged == kStagedBias, typename Config::Bias, u8>,
                 Config::kTransposed ? Config::kBlockKeys : kRows, Config::kTransposed ? kRows : Config::kBlockKeys>;

/// One thread calls this, and arrives once.
template <class Config, class Tile>
WL_DEVICE void start_staging(Tile& tile, const StagedScores& source, const Work& work, KeyStep step,
                             ptx::Barrier& full) {
  if (Config::kStaged == kStagedMask && step.state != kPartial) return full.arrive();
  const int key = Config::kTransposed ? work.first_row : step.first_key,
            query = Config::kTransposed ? step.first_key : work.first_row;
  start_tile_load(tile, source.map, {key, query, work.head * source.by_head, work.sequence.batch * source.by_batch},
                  full);
}

}  // namespace warploom::device
