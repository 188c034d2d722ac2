#pragma once

#include "device/ptx/convert.cuh"

namespace warploom::device {

template <class Combine>
WL_DEVICE float reduce_across_warp(float value, const Combine& combine) {
  WL_UNROLL for (int distance = 1; distance < kWarpSize; distance *= 2) value =
      combine(value, __shfl_xor_sync(~0U, value, distance));
  return value;
}

/// A row of floats spread over a warp: of each block of 64 channels, lane i holds 2i and 2i + 1.
template <int kChannels>
struct WarpRow {
  static constexpr int kBlocks = divide_up(kChannels, 64), kCount = 2 * kBlocks;
  float values[kCount];

  static WL_DEVICE constexpr int size() { return kChannels; }
  static WL_DEVICE int channel_of(int i) { return i / 2 * 64 + 2 * lane_index() + i % 2; }
  static WL_DEVICE bool has(int i) { return i / 2 < kChannels / 64 || channel_of(i) < kChannels; }

  /// Sets each channel to `value(channel)`, and those past the end to zero.
  template <class Value>
  WL_DEVICE void fill(const Value& value) {
    WL_UNROLL for (int i = 0; i < kCount; ++i) values[i] = has(i) ? value(channel_of(i)) : 0;
  }

  WL_DEVICE void clear() {
    fill([](int) { return 0.0F; });
  }

  WL_DEVICE void scale(float factor) { WL_UNROLL for (int i = 0; i < kCount; ++i) values[i] *= factor; }

  /// Each lane folds its values into `start` with `step(total, value)`; `combine` then joins the lanes.
  template <class Step, class Combine>
  WL_DEVICE float reduce(float start, const Step& step, const Combine& combine) const {
    static_assert(kChannels % 64 == 0);
    WL_UNROLL for (int i = 0; i < kCount; ++i) start = step(start, values[i]);
    return reduce_across_warp(start, combine);
  }

  /// Writes the first `count` channels. With `kPaired`, they are contiguous, and come in aligned pairs.
  template <bool kPaired, class T>
  WL_DEVICE void store(T* row, i64 stride, int count = kChannels) const {
    WL_UNROLL for (int i = 0; i < kCount; i += 2) {
      const int channel = channel_of(i);
      if constexpr (!kPaired) {
        if (channel < count) row[channel * stride] = from_float<T>(values[i]);
        if (channel + 1 < count) row[(channel + 1) * stride] = from_float<T>(values[i + 1]);
      } else if constexpr (kSame<T, float>) {
        if (channel < count) *reinterpret_cast<float2*>(row + channel) = {values[i], values[i + 1]};
      } else {
        if (channel < count) *reinterpret_cast<u32*>(row + channel) = pack<T>(values[i], values[i + 1]);
      }
    }
  }
};

/// Shares tasks out among the warps of the grid.
template <class Run>
WL_DEVICE void for_each_warp_task(i64 tasks, const Run& run) {
  const int warps = static_cast<int>(blockDim.x) / kWarpSize;
  WL_NO_UNROLL for (i64 task = blockIdx.x * warps + warp_index(); task < tasks; task += gridDim.x * warps) run(task);
}

/// Reads an element that no one writes during this kernel, so that the load may move ahead of stores.
template <class T>
WL_DEVICE float load_constant(const T* address) {
  if constexpr (kSame<T, float>) {
    return __ldg(address);
  } else {
    return to_float(T{__ldg(&address->bits)});
  }
}

}  // namespace warploom::device
