#pragma once

#include "device/math.cuh"

namespace warploom::device {

/// Some channels of attention over some keys, before division by the sum.
template <int kChannels>
struct Partial {
  float maximum, sum, values[kChannels];

  /// Both maxima are finite, or a NaN is meant to spread. A difference times `log2_unit` is a power of two.
  WL_DEVICE void merge(const Partial& other, float log2_unit) {
    const float top = fmaxf(maximum, other.maximum);
    const float own = ptx::exp2((maximum - top) * log2_unit), theirs = ptx::exp2((other.maximum - top) * log2_unit);
    maximum = top;
    sum = fmaf(sum, own, other.sum * theirs);
    WL_UNROLL for (int i = 0; i < kChannels; ++i) values[i] = fmaf(values[i], own, other.values[i] * theirs);
  }

  WL_DEVICE Partial from_lane_xor(int distance) const {
    Partial other{__shfl_xor_sync(~0U, maximum, distance), __shfl_xor_sync(~0U, sum, distance)};
    WL_UNROLL for (int i = 0; i < kChannels; ++i) other.values[i] = __shfl_xor_sync(~0U, values[i], distance);
    return other;
  }
};

}  // namespace warploom::device
