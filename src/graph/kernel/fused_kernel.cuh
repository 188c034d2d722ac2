// The row and map templates. `Config::run` is generated from a graph: it loads, sweeps, reduces and stores with the
// parts in this folder, and holds the arithmetic for one element.
#pragma once

#include "graph/kernel/reductions.cuh"

namespace warploom::device {

/// The parts, under names that generated code can use before they are defined.
struct FusedKernel {
  template <class Access>
  using In = Input<Config, Access>;
  template <class Access>
  using Out = Output<Config, Access>;
  template <class Rule, class Value>
  using Held = ForBlocks<Config, Rule, Value>;
  template <class Rule>
  using Fold = Folded<Config, Rule>;
  template <class Rule, class Access>
  using Part = Share<Config, Rule, Access>;
};

extern "C" __global__ void __launch_bounds__(Config::kTileRows > 1 ? kTileThreads : kMostFusedThreads,
                                             Config::kResidentBlocks)
    WL_KERNEL_NAME(const __grid_constant__ FusedArguments<Config::kWords, Config::kEntries> args) {
  int entry = 0, block = static_cast<int>(blockIdx.x);
  if constexpr (Config::kEntries > 1) {
    WL_UNROLL for (int i = 1; i < Config::kEntries; ++i) entry += block >= args.first_blocks[i] ? 1 : 0;
    block -= args.first_blocks[entry];
  }
  FusedThread<Config> thread(args.entries[entry], block);
  Exchange<Config> exchange(thread);
  ptx::wait_for_previous_kernel();
  Config::run<FusedKernel>(thread, exchange);
}

}  // namespace warploom::device
