// What happens to a row once all its keys have been seen.
#pragma once

#include "device/math.cuh"
#include "ops/attention/arguments.cuh"

namespace warploom::device {

template <class Element>
WL_DEVICE Element* row_address(const Strided& view, const Sequence& sequence, int head, int row) {
  return address_of<Element>(view, sequence.batch, head, sequence.query_start + row);
}

/// Padding rows may have been computed from anything, so they are replaced by this, not scaled.
WL_DEVICE float padding_value(const Sequence& sequence) { return sequence.broken != 0 ? not_a_number() : 0; }

/// Adds the sink, writes the statistics if this thread is the row's `writer`, and returns what the row's result is
/// multiplied by. `maximum` is in the score rule's unit.
template <class Config>
WL_DEVICE float finish_row(const ForwardArguments& args, const Sequence& sequence, int head, int row, float maximum,
                           float sum, bool writer) {
  maximum = sum == 0 ? -infinity() : maximum * args.scalars.unit;
  float shrink = 1;
  if constexpr (Config::kHasSinks) {
    const float sink = to_float(*address_of<typename Config::Sink>(args.sinks, 0, head, 0));
    const float top = fmaxf(maximum, sink), pivot = fmaxf(top, kLowestFloat);
    shrink = ptx::exp2((maximum - pivot) * kLog2E);
    sum = fmaf(sum, shrink, ptx::exp2((sink - pivot) * kLog2E));
    maximum = top;
  }
  if (Config::kRagged && row >= sequence.queries) {
    sum = padding_value(sequence);
    maximum = sum - infinity();
  }
  if (Config::kHasStatistics && writer) {
    const auto store = [&](const Strided& view, float value) {
      if (view.data != nullptr) *row_address<float>(view, sequence, head, row) = value;
    };
    store(args.lse, fmaf(ptx::log2(sum), kLn2, maximum));
    store(args.row_max, maximum);
    store(args.row_sum, sum);
  }
  if constexpr (Config::kDropout != kNoDropout) shrink *= args.dropout.scale;
  return sum == 0 ? 0 : shrink * ptx::reciprocal(sum);
}

}  // namespace warploom::device
