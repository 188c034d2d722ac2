// Normalises a strip's result and writes it, with its statistics, straight from registers.
#pragma once

#include "device/hadamard.cuh"
#include "ops/attention/row_end.cuh"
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
      const int row = first_row_ + thread_row(half);
      const bool writer = thread_column() == 0 && work_.first_channel == 0 && row < work_.sequence.rows;
      factors[half] = finish_row<Config>(args_, work_.sequence, work_.head, row, softmax.maximum[half], sum, writer);
    }
    if constexpr (Config::kFormat == kInt4) spread_outliers(result);
    if constexpr (Config::kRagged) {
      const float filler = padding_value(work_.sequence);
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
  /// Each quad trades values until a thread has 16 adjacent bytes of one row.
  WL_DEVICE void store_chunks(const Result& result) const {
    const int row = first_row_ + thread_row(lane_index() % 2);
    const int first_channel = work_.first_channel + lane_index() / 2 % 2 * 8;
    T* start = out_row(row) + first_channel;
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
        out_row(row)[channel * args_.out.column] = from_float<T>(value);
      }
    });
  }

  static WL_DEVICE bool has_channel(int channel) {
    return Config::kValueChannels % Config::kSliceChannels == 0 || channel < Config::kValueChannels;
  }

  WL_DEVICE T* out_row(int row) const { return row_address<T>(args_.out, work_.sequence, work_.head, row); }

  const ForwardArguments& args_;
  const Work& work_;
  int first_row_;
};

}  // namespace warploom::device
