// Finds the state of each block of a mask. A block of threads takes one at a time, and each warp some of its rows.
#pragma once

#include "device/thread_group.cuh"
#include "ops/attention/arguments.cuh"

namespace warploom::device {

struct MaskInputs {
  const Table* tables;
  int batch, head, query, key;
};

extern "C" __global__ void __launch_bounds__(Config::kThreads)
    WL_KERNEL_NAME(const __grid_constant__ BlockMaskArguments args) {
  using Block = ThreadGroup<Config::kThreads>;
  constexpr int kWarpRows = kMaskBlock / Block::kWarps, kRowsAtOnce = 4;
  ptx::wait_for_previous_kernel();
  const u32 down = divide_up(args.queries, kMaskBlock), across = divide_up(args.keys, kMaskBlock);
  for (u32 block = blockIdx.x; block < args.blocks; block += gridDim.x) {
    const int column = block % across, row = block / across % down, matrix = block / across / down;
    MaskInputs in{args.tables, matrix / args.heads, matrix % args.heads};
    bool keeps = false, hides = false;
    WL_NO_UNROLL for (int first = 0; first < kWarpRows; first += kRowsAtOnce) {
      WL_UNROLL for (int i = 0; i < kRowsAtOnce * kMaskBlock / kWarpSize; ++i) {
        in.query = min(row * kMaskBlock + Block::warp() * kWarpRows + first + i % kRowsAtOnce, args.queries - 1);
        in.key = min(column * kMaskBlock + i / kRowsAtOnce * kWarpSize + lane_index(), args.keys - 1);
        bool kept = Config::MaskRule::keeps(in);
        if constexpr (Config::kHasMask)
          kept &= address_of<u8>(args.mask, in.batch, in.head, in.query)[in.key * args.mask.column] != 0;
        keeps |= kept;
        hides |= !kept;
      }
      if (__any_sync(~0U, keeps) && __any_sync(~0U, hides)) break;
    }
    keeps = Block::any(keeps);
    hides = Block::any(hides);
    if (threadIdx.x == 0)
      address_of<u8>(args.out, in.batch, in.head, row)[column * args.out.column] = !keeps  ? kEmpty
                                                                                   : hides ? kPartial
                                                                                           : kFull;
  }
}

}  // namespace warploom::device
