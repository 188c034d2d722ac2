// What mma.cuh offers, for Volta and Turing. Registers are laid out as Ampere's instructions have them, so no kernel
// can tell.
#pragma once

#include "device/ptx/convert.cuh"

namespace warploom::device::ptx::older {

/// Not volatile, so that an operand which several products share is moved once.
WL_DEVICE u32 from_lane(u32 word, int lane) {
  asm("shfl.sync.idx.b32 %0, %1, %2, 31, 0xffffffff;" : "=r"(word) : "r"(word), "r"(lane));
  return word;
}
WL_DEVICE float from_lane(float value, int lane) { return __uint_as_float(from_lane(__float_as_uint(value), lane)); }

WL_DEVICE void load_matrices(u32 (&out)[4], u32 address) {
  const int lane = lane_index();
  __syncwarp();
  WL_UNROLL for (int i = 0; i < 4; ++i) {
    const u32 own = __shfl_sync(~0U, address, 8 * i + lane / 4) + lane % 4 * 4;
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(out[i]) : "r"(own) : "memory");
  }
}

WL_DEVICE u32 transpose_matrix(u32 pair) {
  const int lane = lane_index(), source = lane % 4 * 8 + lane / 8;
  return __byte_perm(__shfl_sync(~0U, pair, source), __shfl_sync(~0U, pair, source + 4),
                     lane / 4 % 2 == 0 ? 0x5410 : 0x7632);
}

/// Volta multiplies 8 x 4 by 4 x 8 in each of four groups of eight lanes. A group takes the depths that one lane of
/// each quad holds, and the groups' products are then added up.
WL_DEVICE void multiply_on_volta(float* d, const u32 (&a)[4], u32 b0, u32 b1) {
  const int lane = lane_index(), source = (lane % 4 + lane / 16 * 4) * 4 + lane / 4 % 4;
  WL_UNROLL for (int half = 0; half < 2; ++half) {
    float part[8];
    asm("mma.sync.aligned.m8n8k4.row.col.f32.f16.f16.f32 {%0, %1, %2, %3, %4, %5, %6, %7}, {%8, %9}, {%10, %11},"
        " {%12, %12, %12, %12, %12, %12, %12, %12};"
        : "=f"(part[0]), "=f"(part[1]), "=f"(part[2]), "=f"(part[3]), "=f"(part[4]), "=f"(part[5]), "=f"(part[6]),
          "=f"(part[7])
        : "r"(from_lane(a[half], source)), "r"(from_lane(a[2 + half], source)), "r"(from_lane(b0, source)),
          "r"(from_lane(b1, source)), "f"(0.0F));
    // Each step halves what a lane keeps: first by columns, then by rows.
    WL_UNROLL for (int kept = 4; kept >= 2; kept /= 2) {
      const bool upper = (lane & 16 / kept) != 0;
      WL_UNROLL for (int i = 0; i < kept; ++i) part[i] =
          (upper ? part[kept + i] : part[i]) + from_lane(upper ? part[i] : part[kept + i], lane ^ 16 / kept);
    }
    WL_UNROLL for (int i = 0; i < 2; ++i) d[2 * half + i] +=
        from_lane(part[i], (lane & 24) | (lane & 3) << 1 | (lane >> 2 & 1));
  }
}

/// Turing's shapes are half as deep, and for integers half as tall too.
template <class A, class Sum>
WL_DEVICE void multiply_on_turing(Sum* d, const u32 (&a)[4], u32 b0, u32 b1) {
#define WL_BYTES(left)                                                                       \
  asm("mma.sync.aligned.m8n8k16.row.col.s32." left ".s8.s32 {%0, %1}, {%2}, {%3}, {%4, %5};" \
      : "=r"(d[2 * half]), "=r"(d[2 * half + 1])                                             \
      : "r"(a[2 * step + half]), "r"(b), "r"(d[2 * half]), "r"(d[2 * half + 1]))
  WL_UNROLL for (int step = 0; step < 2; ++step) {
    const u32 b = step == 0 ? b0 : b1;
    if constexpr (kSame<A, f16>) {
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%7, %8, %9, %10};"
          : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3])
          : "r"(a[2 * step]), "r"(a[2 * step + 1]), "r"(b), "f"(d[0]), "f"(d[1]), "f"(d[2]), "f"(d[3]));
    } else if constexpr (kSame<A, u8>) {
      WL_UNROLL for (int half = 0; half < 2; ++half) WL_BYTES("u8");
    } else {
      WL_UNROLL for (int half = 0; half < 2; ++half) WL_BYTES("s8");
    }
  }
#undef WL_BYTES
}

template <class A, class Sum>
WL_DEVICE Sum add_dot(u32 a, u32 b, Sum sum) {
  if constexpr (kSame<A, bf16>) {
    sum = fmaf(unpack<A>(a, 1), unpack<A>(b, 1), fmaf(unpack<A>(a, 0), unpack<A>(b, 0), sum));
  } else if constexpr (kSame<A, float>) {
    sum = fmaf(__uint_as_float(a & 0xffffe000U), __uint_as_float(b & 0xffffe000U), sum);
  } else if constexpr (kSame<A, u8>) {
    asm("dp4a.u32.s32 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(b), "r"(sum));
  } else {
    asm("dp4a.s32.s32 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(b), "r"(sum));
  }
  return sum;
}

/// For the types that the tensor cores lack.
template <class A, class Sum>
WL_DEVICE void multiply_by_threads(Sum* d, const u32 (&a)[4], u32 b0, u32 b1) {
  const int lane = lane_index();
  _Pragma("unroll 1") for (int owner = 0; owner < 4; ++owner) {
    WL_UNROLL for (int i = 0; i < 8; ++i) {
      const int step = i / 4, half = i / 2 % 2, column = lane % 4 * 2 + i % 2;
      d[i % 4] = add_dot<A>(from_lane(a[2 * step + half], lane / 4 * 4 + owner),
                            from_lane(step == 0 ? b0 : b1, 4 * column + owner), d[i % 4]);
    }
  }
}

template <class A, class Sum>
WL_DEVICE void mma(Sum* d, const u32 (&a)[4], u32 b0, u32 b1) {
  if constexpr (kArchitecture == 75 && (kSame<A, f16> || sizeof(A) == 1)) {
    multiply_on_turing<A>(d, a, b0, b1);
  } else if constexpr (kSame<A, f16>) {
    multiply_on_volta(d, a, b0, b1);
  } else {
    multiply_by_threads<A>(d, a, b0, b1);
  }
}

}  // namespace warploom::device::ptx::older
