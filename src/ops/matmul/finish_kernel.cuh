// Adds up a product whose depth was split among blocks, in a fixed order, and applies the epilogue. A warp takes
// 16 x 16 results.
#pragma once

#include "ops/matmul/epilogue.cuh"

namespace warploom::device {

extern "C" __global__ void __launch_bounds__(128) WL_KERNEL_NAME(const __grid_constant__ ProductArguments args) {
  using Writer = Epilogue<Config, 16>;
  auto& slots = shared_memory<Writer::Slots[4]>();
  Schedule<kUngrouped, Config::kStripRows, 16> schedule(args);
  Work work;
  const bool found = schedule.find(4 * static_cast<int>(blockIdx.x) + warp_index(), work) && work.split == 0;
  ptx::wait_for_previous_kernel();
  if (!found) return;

  Accumulator<16 * Config::kSides, Config::Sum> sums;
  sums.clear();
  _Pragma("unroll 4") for (int split = 0; split < args.splits; ++split) {
    const uint4* parts =
        partial_sums_at<Config>(args, split, work.batch * args.heads.value + work.head, work.row, work.column, 0);
    WL_UNROLL for (int i = 0; i < 2 * Config::kSides; ++i) add_four_sums(&sums.values[4 * i], parts[i * kWarpSize]);
  }
  work.row_end = min(work.row_end, work.row + Config::kStripRows);
  Writer(args, slots[warp_index()]).run(sums, work, work.row, work.column);
}

}  // namespace warploom::device
