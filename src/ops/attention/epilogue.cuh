// Normalises a strip's result and writes it, with its statistics, straight from registers.
#pragma once

#include "ops/attention/softmax.cuh"
#include "ops/attention/work.cuh"

namespace warploom::device {

template <class Config>
class Epilogue {
 public:
  using T = typename Config::Element;
  using Result = Accumulator<Config::kSliceChannels>;

  WL_DEVICE Epilogue(const ForwardArguments& args, const Work& work, int first_row)
      : args_(args), work_(work), first_row_(first_row) {}

  WL_DEVICE void write(Result& result, const OnlineSoftmax& softmax) const {
    float factors[2];
    WL_UNROLL for (int half = 0; half < 2; ++half) {
      const float sum = reduce_across_quad(softmax.sum[half], [](float a, float b) { return a + b; });
      factors[half] = finish_row(first_row_ + thread_row(half), softmax.maximum[half], sum);
    }
    if constexpr (Config::kRagged) {
      // Padding rows may have been computed from anything, so they are replaced, not scaled.
      const float filler = work_.sequence.broken != 0 ? not_a_number() : 0;
      const int real_rows = work_.sequence.queries - first_row_;
      result.for_each(
          [&](float& value, int half, int) { value = thread_row(half) < real_rows ? value * factors[half] : filler; });
    } else {
      result.scale_rows(factors);
    }
    if constexpr (Config::kChunkedOutput) {
      store_chunks(result);
    } else {
      store_elements(result);
    }
  }

 private:
  /// Adds the sink, writes the statistics, and returns what the row's result is multiplied by.
  WL_DEVICE float finish_row(int row, float maximum, float sum) const {
    maximum = sum == 0 ? -infinity() : maximum * args_.scalars.unit;
    float shrink = 1;
    if constexpr (Config::kHasSinks) {
      const float sink = to_float(*address_of<typename Config::Sink>(args_.sinks, 0, work_.head, 0));
      const float top = fmaxf(maximum, sink), pivot = fmaxf(top, kLowestFloat);
      shrink = ptx::exp2((maximum - pivot) * kLog2E);
      sum = fmaf(sum, shrink, ptx::exp2((sink - pivot) * kLog2E));
      maximum = top;
    }
    if (Config::kRagged && row >= work_.sequence.queries) {
      maximum = work_.sequence.broken != 0 ? not_a_number() : -infinity();
      sum = work_.sequence.broken != 0 ? not_a_number() : 0;
    }
    if (Config::kHasStatistics && thread_column() == 0 && work_.first_channel == 0 && row < work_.sequence.rows) {
      const auto store = [&](const Strided& view, float value) {
        if (view.data != nullptr) *row_address<float>(view, row) = value;
      };
      store(args_.lse, fmaf(ptx::log2(sum), kLn2, maximum));
      store(args_.row_max, maximum);
      store(args_.row_sum, sum);
    }
    return sum == 0 ? 0 : shrink * ptx::reciprocal(sum);
  }

  /// Each quad trades values until a thread has 16 adjacent bytes of one row.
  WL_DEVICE void store_chunks(const Result& result) const {
    const int row = first_row_ + thread_row(lane_index() % 2);
    const int first_channel = work_.first_channel + lane_index() / 2 % 2 * 8;
    T* start = row_address<T>(args_.out, row) + first_channel;
    Operand<T, Config::kSliceChannels> rounded;
    rounded.round_from(result);
    WL_UNROLL for (int step = 0; step < rounded.kSteps; ++step) {
      u32(&words)[4] = rounded.steps[step];
      transpose_across_quad(words);
      if (row < work_.sequence.rows && has_channel(first_channel + 16 * step)) {
        *reinterpret_cast<uint4*>(start + 16 * step) = {words[0], words[1], words[2], words[3]};
      }
    }
  }

  WL_DEVICE void store_elements(Result& result) const {
    result.for_each([&](float value, int half, int column) {
      const int row = first_row_ + thread_row(half), channel = work_.first_channel + thread_column() + column;
      if (row < work_.sequence.rows && has_channel(channel)) {
        row_address<T>(args_.out, row)[channel * args_.out.column] = from_float<T>(value);
      }
    });
  }

  static WL_DEVICE bool has_channel(int channel) {
    return Config::kValueChannels % Config::kSliceChannels == 0 || channel < Config::kValueChannels;
  }

  template <class Element>
  WL_DEVICE Element* row_address(const Strided& view, int row) const {
    return address_of<Element>(view, work_.sequence.batch, work_.head, work_.sequence.query_start + row);
  }

  const ForwardArguments& args_;
  const Work& work_;
  int first_row_;
};

}  // namespace warploom::device
