#pragma once

#include "device/math.cuh"

namespace warploom::device {

/// Some channels of attention over some keys, before division by the sum.
template <int kChannels>
struct Partial {
  float maximum, sum, values[kChannels];

  /// Maxima are finite, and a difference between two times `log2_unit` is a power of two.
  WL_DEVICE void raise_maximum(float top, float log2_unit) {
    const float shrink = ptx::exp2((maximum - top) * log2_unit);
    maximum = top;
    sum *= shrink;
    WL_UNROLL for (int i = 0; i < kChannels; ++i) values[i] *= shrink;
  }

  /// The other's maximum is no larger.
  WL_DEVICE void add(const Partial& other, float log2_unit) {
    const float weight = ptx::exp2((other.maximum - maximum) * log2_unit);
    sum = fmaf(other.sum, weight, sum);
    WL_UNROLL for (int i = 0; i < kChannels; ++i) values[i] = fmaf(other.values[i], weight, values[i]);
  }

  /// The other lane has the same maximum.
  WL_DEVICE void add_lane_xor(int distance) {
    sum += __shfl_xor_sync(~0U, sum, distance);
    WL_UNROLL for (int i = 0; i < kChannels; ++i) values[i] += __shfl_xor_sync(~0U, values[i], distance);
  }
};

}  // namespace warploom::device
