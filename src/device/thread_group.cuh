#pragma once

#include "device/ptx/sync.cuh"

namespace warploom::device {

/// Warps of one block that work together: one warp anywhere, or the block's first `kThreadCount` threads.
template <int kThreadCount, int kBarrier = 0>
struct ThreadGroup {
  static constexpr int kThreads = kThreadCount, kWarps = kThreads / kWarpSize;

  static WL_DEVICE int thread() { return kWarps == 1 ? lane_index() : static_cast<int>(threadIdx.x); }
  static WL_DEVICE int warp() { return kWarps == 1 ? 0 : warp_index(); }

  static WL_DEVICE void sync() {
    if constexpr (kWarps == 1) {
      __syncwarp();
    } else {
      ptx::named_barrier_wait(kBarrier, kThreads);
    }
  }

  static WL_DEVICE bool any(bool condition) {
    if constexpr (kWarps == 1) {
      return __any_sync(~0U, condition);
    } else {
      return ptx::named_barrier_any(kBarrier, kThreads, condition);
    }
  }
};

}  // namespace warploom::device
