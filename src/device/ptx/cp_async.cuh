#pragma once

#include "device/base.cuh"

namespace warploom::device::ptx {

/// Starts a copy of 16 aligned bytes. Only the first `bytes` are read; the rest become zero.
WL_DEVICE void copy_chunk(u32 destination, const void* source, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination), "l"(source), "r"(bytes) : "memory");
}

WL_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits until at most `kPending` of this thread's committed groups are unfinished.
template <int kPending>
WL_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace warploom::device::ptx
