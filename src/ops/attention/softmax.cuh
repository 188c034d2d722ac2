#pragma once

#include "device/fragment.cuh"
#include "device/math.cuh"

namespace warploom::device {

/// Raises `tops` to the largest score in each of a thread's two rows.
template <int kColumns>
WL_DEVICE void raise_to_largest(const Accumulator<kColumns>& scores, float (&tops)[2]) {
  // Two chains a row keep the pipeline full.
  float chains[4] = {tops[0], scores.values[1], tops[1], scores.values[3]};
  WL_UNROLL for (int i = 0; i < kColumns / 2; ++i) {
    if (i != 1 && i != 3) chains[i % 4] = fmaxf(chains[i % 4], scores.values[i]);
  }
  WL_UNROLL for (int half = 0; half < 2; ++half) tops[half] =
      reduce_across_quad(fmaxf(chains[2 * half], chains[2 * half + 1]), [](float a, float b) { return fmaxf(a, b); });
}

/// Replaces each score s by 2^((s - top) * unit + lift), and sums this thread's part of each row.
template <bool kFloat32, int kColumns>
WL_DEVICE void exponentiate(Accumulator<kColumns>& scores, const float (&tops)[2], const float (&units)[2], float lift,
                            float (&sums)[2]) {
  float offset[2];
  bool large[2];
  WL_UNROLL for (int half = 0; half < 2; ++half) {
    offset[half] = tops[half] * units[half];
    // One fused s * unit - offset carries the rounding error of the offset, which grows with it. Past 2^-17 that
    // would show, and in the end overflow, so such rows subtract first.
    large[half] = kFloat32 || fabsf(offset[half]) > 256;
  }
  if (kFloat32 || __any_sync(~0U, large[0] || large[1])) {
    scores.for_each([&](float& score, int half, int) { score -= large[half] ? tops[half] : 0; });
    WL_UNROLL for (int half = 0; half < 2; ++half) offset[half] = large[half] ? 0 : offset[half];
  }
  scores.for_each([&](float& score, int half, int column) {
    score = ptx::exp2(fmaf(score, units[half], -(offset[half] - lift)));
    sums[half] = column == 0 ? score : sums[half] + score;
  });
}

/// Softmax over blocks of keys, for a thread's two rows.
struct OnlineSoftmax {
  /// Starting from the lowest finite value, not from -inf, spares every step a test for rows that have seen no key.
  /// Such rows are known by their zero sum.
  float maximum[2] = {kLowestFloat, kLowestFloat};
  float sum[2] = {};  ///< This thread's columns only.

  /// Replaces each score s by 2^((s - maximum) * log2_unit), and gives the factor by which earlier results shrink.
  template <bool kFloat32, int kColumns>
  WL_DEVICE void update(Accumulator<kColumns>& scores, float log2_unit, float (&shrink)[2]) {
    const float before[2] = {maximum[0], maximum[1]};
    raise_to_largest(scores, maximum);
    WL_UNROLL for (int half = 0; half < 2; ++half) shrink[half] = ptx::exp2((before[half] - maximum[half]) * log2_unit);
    float block_sum[2];
    exponentiate<kFloat32>(scores, maximum, {log2_unit, log2_unit}, 0, block_sum);
    WL_UNROLL for (int half = 0; half < 2; ++half) sum[half] = fmaf(sum[half], shrink[half], block_sum[half]);
  }
};

/// The same for 8-bit weights, which are u8 or E4M3. Each block's largest weight gets the largest code, so a long row
/// loses no more of its small weights than a short one does. Blocks are then added up in float32, each with a factor.
template <class Weight>
class BlockSoftmax {
  static constexpr float kTopCode = kSame<Weight, u8> ? 255 : 448, kTop = kSame<Weight, u8> ? 255 * kByteStep : 448;
  static constexpr float kLog2Top = kSame<Weight, u8> ? 7.99435344F - 24 : 8.80735492F;

 public:
  /// A score times its row's entry of `scales`, which is positive, is in the rule's unit. Earlier results shrink
  /// seldom: only once `factors` would pass 2^16.
  template <int kColumns>
  WL_DEVICE void update(Accumulator<kColumns>& scores, const float (&scales)[2], float log2_unit, float (&shrink)[2],
                        float (&factors)[2]) {
    float tops[2] = {kLowestFloat, kLowestFloat}, block_sum[2];
    raise_to_largest(scores, tops);
    WL_UNROLL for (int half = 0; half < 2; ++half) {
      const float top = fmaxf(tops[half] * scales[half], kLowestFloat), rise = (top - base_[half]) * log2_unit;
      const bool moves = rise > 16;
      const float power = ptx::exp2(moves ? -rise : rise);
      shrink[half] = moves ? power : 1;
      factors[half] = moves ? 1 : power;
      base_[half] = moves ? top : base_[half];
      maximum_[half] = fmaxf(maximum_[half], top);
    }
    exponentiate<false>(scores, tops, {scales[0] * log2_unit, scales[1] * log2_unit}, kLog2Top, block_sum);
    WL_UNROLL for (int half = 0; half < 2; ++half) sum_[half] =
        fmaf(block_sum[half], factors[half], sum_[half] * shrink[half]);
  }

  /// `factors` bring the sum of the blocks to where `OnlineSoftmax` would have left it.
  WL_DEVICE OnlineSoftmax finish(float log2_unit, float (&factors)[2]) const {
    OnlineSoftmax whole;
    WL_UNROLL for (int half = 0; half < 2; ++half) {
      const float fall = ptx::exp2((base_[half] - maximum_[half]) * log2_unit);
      whole.maximum[half] = maximum_[half];
      whole.sum[half] = sum_[half] * fall * (1 / kTop);
      factors[half] = fall * (1 / kTopCode);
    }
    return whole;
  }

 private:
  float maximum_[2] = {kLowestFloat, kLowestFloat}, base_[2] = {kLowestFloat, kLowestFloat}, sum_[2] = {};
};

}  // namespace warploom::device
