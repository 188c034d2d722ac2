#pragma once

#include "device/base.cuh"

namespace warploom::device::ptx {

/// A barrier in shared memory. A phase ends when its arrivals and its expected bytes have all come.
/// Before Ampere it is a counter: the laps in its high half, and the arrivals that are still due in its low one.
class Barrier {
 public:
  WL_DEVICE void init(int arrivals) {
    if constexpr (kArchitecture < 80) {
      counter_ = arrivals_ = arrivals;
      return;
    }
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  /// Goes between `init` and the block or cluster barrier that publishes it.
  static WL_DEVICE void fence_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

  WL_DEVICE void arrive() {
    if constexpr (kArchitecture < 80) {
      __threadfence_block();
      if (atomicAdd(&counter_, ~0U) % kLap != 1) return;
      __threadfence_block();
      atomicAdd(&counter_, kLap + arrivals_);
      return;
    }
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  WL_DEVICE void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  /// Arrives on this barrier's twin in block `rank` of the cluster.
  WL_DEVICE void arrive_in_block(int rank) {
    asm volatile(
        "{.reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [twin];}" ::"r"(
            shared_address(this)),
        "r"(rank)
        : "memory");
  }

  /// Writes to the twin of `place` in block `rank`. The four bytes count toward this barrier's twin there.
  WL_DEVICE void send_to_block(int rank, u32* place, u32 word) {
    asm volatile(
        "{.reg .b32 to, done; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 done, %1, %2;"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [to], %3, [done];}" ::"r"(
            shared_address(place)),
        "r"(shared_address(this)), "r"(rank), "r"(word)
        : "memory");
  }

  /// The phase will not end before the cp.async copies that this thread has started. It counts as no arrival.
  WL_DEVICE void include_own_copies() {
    if constexpr (kArchitecture >= 80)
      asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  /// Waits until the phase with this parity has ended. A new barrier has just ended parity 1.
  WL_DEVICE void wait(u32 parity) {
    if constexpr (kArchitecture < 80) {
      while (static_cast<volatile u32&>(counter_) / kLap % 2 == parity) asm volatile("nanosleep.u32 20;");
      return __threadfence_block();
    }
#if __CUDA_ARCH__ >= 900
#define WL_WAIT "try_wait"
#else
#define WL_WAIT "test_wait"
#endif
    asm volatile("{.reg .pred p; again: mbarrier." WL_WAIT
                 ".parity.shared::cta.b64 p, [%0], %1; @!p bra again;}" ::"r"(shared_address(this)),
                 "r"(parity)
                 : "memory");
#undef WL_WAIT
  }

 private:
  static constexpr u32 kLap = 1 << 16;
  alignas(8) u32 counter_;
  u32 arrivals_;
};

}  // namespace warploom::device::ptx
