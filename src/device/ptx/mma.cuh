#pragma once

#include "device/ptx/older_mma.cuh"

// Products and matrix loads that one warp performs.
namespace warploom::device::ptx {

/// Loads four 8 x 8 matrices of 16-bit values. Lane i gives the address of row i % 8 of matrix i / 8.
WL_DEVICE void load_matrices(u32 (&out)[4], u32 address) {
  if constexpr (kArchitecture < 75) return older::load_matrices(out, address);
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(address)
               : "memory");
}

WL_DEVICE void load_matrices_transposed(u32 (&out)[4], u32 address) {
  if constexpr (kArchitecture < 75) {
    older::load_matrices(out, address);
    WL_UNROLL for (int i = 0; i < 4; ++i) out[i] = older::transpose_matrix(out[i]);
    return;
  }
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(address)
               : "memory");
}

/// Transposes an 8 x 8 matrix of 16-bit values that is held a pair to a lane.
WL_DEVICE u32 transpose_matrix(u32 pair) {
  if constexpr (kArchitecture < 75) return older::transpose_matrix(pair);
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(pair) : "r"(pair));
  return pair;
}

/// The reverse of `load_matrices`. Needs Hopper.
WL_DEVICE void store_matrices(u32 address, const u32 (&in)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(in[0]),
               "r"(in[1]), "r"(in[2]), "r"(in[3])
               : "memory");
}

#define WL_MMA(shape_and_types, sum)                                                                             \
  asm("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %11, %12, %13};" \
      : "=" sum(d[0]), "=" sum(d[1]), "=" sum(d[2]), "=" sum(d[3])                                               \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1), sum(d[0]), sum(d[1]), sum(d[2]), sum(d[3]))

/// d[16 x 8] += a[16 x k] b[k x 8], where k is 32 bytes. Of a float only the TF32 bits take part. FP8 needs Ada.
template <class A, class B = A, class Sum>
WL_DEVICE void mma(Sum* d, const u32 (&a)[4], u32 b0, u32 b1) {
  if constexpr (kArchitecture < 80) {
    older::mma<A>(d, a, b0, b1);
  } else if constexpr (kSame<A, bf16>) {
    WL_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "f");
  } else if constexpr (kSame<A, f16>) {
    WL_MMA("m16n8k16.row.col.f32.f16.f16.f32", "f");
  } else if constexpr (kSame<A, float>) {
    WL_MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "f");
  } else if constexpr (kSame<A, u8>) {
    WL_MMA("m16n8k32.row.col.s32.u8.s8.s32", "r");
  } else if constexpr (kSame<A, i8>) {
    WL_MMA("m16n8k32.row.col.s32.s8.s8.s32", "r");
  } else if constexpr (kSame<A, e4m3> && kSame<B, e4m3>) {
    WL_MMA("m16n8k32.row.col.f32.e4m3.e4m3.f32", "f");
  } else if constexpr (kSame<A, e4m3>) {
    WL_MMA("m16n8k32.row.col.f32.e4m3.e5m2.f32", "f");
  } else if constexpr (kSame<B, e4m3>) {
    WL_MMA("m16n8k32.row.col.f32.e5m2.e4m3.f32", "f");
  } else {
    WL_MMA("m16n8k32.row.col.f32.e5m2.e5m2.f32", "f");
  }
}

#undef WL_MMA

}  // namespace warploom::device::ptx
