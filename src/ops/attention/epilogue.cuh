// Normalises a strip's result and writes it, with its statistics, straight from registers.
#pragma once

#include "device/hadamard.cuh"
#include "ops/attention/row_writer.cuh"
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
    RowWriter<T, Config::kValueChannels, Config::kSliceChannels>(args_.out, work_.sequence, work_.head, first_row_,
                                                                 work_.first_channel)
        .template write<Config::kRagged, Config::kChunkedOutput>(result, factors);
  }

 private:
  const ForwardArguments& args_;
  const Work& work_;
  int first_row_;
};

}  // namespace warploom::device
