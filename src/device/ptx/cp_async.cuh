#pragma once

#include "device/base.cuh"

namespace warploom::device::ptx {

/// A policy for L2.
WL_DEVICE u64 first_to_leave() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

/// The destination of a copy that is read once comes from here, plus at most a constant. If CUDA 13.0's assembler can
/// split that address into a uniform register and another, it emits an illegal instruction.
WL_DEVICE u32 in_one_register(u32 address) {
  asm("and.b32 %0, %1, 0xfffffff0;" : "=r"(address) : "r"(address));
  return address;
}

/// Before Ampere a copy passes through registers, and is over when this returns. It reads from L2, as cp.async does.
template <int kWords>
WL_DEVICE void copy_at_once(u32 destination, const void* source, int bytes) {
  u32 words[4] = {};
  if (kWords == 4 && bytes == 16) {
    asm volatile("ld.global.cg.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(source)
                 : "memory");
  } else if (kWords == 1 && bytes == 4) {
    asm volatile("ld.global.cg.b32 %0, [%1];" : "=r"(words[0]) : "l"(source) : "memory");
  }
  if constexpr (kWords == 4) {
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(destination), "r"(words[0]), "r"(words[1]),
                 "r"(words[2]), "r"(words[3])
                 : "memory");
  } else {
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(destination), "r"(words[0]) : "memory");
  }
  _Pragma("unroll 1") for (int i = 0; i < bytes % (4 * kWords); ++i) {
    asm volatile("{.reg .b32 byte; ld.global.cg.u8 byte, [%1]; st.shared.u8 [%0], byte;}" ::"r"(destination + i),
                 "l"(static_cast<const u8*>(source) + i)
                 : "memory");
  }
}

/// Starts a copy of 16 aligned bytes. Only the first `bytes` are read; the rest become zero.
/// What is read `kOnce` is the first to leave L2.
template <bool kOnce = false>
WL_DEVICE void copy_chunk(u32 destination, const void* source, int bytes) {
  if constexpr (kArchitecture < 80) {
    copy_at_once<4>(destination, source, bytes);
  } else if constexpr (kOnce) {
    asm volatile(
        "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(in_one_register(destination)),
        "l"(source), "r"(bytes), "l"(first_to_leave())
        : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(destination), "l"(source), "r"(bytes)
                 : "memory");
  }
}

/// The same for all of the bytes or none. With `kOnce` the caller applies `in_one_register`.
template <bool kOnce>
WL_DEVICE void copy_chunk_or_zeros(u32 destination, const void* source, bool wanted) {
#define WL_EITHER(hint, policy)                                                                                  \
  "{.reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global" hint ".L2::128B [%0], [%1], 16, 16" policy \
  "; @!p cp.async.cg.shared.global [%0], [%1], 16, 0;}"
  if constexpr (kArchitecture < 80) {
    copy_at_once<4>(destination, source, wanted ? 16 : 0);
  } else if constexpr (kOnce) {
    asm volatile(WL_EITHER(".L2::cache_hint", ", %3")::"r"(destination), "l"(source), "r"(int{wanted}),
                 "l"(first_to_leave())
                 : "memory");
  } else {
    asm volatile(WL_EITHER("", "")::"r"(destination), "l"(source), "r"(int{wanted}) : "memory");
  }
#undef WL_EITHER
}

/// The same for 4 bytes.
WL_DEVICE void copy_word(u32 destination, const void* source, int bytes) {
  if constexpr (kArchitecture < 80) return copy_at_once<1>(destination, source, bytes);
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(destination), "l"(source), "r"(bytes) : "memory");
}

/// Brings a line into L2.
WL_DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

/// The same for whole 16-byte chunks. Does nothing before Hopper.
WL_DEVICE void prefetch([[maybe_unused]] const void* address, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

WL_DEVICE void commit_copies() {
  if constexpr (kArchitecture >= 80) asm volatile("cp.async.commit_group;" ::: "memory");
}

/// Waits until at most `kPending` of this thread's committed groups are unfinished.
template <int kPending>
WL_DEVICE void wait_for_copies() {
  if constexpr (kArchitecture >= 80) asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace warploom::device::ptx
