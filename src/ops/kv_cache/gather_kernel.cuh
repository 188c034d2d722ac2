#pragma once

#include "device/ptx/sync.cuh"
#include "ops/kv_cache/arguments.cuh"
#include "ops/kv_cache/codec.cuh"

namespace warploom::device {

template <int kChannels>
WL_DEVICE void gather_row(const GatherArguments& args, const Pool& pool, const Strided& out, int sequence, int position,
                          int head) {
  using T = Config::Element;
  const int length = args.lengths[sequence], slot = position % Config::kPageSize;
  const bool fits = length >= 0 && length <= args.capacity, wanted = fits && position < length;
  const int page = wanted ? *pool.table_entry(sequence, position / Config::kPageSize) : -1;
  WarpRow<kChannels> row;
  if (pool.has_page(page)) {
    row = Codec<T, Config::kFormat>::template load<kChannels>(address_of<T>(pool.rows, page, head, slot),
                                                              pool.rows.column,
                                                              address_of<u32>(pool.parameters, page, head, slot));
  } else {
    const bool bad = wanted || !fits;
    if (bad) *args.cache.error_flag = 1;
    row.fill([&](int) { return bad ? not_a_number() : 0; });
  }
  row.template store<false>(address_of<T>(out, sequence, head, position), out.column);
}

extern "C" __global__ void WL_KERNEL_NAME(const __grid_constant__ GatherArguments args) {
  ptx::wait_for_previous_kernel();
  for_each_warp_task(i64{args.sequences} * args.positions * args.heads, [&](i64 task) {
    const i64 token = task / args.heads;
    const auto head = static_cast<int>(task % args.heads), position = static_cast<int>(token % args.positions);
    const auto sequence = static_cast<int>(token / args.positions);
    gather_row<Config::kKeyChannels>(args, args.cache.keys, args.keys, sequence, position, head);
    gather_row<Config::kValueChannels>(args, args.cache.values, args.values, sequence, position, head);
  });
}

}  // namespace warploom::device
