#pragma once

#include "device/ptx/mbarrier.cuh"

// The copy engine. One thread starts a copy; its bytes count toward a barrier.
namespace warploom::device::ptx {

/// Where a box starts in a tensor of four axes, innermost first.
struct BoxOrigin {
  int column, row, plane, volume;
};

WL_DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

WL_DEVICE void load_box(u32 destination, const TensorMap& map, BoxOrigin at, Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, %6}], "
      "[%2];" ::"r"(destination),
      "l"(&map), "r"(shared_address(&done)), "r"(at.column), "r"(at.row), "r"(at.plane), "r"(at.volume)
      : "memory");
}

/// The same for whole 16-byte chunks.
WL_DEVICE void load_bytes(u32 destination, const void* source, u32 bytes, Barrier& done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(destination),
      "l"(source), "r"(bytes), "r"(shared_address(&done))
      : "memory");
}

/// Writes the same place, and signals the same barrier, in each block whose bit is set in `blocks`.
WL_DEVICE void multicast_box(u32 destination, const TensorMap& map, BoxOrigin at, Barrier& done, u16 blocks) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
      "[%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(destination),
      "l"(&map), "r"(shared_address(&done)), "r"(at.column), "r"(at.row), "r"(at.plane), "r"(at.volume), "h"(blocks)
      : "memory");
}

/// Brings a box into L2.
WL_DEVICE void prefetch_box(const TensorMap& map, BoxOrigin at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map), "r"(at.column),
               "r"(at.row), "r"(at.plane), "r"(at.volume)
               : "memory");
}

/// Starts to write a box from shared memory. What lies outside the tensor is dropped.
WL_DEVICE void store_box(const TensorMap& map, BoxOrigin at, u32 source) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];" ::"l"(&map),
               "r"(source), "r"(at.column), "r"(at.row), "r"(at.plane), "r"(at.volume)
               : "memory");
}

/// Starts to add floats from shared memory, each atomically. It counts as a store.
WL_DEVICE void add_floats(float4* destination, u32 source, u32 bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(destination),
               "r"(source), "r"(bytes)
               : "memory");
}

WL_DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

/// Waits until at most `kPending` of this thread's committed groups still need their shared memory.
template <int kPending>
WL_DEVICE void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

}  // namespace warploom::device::ptx
