// A formula on the left factor, applied in registers on its way to the tensor cores.
#pragma once

#include "device/ptx/mma.cuh"
#include "ops/matmul/formula_inputs.cuh"

namespace warploom::device {

/// For a strip's steps over `kDepth`.
template <class Config, int kDepth>
class Prologue {
  using Formula = typename Config::Before;
  using T = typename Config::A::Type;

 public:
  WL_DEVICE void load(const ProductArguments& args, const Work& work, int first_row, int depth) {
    Strip strip{work.batch, work.head};
    WL_UNROLL for (int half = 0; half < 2; ++half) strip.rows[half] =
        first_row + thread_row(half) < work.row_end ? first_row + thread_row(half) : -1;
    inputs_.load(args, strip, depth);
    depth_left_ = work.depth_end - depth;
  }

  WL_DEVICE void apply(u32 (&steps)[kDepth / 16][4]) const {
    WL_UNROLL for (int i = 0; i < kDepth / 2; i += 2) {
      u32& pair = steps[i / 8][i / 2 % 4];
      pair = pack<T>(value(unpack<T>(pair, 0), i), value(unpack<T>(pair, 1), i + 1));
    }
    if (depth_left_ >= kDepth) return;
    // The formula may turn the padding into NaN.
    WL_UNROLL for (int i = 0; i < kDepth / 2; i += 2) {
      const int inside = depth_left_ - thread_column() - Accumulator<kDepth>::column_of(i);
      steps[i / 8][i / 2 % 4] &= inside > 1 ? ~0U : inside == 1 ? 0xffffU : 0;
    }
  }

 private:
  WL_DEVICE float value(float element, int i) const {
    typename Formula::Values values;
    values.product = element;
    inputs_.give(values, i);
    return Formula::Output0::of(values);
  }

  FormulaInputs<Formula, kDepth> inputs_;
  int depth_left_;
};

}  // namespace warploom::device
