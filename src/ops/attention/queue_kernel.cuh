// Runs before a forward kernel: resets its work queue and, if lengths live on the device, lists the sequence of each
// block of rows.
#pragma once

#include "device/block_scan.cuh"
#include "device/ptx/sync.cuh"
#include "ops/attention/sequences.cuh"

namespace warploom::device {

extern "C" __global__ void __launch_bounds__(Config::kThreads)
    WL_KERNEL_NAME(const __grid_constant__ QueueArguments args) {
  ptx::wait_for_previous_kernel();
  const int thread = static_cast<int>(threadIdx.x);
  using Block = ThreadGroup<Config::kThreads>;
  const BatchEntries<Config, Block> entries(args.lengths);
  const bool all_broken =
      args.checks_both_sides != 0 && args.lengths.keys.packed != 0 && entries.is_disordered(args.lengths.keys);
  using Scan = BlockScan<int, Block>;
  Scan scan(shared_memory<Scan::Shared>());
  auto* table = reinterpret_cast<Sequence*>(args.queue + 1);
  for (int first = 0; first < entries.count(); first += Config::kThreads) {
    Sequence sequence = first + thread < entries.count() ? entries.for_forward(first + thread) : Sequence{};
    if (all_broken)
      sequence = {.batch = sequence.batch, .query_start = sequence.query_start, .rows = sequence.rows, .broken = 1};
    if (sequence.broken != 0) *args.error_flag = 1;
    const int blocks = divide_up(sequence.rows, args.block_rows);
    sequence.first_block = scan.add(blocks);
    for (int block = 0; block < blocks; ++block) table[sequence.first_block + block] = sequence;
  }
  if (thread == 0) *args.queue = {.tiles_taken = 0, .blocks = scan.total()};
}

}  // namespace warploom::device
