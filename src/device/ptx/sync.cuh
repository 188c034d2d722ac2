#pragma once

#include "device/base.cuh"

// Ordering among warps, blocks and kernels.
namespace warploom::device::ptx {

/// Barrier 0 belongs to __syncthreads.
WL_DEVICE void named_barrier_wait(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
WL_DEVICE void named_barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

WL_DEVICE bool named_barrier_any(int id, int threads, bool condition) {
  u32 any;
  asm volatile("{.reg .pred p, q; setp.ne.u32 p, %3, 0; bar.red.or.pred q, %1, %2, p; selp.u32 %0, 1, 0, q;}"
               : "=r"(any)
               : "r"(id), "r"(threads), "r"(int{condition})
               : "memory");
  return any != 0;
}

/// True in one lane of a converged warp, always the same one.
WL_DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

/// Makes this thread's writes to shared memory visible to wgmma and to the copy engine.
WL_DEVICE void fence_for_async_readers() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

WL_DEVICE int cluster_size() {
  int size;
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(size));
  return size;
}

WL_DEVICE int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

/// A barrier for every thread of the cluster that has not exited.
WL_DEVICE void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

/// The two halves of such a barrier, for one that only has to publish initialised mbarriers.
WL_DEVICE void cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
WL_DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

/// Waits for the previous kernel in the stream, then lets the next one begin its own set-up.
WL_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/// For a kernel so short that the next one should not wait for its turn to set up.
WL_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/// The one read that may come before `wait_for_previous_kernel`. Its value may be stale, but it leaves nothing stale in
/// L1.
WL_DEVICE int load_early(const int* address) {
  int value;
  asm volatile("ld.relaxed.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(address));
  return value;
}

/// Keeps the work on an address from moving past a wait that follows. It costs no instruction.
template <class T>
WL_DEVICE T* computed_now(T* address) {
  asm volatile("mov.b64 %0, %1;" : "=l"(address) : "l"(address));
  return address;
}

/// Makes the compiler derive things from this word again, rather than keep them in registers. It costs no instruction.
WL_DEVICE void forget_uses(u32& word) { asm volatile("mov.b32 %0, %1;" : "=r"(word) : "r"(word)); }

/// A whole warpgroup gives up registers, or takes them, to end with `kRegisters` a thread.
template <int kRegisters>
WL_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
WL_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace warploom::device::ptx
