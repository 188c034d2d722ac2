// A warp's 16 rows in 8-bit attention: their scales and their softmax.
#pragma once

#include "ops/attention/scores.cuh"
#include "ops/attention/softmax.cuh"

namespace warploom::device {

template <class Config>
class CodeRows {
  static constexpr bool kHasBlocks = Config::kScaling == kByBlock;

 public:
  using Weight = Choose<kSame<typename Config::Element, i8>, u8, e4m3>;
  using Scores = Accumulator<Config::kBlockKeys>;

  WL_DEVICE void begin(const ForwardArguments& args, const Work& work, int first_row) {
    softmax_ = {};
    const Sequence& sequence = work.sequence;
    const int key_head = work.head / args.key_group, value_head = work.head / args.value_group;
    if constexpr (kHasBlocks) {
      WL_UNROLL for (int half = 0; half < 2; ++half) {
        // Padding rows have no scales.
        const int row = first_row + thread_row(half);
        const float2 own = row < sequence.queries
                               ? *reinterpret_cast<const float2*>(address_of<float>(
                                     args.scales[0], sequence.batch, work.head, sequence.query_start + row))
                               : float2{};
        row_scales_[half] = own.x, shifts_[half] = own.y;
      }
      key_scales_ = address_of<float>(args.scales[1], sequence.batch, key_head, sequence.key_start / kScaleBlock);
      value_scales_ = address_of<float>(args.scales[2], sequence.batch, value_head, sequence.key_start / kScaleBlock);
      has_keys_ = sequence.keys > 0;
    } else {
      row_scales_[0] = head_scale(args.scales[0], sequence, work.head);
      key_scale_ = head_scale(args.scales[1], sequence, key_head);
      value_scale_ = head_scale(args.scales[2], sequence, value_head);
    }
  }

  /// Starts to read a block's scales.
  WL_DEVICE void fetch(int first_key) {
    if constexpr (kHasBlocks) {
      key_scale_ = has_keys_ ? __ldg(key_scales_ + first_key / kScaleBlock) : 0;
      value_scale_ = has_keys_ ? __ldg(value_scales_ + first_key / kScaleBlock) : 0;
    }
  }

  /// From the products of codes to weights, whose product with V's codes is worth `factors` times as much.
  template <class Dots>
  WL_DEVICE void weigh(const Dots& dots, Scores& scores, const ScoreStrip<Config>& strip, const ForwardArguments& args,
                       KeyStep step, float (&shrink)[2], float (&factors)[2]) {
    float scales[2];
    WL_UNROLL for (int half = 0; half < 2; ++half) scales[half] = row_scales_[kHasBlocks ? half : 0] * key_scale_;
    WL_UNROLL for (int i = 0; i < Scores::kCount; ++i) {
      const auto dot = static_cast<float>(dots.values[i]);
      const int half = Scores::half_of(i);
      scores.values[i] = Config::kPlainScores ? dot : fmaf(dot, scales[half], shifts_[half]);
    }
    // With no rule in between, the scales can wait for the exponent.
    if (Config::kPlainScores && !kHasBlocks && __any_sync(~0U, scales[0] < 0)) scores.scale_rows({-1, -1});
    WL_UNROLL for (int half = 0; half < 2; ++half) scales[half] =
        Config::kPlainScores ? ptx::max_keeping_nan(fabsf(scales[half]), 1e-20F) : 1;
    strip.apply(scores, args, step);
    softmax_.update(scores, scales, args.scalars.log2_unit, shrink, factors);
    WL_UNROLL for (int half = 0; half < 2 && kHasBlocks; ++half) factors[half] *= value_scale_;
  }

  WL_DEVICE OnlineSoftmax finish(const ForwardArguments& args, float (&factors)[2]) const {
    OnlineSoftmax whole = softmax_.finish(args.scalars.log2_unit, factors);
    WL_UNROLL for (int half = 0; half < 2; ++half) {
      if constexpr (Config::kPlainScores && kHasBlocks) whole.maximum[half] += shifts_[half];
      if constexpr (!kHasBlocks) factors[half] *= value_scale_;
    }
    return whole;
  }

 private:
  BlockSoftmax<Weight> softmax_;
  float row_scales_[2], key_scale_, value_scale_;
  float shifts_[2] = {};  ///< What smoothing the keys took from each row's dot products.
  const float *key_scales_, *value_scales_;
  bool has_keys_;
};

}  // namespace warploom::device
