#pragma once

#include "device/fragment.cuh"
#include "device/math.cuh"

namespace warploom::device {

/// Softmax over blocks of keys, for a thread's two rows.
struct OnlineSoftmax {
  /// Starting from the lowest finite value, not from -inf, spares every step a test for rows that have seen no key.
  /// Such rows are known by their zero sum.
  float maximum[2] = {kLowestFloat, kLowestFloat};
  float sum[2] = {};  ///< This thread's columns only.

  /// Replaces each score s by 2^((s - maximum) * log2_unit), and gives the factor by which earlier results shrink.
  template <bool kFloat32, int kColumns>
  WL_DEVICE void update(Accumulator<kColumns>& scores, float log2_unit, float (&shrink)[2]) {
    // Two chains a row keep the pipeline full.
    float tops[4] = {maximum[0], scores.values[1], maximum[1], scores.values[3]};
    WL_UNROLL for (int i = 0; i < kColumns / 2; ++i) {
      if (i != 1 && i != 3) tops[i % 4] = fmaxf(tops[i % 4], scores.values[i]);
    }
    float offset[2];
    bool large[2];
    WL_UNROLL for (int half = 0; half < 2; ++half) {
      const float top =
          reduce_across_quad(fmaxf(tops[2 * half], tops[2 * half + 1]), [](float a, float b) { return fmaxf(a, b); });
      shrink[half] = ptx::exp2((maximum[half] - top) * log2_unit);
      maximum[half] = top;
      offset[half] = top * log2_unit;
      // One fused s * unit - offset carries the rounding error of the offset, which grows with it. Past 2^-17 that
      // would show, and in the end overflow, so such rows subtract first.
      large[half] = kFloat32 || fabsf(offset[half]) > 256;
    }
    if (kFloat32 || __any_sync(~0U, large[0] || large[1])) {
      scores.for_each([&](float& score, int half, int) { score -= large[half] ? maximum[half] : 0; });
      WL_UNROLL for (int half = 0; half < 2; ++half) offset[half] = large[half] ? 0 : offset[half];
    }
    float block_sum[2] = {0, 0};
    scores.for_each([&](float& score, int half, int column) {
      score = ptx::exp2(fmaf(score, log2_unit, -offset[half]));
      block_sum[half] = column == 0 ? score : block_sum[half] + score;
    });
    WL_UNROLL for (int half = 0; half < 2; ++half) sum[half] = fmaf(sum[half], shrink[half], block_sum[half]);
  }
};

}  // namespace warploom::device
