#pragma once

#include "device/base.cuh"

namespace warploom::device {

/// One value, for GPUs before Ampere.
template <class T>
WL_DEVICE u32 round_to_bits(float x) {
  if constexpr (kSame<T, bf16>) {
    const u32 bits = __float_as_uint(x);
    return fabsf(x) >= 0 ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fff;
  }
  u16 half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(x));
  return half;
}

/// Two values rounded to the 16-bit type T, `low` in the low half.
template <class T>
WL_DEVICE u32 pack(float low, float high) {
  u32 pair;
  if constexpr (kArchitecture < 80) {
    pair = round_to_bits<T>(low) | round_to_bits<T>(high) << 16;
  } else if constexpr (kSame<T, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

WL_DEVICE float to_float(float x) { return x; }
WL_DEVICE float to_float(bf16 x) { return __uint_as_float(static_cast<u32>(x.bits) << 16); }
WL_DEVICE float to_float(f16 x) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(x.bits));
  return value;
}

/// Half 0 or 1 of what `pack` makes.
template <class T>
WL_DEVICE float unpack(u32 pair, int half) {
  if constexpr (kSame<T, bf16>) return __uint_as_float(half == 0 ? pair << 16 : pair & 0xffff0000U);
  return to_float(f16{static_cast<u16>(pair >> 16 * half)});
}

/// Truncates and saturates. NaN gives zero.
WL_DEVICE int to_int(float x) {
  int value;
  asm("cvt.rzi.s32.f32 %0, %1;" : "=r"(value) : "f"(x));
  return value;
}

#if __CUDA_ARCH__ >= 890
/// Two values rounded to the FP8 type T, `low` in the low byte. They saturate.
template <class T>
WL_DEVICE u16 pack_fp8(float low, float high) {
  u16 pair;
  if constexpr (kSame<T, e4m3>) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

/// Two E4M3 codes as a pair of f16.
WL_DEVICE u32 widen_e4m3(u16 codes) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
  return pair;
}
#endif

/// a * b + c on pairs of a 16-bit type, rounded once. Subnormals take part in full.
template <class T>
WL_DEVICE u32 fma_pairs(u32 a, u32 b, u32 c) {
  if constexpr (kSame<T, bf16> && kArchitecture < 80) {
    const auto half = [&](int i) { return fmaf(unpack<T>(a, i), unpack<T>(b, i), unpack<T>(c, i)); };
    a = pack<T>(half(0), half(1));
  } else if constexpr (kSame<T, bf16>) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(a) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(a) : "r"(a), "r"(b), "r"(c));
  }
  return a;
}

template <class T>
WL_DEVICE u32 multiply_pairs(u32 a, u32 b) {
  return fma_pairs<T>(a, b, 0x80008000U);  // Adding -0 changes nothing.
}

/// (word & mask) | bits. Left to itself, the compiler spends an instruction on each constant.
WL_DEVICE u32 mask_and_set(u32 word, u32 mask, u32 bits) {
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(word) : "r"(word), "r"(mask), "r"(bits));
  return word;
}

template <class T>
WL_DEVICE T from_float(float x) {
  if constexpr (kSame<T, float>) {
    return x;
  } else {
    return T{static_cast<u16>(pack<T>(x, 0))};
  }
}

}  // namespace warploom::device
