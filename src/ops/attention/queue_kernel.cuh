// Runs before an attention kernel: resets its work queue and, if lengths live on the device, checks them and lists the
// sequence of each block of rows. The attention kernels can then trust every index.
#pragma once

#include "device/block_scan.cuh"
#include "device/ptx/sync.cuh"
#include "ops/attention/arguments.cuh"

namespace warploom::device {

struct Span {
  int start, length;
  bool valid;
};

/// What the offsets give sequence `batch`, or else the whole axis.
WL_DEVICE Span reserved_span(const LengthSource& side, int batch) {
  if (side.offsets == nullptr) return {0, side.capacity, true};
  const int begin = side.offsets[batch * side.offsets_stride], end = side.offsets[(batch + 1) * side.offsets_stride];
  const bool valid = begin >= 0 && begin <= end && (side.packed ? end : end - begin) <= side.capacity;
  return valid ? Span{side.packed ? begin : 0, end - begin, true} : Span{0, 0, false};
}

WL_DEVICE Span used_span(const LengthSource& side, int batch) {
  const Span reserved = reserved_span(side, batch);
  const int length = side.lengths != nullptr ? side.lengths[batch * side.lengths_stride] : reserved.length;
  const bool valid = reserved.valid && length >= 0 && length <= reserved.length && length <= side.longest;
  return {reserved.start, length, valid};
}

WL_DEVICE Sequence batch_entry(const QueueArguments& args, int batch) {
  const Span queries = used_span(args.queries, batch), keys = used_span(args.keys, batch);
  const int rows = args.queries.packed ? reserved_span(args.queries, batch).length : args.queries.capacity;
  if (!queries.valid || !keys.valid) return {.batch = batch, .query_start = queries.start, .rows = rows, .broken = 1};
  return {batch, queries.start, rows, queries.length, keys.start, keys.length};
}

/// Packed rows before the first sequence (side 0) or after the last (side 1). They are written as padding.
WL_DEVICE Sequence unowned_rows(const QueueArguments& args, int side) {
  const LengthSource& queries = args.queries;
  if (side == 0) return {.rows = queries.offsets[0]};
  const int end = queries.offsets[args.batch * queries.offsets_stride];
  return {.query_start = end, .rows = queries.capacity - end};
}

extern "C" __global__ void __launch_bounds__(Config::kThreads)
    WL_KERNEL_NAME(const __grid_constant__ QueueArguments args) {
  ptx::wait_for_previous_kernel();
  const int thread = static_cast<int>(threadIdx.x);
  const bool packed = args.queries.packed != 0;

  // Once packed offsets are out of order, no row can be said to belong to any sequence.
  bool disordered = false;
  for (int batch = thread; packed && batch < args.batch; batch += Config::kThreads) {
    disordered |= !reserved_span(args.queries, batch).valid;
  }
  disordered = __syncthreads_or(disordered) != 0;

  BlockScan<Config::kThreads> scan(shared_memory<BlockScan<Config::kThreads>::Shared>());
  auto* table = reinterpret_cast<Sequence*>(args.queue + 1);
  const int entries = disordered ? 1 : args.batch + (packed ? 2 : 0);
  for (int first = 0; first < entries; first += Config::kThreads) {
    const int entry = first + thread;
    Sequence sequence{};
    if (entry < entries) {
      sequence = disordered           ? Sequence{.rows = args.queries.capacity, .broken = 1}
                 : entry < args.batch ? batch_entry(args, entry)
                                      : unowned_rows(args, entry - args.batch);
    }
    if (sequence.broken != 0) *args.error_flag = 1;
    const int blocks = divide_up(sequence.rows, args.block_rows);
    sequence.first_block = scan.add(blocks);
    for (int block = 0; block < blocks; ++block) table[sequence.first_block + block] = sequence;
  }
  if (thread == 0) *args.queue = {.tiles_taken = 0, .blocks = scan.total()};
}

}  // namespace warploom::device
