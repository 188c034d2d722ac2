#pragma once

#include "device/thread_group.cuh"

namespace warploom::device {

template <class T>
WL_DEVICE T warp_inclusive_sum(T value) {
  WL_UNROLL for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const T below = __shfl_up_sync(~0U, value, distance);
    if (lane_index() >= distance) value += below;
  }
  return value;
}

/// A running total over the threads of a `ThreadGroup`, continued from call to call. Every thread makes every call.
template <class T, class Group>
class BlockScan {
 public:
  struct Shared {
    volatile T warp_totals[Group::kWarps];  ///< Or the compiler would read past the end, four at a time.
  };

  explicit WL_DEVICE BlockScan(Shared& shared) : shared_(shared) {}

  /// The total of the earlier threads' values and of all earlier calls.
  WL_DEVICE T add(T value) {
    const T inclusive = warp_inclusive_sum(value);
    const int warp = Group::warp();
    if (lane_index() == kWarpSize - 1) shared_.warp_totals[warp] = inclusive;
    Group::sync();
    T before = total_ + inclusive - value;
    WL_UNROLL for (int other = 0; other < Group::kWarps; ++other) {
      if (other < warp) before += shared_.warp_totals[other];
      total_ += shared_.warp_totals[other];
    }
    Group::sync();
    return before;
  }

  WL_DEVICE T total() const { return total_; }

 private:
  Shared& shared_;
  T total_ = 0;
};

}  // namespace warploom::device
