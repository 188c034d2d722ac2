#pragma once

#include "device/ptx/sync.cuh"
#include "device/warp_row.cuh"
#include "ops/kv_cache/arguments.cuh"

namespace warploom::device {

/// A warp copies one head of one page.
template <int kChannels>
WL_DEVICE void copy_head(const Pool& pool, int from, int to, int head) {
  using T = Config::Element;
  constexpr int kElements = kChannels * code_bits(Config::kFormat) / 16,
                kStep = Config::kAlignedPools ? 16 / sizeof(T) : 1;
  _Pragma("unroll 4") for (int i = lane_index() * kStep; i < Config::kPageSize * kElements; i += kWarpSize * kStep) {
    const auto at = [&](int page) {
      return address_of<T>(pool.rows, page, head, i / kElements) + i % kElements * pool.rows.column;
    };
    if constexpr (Config::kAlignedPools) {
      *reinterpret_cast<uint4*>(at(to)) = __ldg(reinterpret_cast<const uint4*>(at(from)));
    } else {
      *at(to) = *at(from);
    }
  }
  for (int slot = lane_index(); Config::kFormat != kPlain && slot < Config::kPageSize; slot += kWarpSize) {
    *address_of<u32>(pool.parameters, to, head, slot) = *address_of<u32>(pool.parameters, from, head, slot);
  }
}

extern "C" __global__ void WL_KERNEL_NAME(const __grid_constant__ CopyArguments args) {
  ptx::wait_for_previous_kernel();
  const Pool &keys = args.cache.keys, &values = args.cache.values;
  for_each_warp_task(i64{args.copies} * args.heads, [&](i64 task) {
    const auto copy = static_cast<int>(task / args.heads), head = static_cast<int>(task % args.heads);
    const i64 from = args.from.at(0, 0, copy), to = args.to.at(0, 0, copy);
    if (!keys.has_page(from) || !keys.has_page(to) || !values.has_page(from) || !values.has_page(to)) {
      *args.cache.error_flag = 1;
      return;
    }
    copy_head<Config::kKeyChannels>(keys, static_cast<int>(from), static_cast<int>(to), head);
    if constexpr (!Config::kValuesInKeys)
      copy_head<Config::kValueChannels>(values, static_cast<int>(from), static_cast<int>(to), head);
  });
}

}  // namespace warploom::device
