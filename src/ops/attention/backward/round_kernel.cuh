// Writes the queries' gradients from their sums.
#pragma once

#include "device/ptx/sync.cuh"
#include "ops/attention/backward/slots.cuh"
#include "ops/attention/row_writer.cuh"

namespace warploom::device {

extern "C" __global__ void __launch_bounds__(QueryStrip<Config>::kThreads)
    WL_KERNEL_NAME(const __grid_constant__ QueryArguments args) {
  constexpr int kWidth = round_up(Config::kKeyChannels, 16);
  ptx::wait_for_previous_kernel();
  // The last sums may still be in L2.
  const QueryStrip<Config> strip(args.scores, args.slots, gridDim.x - 1 - blockIdx.x);
  const float4* pieces = Slots<Config>::piece(args.slots, strip.slot, 0) + lane_index();
  Accumulator<kWidth> sums;
  WL_UNROLL for (int i = 0; i < kWidth / 2; i += 4) {
    const float4 four = strip.has_slots ? pieces[i / 4 * kWarpSize] : float4{};
    sums.values[i] = four.x, sums.values[i + 1] = four.y, sums.values[i + 2] = four.z, sums.values[i + 3] = four.w;
  }
  RowWriter<Config::Gradient, Config::kKeyChannels, kWidth>(args.gradient, strip.sequence, strip.head, strip.first_row,
                                                            0)
      .write<Config::kRagged, Config::kChunkedGradients, Config::kEncodes>(sums, {args.factor, args.factor},
                                                                           args.encoding);
}

}  // namespace warploom::device
