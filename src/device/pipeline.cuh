#pragma once

#include "device/ptx/mbarrier.cuh"
#include "device/ptx/sync.cuh"
#include "device/ptx/tma.cuh"

namespace warploom::device {

/// The barriers of a ring of `kStages` buffers that one producer fills and several warps read. Lives in shared memory.
template <int kStages>
struct Pipeline {
  ptx::Barrier full[kStages], empty[kStages];

  /// `reader_warps` counts every warp that releases a stage here, those of other blocks in the cluster too.
  WL_DEVICE void init(int reader_warps, int writer_warps = 1) {
    WL_UNROLL for (int stage = 0; stage < kStages; ++stage) {
      full[stage].init(writer_warps);
      empty[stage].init(reader_warps);
    }
  }
};

/// A place in a ring. The producer and each reader keep their own.
template <int kStages>
class Cursor {
 public:
  WL_DEVICE int stage() const { return static_cast<int>(kPowerOfTwo ? count_ % kStages : count_); }
  WL_DEVICE u32 lap_parity() const { return kPowerOfTwo ? count_ / kStages % 2 : parity_; }

  WL_DEVICE void advance() {
    ++count_;
    if (!kPowerOfTwo && count_ == kStages) {
      count_ = 0;
      parity_ ^= 1;
    }
  }

  /// Producer: waits until the readers have left this stage. Returns the barrier that announces its next contents.
  WL_DEVICE ptx::Barrier& wait_until_empty(Pipeline<kStages>& pipeline) const {
    pipeline.empty[stage()].wait(lap_parity() ^ 1);
    return pipeline.full[stage()];
  }

  WL_DEVICE void wait_until_full(Pipeline<kStages>& pipeline) const { pipeline.full[stage()].wait(lap_parity()); }

  /// Reader: a whole warp gives this stage back to the producer of each of `blocks` blocks, and moves on.
  WL_DEVICE void release(Pipeline<kStages>& pipeline, int blocks) {
    if (lane_index() < blocks) pipeline.empty[stage()].arrive_in_block(lane_index());
    advance();
  }

  /// The same for a ring that only this block reads.
  WL_DEVICE void release(Pipeline<kStages>& pipeline) {
    if (lane_index() == 0) pipeline.empty[stage()].arrive();
    advance();
  }

 private:
  static constexpr bool kPowerOfTwo = (kStages & (kStages - 1)) == 0;
  u32 count_ = 0, parity_ = 0;
};

/// One thread starts to fill a swizzled tile. With `sharers` 2, both blocks of a cluster want it: each fetches
/// half of the rows for both, and the map's box has that many rows. With `kByPlanes`, each panel is a plane of the map.
template <bool kByPlanes = false, class Tile>
WL_DEVICE void load_boxes(Tile& tile, const TensorMap& map, ptx::BoxOrigin at, ptx::Barrier& full, int sharers) {
  const int first_row = sharers == 1 ? 0 : ptx::cluster_rank() * (Tile::kRows / 2);
  WL_UNROLL for (int panel = 0; panel < Tile::kPanels; ++panel) {
    const u32 destination = shared_address(tile.chunks[panel][first_row]);
    const ptx::BoxOrigin origin{kByPlanes ? 0 : at.column + panel * Tile::kPanelColumns, at.row + first_row,
                                kByPlanes ? at.plane * Tile::kPanels + panel : at.plane, at.volume};
    if (sharers == 1) {
      ptx::load_box(destination, map, origin, full);
    } else {
      ptx::multicast_box(destination, map, origin, full, 0b11);
    }
  }
}

/// The same for a tile that has the barrier to itself.
template <bool kByPlanes = false, class Tile>
WL_DEVICE void start_tile_load(Tile& tile, const TensorMap& map, ptx::BoxOrigin at, ptx::Barrier& full,
                               int sharers = 1) {
  full.arrive_expecting(sizeof tile);
  load_boxes<kByPlanes>(tile, map, at, full, sharers);
}

/// Warpgroups take turns to start their products, so that one's other work hides under the next one's products.
/// Each must take the same number of turns. Uses named barriers 1 to kWarpgroups.
template <int kWarpgroups>
class Turns {
 public:
  explicit WL_DEVICE Turns(int warpgroup) : mine_(1 + warpgroup), next_(1 + (warpgroup + 1) % kWarpgroups) {
    if (next_ == 1) pass();
  }

  WL_DEVICE void take() const {
    if constexpr (kWarpgroups > 1) ptx::named_barrier_wait(mine_, 2 * kWarpgroupSize);
  }

  WL_DEVICE void pass() const {
    if constexpr (kWarpgroups > 1) ptx::named_barrier_arrive(next_, 2 * kWarpgroupSize);
  }

  /// Absorbs the last pass, so that no barrier is left half way.
  WL_DEVICE void finish() const {
    if (mine_ == 1) take();
  }

 private:
  int mine_, next_;
};

}  // namespace warploom::device
