#pragma once

#include "device/types.cuh"

#define WL_DEVICE __device__ __forceinline__
// Loops over registers count with an index: a range-for is not always unrolled in full, and the values then go to
// memory.
#define WL_UNROLL _Pragma("unroll")

namespace warploom::device {

template <class A, class B>
inline constexpr bool kSame = false;
template <class A>
inline constexpr bool kSame<A, A> = true;

template <bool kFirst, class First, class Second>
struct Choice {
  using Type = First;
};
template <class First, class Second>
struct Choice<false, First, Second> {
  using Type = Second;
};
template <bool kFirst, class First, class Second>
using Choose = typename Choice<kFirst, First, Second>::Type;

template <int kPlace, class First, class... Rest>
struct ListEntry : ListEntry<kPlace - 1, Rest...> {};
template <class First, class... Rest>
struct ListEntry<0, First, Rest...> {
  using Type = First;
};
template <int kPlace, class... Types>
using Nth = typename ListEntry<kPlace, Types...>::Type;

inline constexpr int kArchitecture = __CUDA_ARCH__ / 10;
inline constexpr int kWarpSize = 32, kWarpgroupSize = 128;

WL_DEVICE constexpr int divide_up(int value, int divisor) { return (value + divisor - 1) / divisor; }
WL_DEVICE constexpr int round_up(int value, int multiple) { return divide_up(value, multiple) * multiple; }
WL_DEVICE constexpr int greatest_common_divisor(int a, int b) { return b == 0 ? a : greatest_common_divisor(b, a % b); }
WL_DEVICE int clamp(int value, int low, int high) { return min(max(value, low), high); }

WL_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }

/// The shuffle tells the compiler that the whole warp agrees, so what derives from it can stay in uniform registers.
WL_DEVICE int warp_uniform(int value) { return __shfl_sync(~0U, value, 0); }
WL_DEVICE int warp_index() { return warp_uniform(static_cast<int>(threadIdx.x / kWarpSize)); }

WL_DEVICE u32 shared_address(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }

/// The block's dynamic shared memory, laid out as `Layout`.
template <class Layout>
WL_DEVICE Layout& shared_memory() {
  extern __shared__ __align__(1024) u8 dynamic_shared[];
  return *reinterpret_cast<Layout*>(dynamic_shared);
}

}  // namespace warploom::device
