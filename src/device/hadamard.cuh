// A regular Hadamard matrix on each block of 64 channels. It spreads an outlier over the block, keeps dot products,
// leaves a constant vector as it is, and is its own inverse.
//
// It is three steps of x -> (sum of four) / 2 - x, over the channels that differ in bits 1 and 2, then 0 and 3, then
// 4 and 5. core/hadamard.hpp adds in the same order.
#pragma once

#include "device/fragment.cuh"
#include "device/warp_row.cuh"

namespace warploom::device {

WL_DEVICE float add_across_lanes(float value, int distance) { return value + __shfl_xor_sync(~0U, value, distance); }
WL_DEVICE void reflect(float& value, float sum) { value = fmaf(sum, 0.5F, -value); }

template <int kChannels>
WL_DEVICE void spread_outliers(WarpRow<kChannels>& row) {
  static_assert(kChannels % 64 == 0);
  WL_UNROLL for (int i = 0; i < row.kCount; ++i)
      reflect(row.values[i], add_across_lanes(add_across_lanes(row.values[i], 1), 2));
  WL_UNROLL for (int i = 0; i < row.kCount; i += 2) {
    const float sum = add_across_lanes(row.values[i] + row.values[i + 1], 4);
    reflect(row.values[i], sum);
    reflect(row.values[i + 1], sum);
  }
  WL_UNROLL for (int i = 0; i < row.kCount; ++i)
      reflect(row.values[i], add_across_lanes(add_across_lanes(row.values[i], 8), 16));
}

template <int kColumns>
WL_DEVICE void spread_outliers(Accumulator<kColumns>& rows) {
  static_assert(kColumns % 64 == 0);
  rows.for_each([](float& value, int, int) { reflect(value, add_across_lanes(add_across_lanes(value, 1), 2)); });
  // Bits 0, 3, 4 and 5 of a column are bits 0, 2, 3 and 4 of a value's index.
  WL_UNROLL for (int step = 0; step < 2; ++step) {
    const int a = step == 0 ? 1 : 8, b = step == 0 ? 4 : 16;
    WL_UNROLL for (int i = 0; i < rows.kCount; ++i) {
      if ((i & (a | b)) != 0) continue;
      const float sum = (rows.values[i] + rows.values[i + a]) + (rows.values[i + b] + rows.values[i + a + b]);
      WL_UNROLL for (int j = 0; j < 4; ++j) reflect(rows.values[i + j % 2 * a + j / 2 * b], sum);
    }
  }
}

}  // namespace warploom::device
