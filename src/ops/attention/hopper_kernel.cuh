// Attention forward on Hopper. Blocks are persistent: one warp chooses tiles and feeds them through the copy engine,
// and warpgroups of 64 rows each compute them with wgmma. For short sequences, several small blocks share a
// multiprocessor, and each loads a few tiles ahead.
#pragma once

#include "ops/attention/hopper_consumer.cuh"
#include "ops/attention/hopper_producer.cuh"
#include "ops/attention/hopper_transposer.cuh"

namespace warploom::device {

extern "C" __global__ void __launch_bounds__(HopperLayout<Config>::kThreads, Config::kResidentBlocks)
    WL_KERNEL_NAME(const __grid_constant__ HopperArguments args) {
  using Layout = HopperLayout<Config>;
  auto& shared = shared_memory<Layout::Shared>();
  const int warp = warp_index(), blocks = ptx::cluster_size();
  if (threadIdx.x == 0) {
    if constexpr (Config::kKeyLoad != kLoadByThreads) {
      ptx::prefetch_map(args.k_map);
      ptx::prefetch_map(args.v_map);
    }
    ptx::prefetch_map(args.q_map);
    for (auto& pipeline : shared.q_pipelines) pipeline.init(4);
    shared.k_pipeline.init(4 * Layout::kWarpgroups * blocks, Layout::kLoadingWarps + (Layout::kStagesScores ? 1 : 0));
    shared.v_pipeline.init((Layout::kHasCodes ? Layout::kTurningWarps : 4 * Layout::kWarpgroups) * blocks,
                           Layout::kLoadingWarps);
    if constexpr (Layout::kHasCodes) {
      shared.turned_pipeline.init(4 * Layout::kWarpgroups, Layout::kTurningWarps);
      for (bool& ends : shared.ends_values) ends = false;
    }
    shared.ragged_values.init(Layout::kLoadingWarps);
    ptx::Barrier::fence_init();
  }
  __syncthreads();
  if (blocks > 1) ptx::cluster_sync();
  ptx::wait_for_previous_kernel();

  constexpr bool kTradesRegisters = Layout::kWarpgroups * Config::kResidentBlocks > 1;
  if (warp < 4) {
    if constexpr (kTradesRegisters) ptx::shrink_registers<Config::kProducerRegisters>();
    if (warp < Layout::kLoadingWarps) {
      HopperProducer<Config>(args, shared, warp).run();
    } else if constexpr (Layout::kHasCodes) {
      turn_values<Config>(shared, warp - 1);
    }
  } else {
    if constexpr (kTradesRegisters) ptx::grow_registers<Config::kConsumerRegisters>();
    HopperConsumer<Config> consumer(args.forward, shared, warp - 4);
    if constexpr (Config::kOverlaps) {
      consumer.run_overlapped();
    } else {
      consumer.run_in_order();
    }
  }
  // A block's barriers must outlive its partner's last release.
  if (blocks > 1) ptx::cluster_sync();
}

}  // namespace warploom::device
