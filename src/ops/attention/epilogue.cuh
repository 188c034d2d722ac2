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
  using Result = Accumulator<Config::kSliceChannels>;

  WL_DEVICE Epilogue(const ForwardArguments& args, const Work& work, int first_row)
      : args_(args), work_(work), first_row_(first_row) {}

  /// `result` times `scales` goes with `softmax`.
  WL_DEVICE void write(Result& result, const OnlineSoftmax& softmax, const float (&scales)[2] = {1, 1}) const {
    float factors[2];
    WL_UNROLL for (int half = 0; half < 2; ++half) {
      const float sum = reduce_across_quad(softmax.sum[half], [](float a, float b) { return a + b; });
      const int row = first_row_ + thread_row(half);
      const bool writer = thread_column() == 0 && work_.first_channel == 0 && row < work_.sequence.rows;
      factors[half] = finish_row<Config>(args_, work_.sequence, work_.head, row, softmax.maximum[half], sum, writer);
      if constexpr (Config::kEncodes) {
        const float largest =
            Config::kDropout == kNoDropout ? factors[half] : factors[half] * ptx::reciprocal(args_.dropout.scale);
        if (args_.weights_amax != nullptr)
          raise_amax(args_.weights_amax, row < work_.sequence.queries ? fmaxf(largest, 0) : 0);
      }
      factors[half] *= scales[half];
    }
    if constexpr (Config::kFormat == kInt4) spread_outliers(result);
    RowWriter<typename Config::Output, Config::kValueChannels, Config::kSliceChannels, Config::kInterleavedOutput>(
        args_.out, work_.sequence, work_.head, first_row_, work_.first_channel)
        .template write<Config::kRagged, Config::kChunkedOutput, Config::kEncodes>(result, factors, args_.encoding);
  }

 private:
  const ForwardArguments& args_;
  const Work& work_;
  int first_row_;
};

}  // namespace warploom::device
