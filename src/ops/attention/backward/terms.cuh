// The gradients of the bias, the slopes and what the score rule looks up. Each score adds a term to each.
#pragma once

#include "ops/attention/backward/arguments.cuh"
#include "ops/attention/scores.cuh"

namespace warploom::device {

template <class Config>
class TermSums {
  static constexpr int kCount = Config::kTerms + 1;  // Never none.
  static constexpr bool kMeasures = Config::kTermUse == kMeasureTerms;

 public:
  WL_DEVICE void begin(const PassArguments& args, const Work& work) {
    counts_ = work.first_channel == 0;
    Config::for_each_term(
        [&](int term, int target, bool /*varies*/, const auto& /*derivative*/, const auto& /*place*/) {
          sums_[term][0] = sums_[term][1] = 0;
          if constexpr (Config::kTermUse == kAddFixedTerms)
            half_scales_[term] =
                __uint_as_float((127 + half_shift(args.largest_terms[target], args.headroom[target])) << 23);
        });
  }

  /// `gradient` is that of a score in row `half`, which has a weight.
  WL_DEVICE void add(const PassArguments& args, const ScoreInputs& in, int half, float gradient) {
    Config::for_each_term([&](int term, int target, bool varies, const auto& derivative, const auto& place) {
      const float value = gradient * derivative(in);
      if (kMeasures) {
        sums_[term][0] = ptx::max_keeping_nan(sums_[term][0], fabsf(value));
      } else if (varies) {
        write(args, term, target, place(in, args.targets[target]), value);
      } else {
        sums_[term][half] += value;
      }
    });
  }

  /// The terms whose place does not vary along a row go out once. `rows` are the inputs of any score in each.
  WL_DEVICE void finish(const PassArguments& args, const ScoreInputs (&rows)[2]) const {
    Config::for_each_term([&](int term, int target, bool varies, const auto& /*derivative*/, const auto& place) {
      if constexpr (kMeasures) {
        // A plain read spares most threads the atomic.
        const u32 bits = __float_as_uint(fabsf(sums_[term][0]));
        if (bits > args.largest_terms[target]) atomicMax(args.largest_terms + target, bits);
      } else {
        WL_UNROLL for (int half = 0; half < 2 && !varies; ++half) {
          const float sum = reduce_across_quad(sums_[term][half], [](float a, float b) { return a + b; });
          if (thread_column() == 0 && sum != 0) write(args, term, target, place(rows[half], args.targets[target]), sum);
        }
      }
    });
  }

 private:
  WL_DEVICE void write(const PassArguments& args, int term, int target, i64 offset, float value) const {
    if (Config::kSlices > 1 && !counts_) return;
    void* data = args.targets[target].data;
    if (Config::kStoresBias && target == kBiasTarget) {
      static_cast<typename Config::Bias*>(data)[offset] = from_float<typename Config::Bias>(value);
    } else if constexpr (Config::kTermUse == kAddFixedTerms) {
      atomicAdd(static_cast<u64*>(data) + offset, __float2ll_rn(value * half_scales_[term] * half_scales_[term]));
    } else {
      atomicAdd(static_cast<float*>(data) + offset, value);
    }
  }

  float sums_[kCount][2], half_scales_[kCount];
  bool counts_;
};

}  // namespace warploom::device
