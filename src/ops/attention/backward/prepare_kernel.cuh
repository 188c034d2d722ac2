// Runs before the passes: gives each query its statistics, and clears what the passes add to.
#pragma once

#include "device/ptx/sync.cuh"
#include "ops/attention/backward/slots.cuh"
#include "ops/attention/row_end.cuh"

namespace warploom::device {

template <class Config>
class QueryPreparation {
  using T = typename Config::Element;
  using Own = Slots<Config>;

 public:
  explicit WL_DEVICE QueryPreparation(const QueryArguments& args)
      : args_(args), strip_(args.scores, args.slots, blockIdx.x) {}

  /// Gives this thread's part of the sink's gradient.
  WL_DEVICE float run() const {
    if (!strip_.has_slots) return 0;
    const float offsets[2] = {output_times_seed(thread_row(0)), output_times_seed(thread_row(1))};
    WL_UNROLL for (int i = 0; i < 8 * Own::kPanels && Config::kSumsQueries; ++i)
        Own::piece(args_.slots, strip_.slot, 0)[i * kWarpSize + lane_index()] = {};
    const int half = lane_index() % 4;
    return half < 2 ? write_statistics(thread_row(half), half == 0 ? offsets[0] : offsets[1]) : 0;
  }

 private:
  template <class Element>
  WL_DEVICE const Element* address(const Strided& view, int row) const {
    return row_address<Element>(view, strip_.sequence, strip_.head,
                                min(strip_.first_row + row, strip_.sequence.queries - 1));
  }

  WL_DEVICE float output_times_seed(int row) const {
    using Output = typename Config::Output;
    const auto* out = address<Output>(args_.scores.out, row);
    const T* seed = address<T>(args_.seed, row);
    float sum = 0;
    if constexpr (Config::kChunkedOutput) {
      WL_UNROLL for (int first = 0; first < Config::kValueChannels; first += 32) {
        const int channel = first + lane_index() % 4 * 8;
        if (first + 32 > Config::kValueChannels && channel >= Config::kValueChannels) break;
        Packed<Output, 8> left;
        Packed<T, 8> right;
        left.load(out + channel);
        right.load(seed + channel);
        WL_UNROLL for (int i = 0; i < 8; ++i) sum = fmaf(left[i], right[i], sum);
      }
    } else {
      for (int channel = lane_index() % 4; channel < Config::kValueChannels; channel += 4)
        sum = fmaf(decode(out[channel * args_.scores.out.column]), to_float(seed[channel * args_.seed.column]), sum);
    }
    if (args_.scores.encoding.scale != nullptr) sum *= *args_.scores.encoding.scale;
    return reduce_across_quad(sum, [](float a, float b) { return a + b; });
  }

  WL_DEVICE float write_statistics(int row, float offset) const {
    const ForwardArguments& scores = args_.scores;
    const bool has_sum = scores.row_sum.data != nullptr;
    float pivot = *address<float>(has_sum ? scores.row_max : scores.lse, row);
    float log_sum = has_sum ? ptx::log2(*address<float>(scores.row_sum, row)) : 0;
    if (args_.lse_seed.data != nullptr) offset -= *address<float>(args_.lse_seed, row);
    if (strip_.first_row + row >= strip_.sequence.queries || pivot == -infinity())
      pivot = infinity(), log_sum = offset = 0;

    float* own = Own::statistics(args_.slots, strip_.slot);
    *Own::statistic(own, kOffset, row) = offset;
    if constexpr (Config::kShiftsScores) {
      *Own::statistic(own, kPivot, row) = pivot;
      *Own::statistic(own, kLogSum, row) = log_sum;
    } else {
      *Own::statistic(own, kPivot, row) = fmaf(pivot, kLog2E, log_sum);
    }
    if constexpr (!Config::kHasSinks) return 0;
    const float sink = to_float(*address_of<typename Config::Sink>(scores.sinks, 0, strip_.head, 0));
    return pivot == infinity() ? 0 : -offset * ptx::exp2(fmaf(sink - pivot, kLog2E, -log_sum));
  }

  const QueryArguments& args_;
  QueryStrip<Config> strip_;
};

extern "C" __global__ void __launch_bounds__(QueryStrip<Config>::kThreads)
    WL_KERNEL_NAME(const __grid_constant__ QueryArguments args) {
  constexpr int kThreads = QueryStrip<Config>::kThreads;
  ptx::wait_for_previous_kernel();
  float sink_part = QueryPreparation<Config>(args).run();
  for (i64 i = i64{blockIdx.x} * kThreads + threadIdx.x; i < args.cleared_words; i += i64{gridDim.x} * kThreads)
    args.cleared[i] = 0;
  if (!Config::kHasSinks || args.sink_parts == nullptr) return;

  auto& parts = shared_memory<float[kThreads / kWarpSize]>();
  WL_UNROLL for (int distance = 1; distance < kWarpSize; distance *= 2) sink_part +=
      __shfl_xor_sync(~0U, sink_part, distance);
  if (lane_index() == 0) parts[threadIdx.x / kWarpSize] = sink_part;
  __syncthreads();
  if (threadIdx.x != 0) return;
  WL_UNROLL for (int warp = 1; warp < kThreads / kWarpSize; ++warp) sink_part += parts[warp];
  args.sink_parts[blockIdx.x] = sink_part;
}

}  // namespace warploom::device
