#pragma once

#include "device/ptx/wgmma.cuh"

// wgmma for every type, with both operands in shared memory. Each product sums over 32 bytes, and only 16-bit operands
// can be transposed. It is a file apart because reading these lists takes the compiler time.
namespace warploom::device::ptx {

// clang-format off
#define WL_ISSUE(N, n0, n1, n2, types, rest) \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %" #n0 ", 0; wgmma.mma_async.sync.aligned.m64n" #N types " {" WL_NAMES_##N "}, %" #n1 ", %" #n2 ", p" rest ";}" \
               : WL_VALUES_##N : "r"(int{accumulate}), "l"(a), "l"(b), "n"(int{kTransposeA}), "n"(int{kTransposeB}))
#define WL_DEFINE_ISSUE(N, Sum, ...) \
  template <> struct SharedWgmma<N, Sum> { \
    template <class A, class B, bool kTransposeA, bool kTransposeB> \
    static WL_DEVICE void issue(Sum (&d)[(N) / 2], u64 a, u64 b, bool accumulate) { __VA_ARGS__; } \
  };
#define WL_FOR_FLOATS(N, n0, n1, n2, n3, n4) WL_DEFINE_ISSUE(N, float, \
  if constexpr (kSame<A, bf16>) WL_ISSUE(N, n0, n1, n2, "k16.f32.bf16.bf16", ", 1, 1, %" #n3 ", %" #n4); \
  else if constexpr (kSame<A, f16>) WL_ISSUE(N, n0, n1, n2, "k16.f32.f16.f16", ", 1, 1, %" #n3 ", %" #n4); \
  else if constexpr (kSame<A, float>) WL_ISSUE(N, n0, n1, n2, "k8.f32.tf32.tf32", ", 1, 1"); \
  else if constexpr (kSame<A, e4m3> && kSame<B, e4m3>) WL_ISSUE(N, n0, n1, n2, "k32.f32.e4m3.e4m3", ", 1, 1"); \
  else if constexpr (kSame<A, e4m3>) WL_ISSUE(N, n0, n1, n2, "k32.f32.e4m3.e5m2", ", 1, 1"); \
  else if constexpr (kSame<B, e4m3>) WL_ISSUE(N, n0, n1, n2, "k32.f32.e5m2.e4m3", ", 1, 1"); \
  else WL_ISSUE(N, n0, n1, n2, "k32.f32.e5m2.e5m2", ", 1, 1"))
#define WL_FOR_INTEGERS(N, n0, n1, n2, n3, n4) WL_DEFINE_ISSUE(N, int, WL_ISSUE(N, n0, n1, n2, "k32.s32.s8.s8", ""))
#define WL_EACH_WIDTH(X) \
  X(32, 16, 17, 18, 19, 20) X(64, 32, 33, 34, 35, 36) X(80, 40, 41, 42, 43, 44) X(96, 48, 49, 50, 51, 52) \
  X(112, 56, 57, 58, 59, 60) X(128, 64, 65, 66, 67, 68) X(160, 80, 81, 82, 83, 84) X(192, 96, 97, 98, 99, 100) \
  X(224, 112, 113, 114, 115, 116) X(256, 128, 129, 130, 131, 132)

WL_EACH_WIDTH(WL_FOR_FLOATS)
#undef WL_SUM
#define WL_SUM(i) "+r"(d[i])
WL_EACH_WIDTH(WL_FOR_INTEGERS)
// clang-format on

}  // namespace warploom::device::ptx
