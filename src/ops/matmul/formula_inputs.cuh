// The further inputs of the formulas that go before and after a product.
#pragma once

#include "device/elements.cuh"
#include "device/ptx/cp_async.cuh"
#include "ops/matmul/strip.cuh"

namespace warploom::device {

/// The inputs from number `kFirst` on, for `kColumns` of a strip, in the accumulator's layout.
template <class Config, int kColumns, int kFirst = 0, bool kNone = kFirst == Config::kInputs>
struct FormulaInputs {
  WL_DEVICE void load(const ProductArguments& /*args*/, const Strip& /*strip*/, int /*column*/) {}
  static WL_DEVICE void prefetch(const ProductArguments& /*args*/, const Work& /*work*/, int /*row*/) {}
  WL_DEVICE void give(typename Config::Values& /*values*/, int /*i*/) const {}
};

template <class Config, int kColumns, int kFirst>
struct FormulaInputs<Config, kColumns, kFirst, false> {
  using Input = typename Config::template Input<kFirst>;
  using T = typename Input::Type;
  static constexpr int kHalves = Input::kAlongRows ? 2 : 1, kPairs = Input::kAlongColumns ? kColumns / 8 : 1;

  WL_DEVICE void load(const ProductArguments& args, const Strip& strip, int first_column) {
    const int end = Config::kIsPrologue ? args.depth : args.columns;
    const Strided& view = args.inputs[Config::kFirstInput + kFirst];
    WL_UNROLL for (int i = 0; i < kHalves * kPairs; ++i) {
      const int row = Input::kAlongRows ? strip.rows[i / kPairs] : 0;
      const int column = Input::kAlongColumns ? first_column + thread_column() + i % kPairs * 8 : 0;
      const T* source =
          address_of<T>(view, strip.batch, strip.head, row) + (Input::kInPairs ? column : column * view.column);
      pairs[i].clear();
      if constexpr (Input::kIsNumber) {
        pairs[i].words[0] = view.row;
      } else if (row >= 0 && column < end) {
        if constexpr (Input::kInPairs) {
          pairs[i].load(source);
        } else {
          pairs[i].load_one(0, source);
          if (Input::kAlongColumns && column + 1 < end) pairs[i].load_one(1, source + view.column - 1);
        }
      }
    }
    rest.load(args, strip, first_column);
  }

  /// Brings `kColumns` of a strip into L2.
  static WL_DEVICE void prefetch(const ProductArguments& args, const Work& work, int first_row) {
    const int row = Input::kAlongRows ? first_row + lane_index() % 16 : 0;
    if (Input::kInPairs && !Config::kScattered && row < work.row_end) {
      constexpr int kLine = 128 / sizeof(T), kSharers = Input::kAlongRows ? 2 : kWarpSize;
      const T* start =
          address_of<T>(args.inputs[Config::kFirstInput + kFirst], work.batch, work.head, row) + work.column;
      const int end = min(kColumns, args.columns - work.column);
      for (int column = lane_index() * kSharers / kWarpSize * kLine; column < end; column += kSharers * kLine)
        ptx::prefetch(start + column);
    }
    decltype(rest)::prefetch(args, work, first_row);
  }

  WL_DEVICE void give(typename Config::Values& values, int i) const {
    Input::in(values) = pairs[i / 2 % kHalves * kPairs + i / 4 % kPairs][Input::kAlongColumns ? i % 2 : 0];
    rest.give(values, i);
  }

  Packed<T, 2> pairs[kHalves * kPairs];
  FormulaInputs<Config, kColumns, kFirst + 1> rest;
};

}  // namespace warploom::device
