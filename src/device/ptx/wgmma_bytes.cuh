#pragma once

#include "device/ptx/wgmma_shared.cuh"

// wgmma with 8-bit weights in registers: u8 by int8, or E4M3 by either FP8.
namespace warploom::device::ptx {

// clang-format off
#define WL_BYTES(N, n0, n1, n2, n3, n4, n5, types, rest) \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %" #n0 ", 0; wgmma.mma_async.sync.aligned.m64n" #N "k32." types " {" WL_NAMES_##N "}, " \
               "{%" #n1 ", %" #n2 ", %" #n3 ", %" #n4 "}, %" #n5 ", p" rest ";}" \
               : WL_VALUES_##N : "r"(int{accumulate}), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
#define WL_DEFINE_BYTES(N, Sum, ...) \
  template <> struct ByteWgmma<N, Sum> { \
    template <class B> static WL_DEVICE void issue(Sum (&d)[(N) / 2], const u32 (&a)[4], u64 b, bool accumulate) { __VA_ARGS__; } \
  };
#define WL_INTEGER_BYTES(N, ...) WL_DEFINE_BYTES(N, int, WL_BYTES(N, __VA_ARGS__, "s32.u8.s8", ""))
#define WL_FLOAT_BYTES(N, ...) WL_DEFINE_BYTES(N, float, \
  if constexpr (kSame<B, e4m3>) WL_BYTES(N, __VA_ARGS__, "f32.e4m3.e4m3", ", 1, 1"); \
  else WL_BYTES(N, __VA_ARGS__, "f32.e4m3.e5m2", ", 1, 1"))
#define WL_EACH_BYTE_WIDTH(X) \
  X(32, 16, 17, 18, 19, 20, 21) X(64, 32, 33, 34, 35, 36, 37) X(96, 48, 49, 50, 51, 52, 53) X(128, 64, 65, 66, 67, 68, 69)

WL_EACH_BYTE_WIDTH(WL_INTEGER_BYTES)
#undef WL_SUM
#define WL_SUM(i) "+f"(d[i])
WL_EACH_BYTE_WIDTH(WL_FLOAT_BYTES)
// clang-format on

}  // namespace warploom::device::ptx
