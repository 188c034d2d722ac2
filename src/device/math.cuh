#pragma once

#include "device/base.cuh"
#include "device/elements.cuh"
#include "device/ptx/special.cuh"

// What printed expressions call; see expr/operations.cpp.
namespace warploom::device {

inline constexpr float kLog2E = 1.4426950408889634F, kLn2 = 0.6931471805599453F, kLowestFloat = -0x1.fffffep127F;

WL_DEVICE float infinity() { return __uint_as_float(0x7f800000U); }
WL_DEVICE float not_a_number() { return __uint_as_float(0x7fffffffU); }

namespace math {

// Integers wrap, as they do on the CPU.
WL_DEVICE int add(int a, int b) { return static_cast<int>(static_cast<u32>(a) + b); }
WL_DEVICE int subtract(int a, int b) { return static_cast<int>(static_cast<u32>(a) - b); }
WL_DEVICE int multiply(int a, int b) { return static_cast<int>(static_cast<u32>(a) * b); }
WL_DEVICE int remainder(int a, int b) { return b == 0 || b == -1 ? 0 : a % b; }
WL_DEVICE int negate(int x) { return subtract(0, x); }
WL_DEVICE int floor_divide(int a, int b) {
  return b == 0 ? 0 : b == -1 ? negate(a) : a / b - (a % b != 0 && (a ^ b) < 0 ? 1 : 0);
}
WL_DEVICE int absolute(int x) { return x < 0 ? negate(x) : x; }
WL_DEVICE int minimum(int a, int b) { return min(a, b); }
WL_DEVICE int maximum(int a, int b) { return max(a, b); }

WL_DEVICE float add(float a, float b) { return a + b; }
WL_DEVICE float subtract(float a, float b) { return a - b; }
WL_DEVICE float negate(float x) { return -x; }
WL_DEVICE float absolute(float x) { return fabsf(x); }
WL_DEVICE float minimum(float a, float b) { return ptx::min_keeping_nan(a, b); }
WL_DEVICE float maximum(float a, float b) { return ptx::max_keeping_nan(a, b); }

}  // namespace math

/// For float32 results.
struct PreciseMath {
  static WL_DEVICE float divide(float a, float b) { return a / b; }
  static WL_DEVICE float exp(float x) { return expf(x); }
  static WL_DEVICE float log(float x) { return logf(x); }
  static WL_DEVICE float sqrt(float x) { return sqrtf(x); }
  static WL_DEVICE float tanh(float x) { return tanhf(x); }
  static WL_DEVICE float erfc(float x) { return erfcf(x); }
  static WL_DEVICE float sigmoid(float x) { return ptx::reciprocal(1 + expf(-x)); }
};

/// For results that are rounded to 16 bits or fewer.
struct FastMath {
  static WL_DEVICE float divide(float a, float b) { return __fmul_rn(a, ptx::reciprocal(b)); }
  static WL_DEVICE float exp(float x) { return ptx::exp2(x * kLog2E); }
  static WL_DEVICE float log(float x) { return __fmul_rn(ptx::log2(x), kLn2); }
  static WL_DEVICE float sqrt(float x) { return ptx::sqrt(x); }
  static WL_DEVICE float tanh(float x) { return ptx::tanh(x); }
  static WL_DEVICE float sigmoid(float x) { return ptx::reciprocal_of_normal(1 + ptx::exp2(x * -kLog2E)); }

  /// A minimax fit of the logarithm. The relative error is under 3e-5 down to erfc(4.5), which is 2e-10.
  static WL_DEVICE float erfc(float x) {
    constexpr float kTerms[] = {-2.0035323e-05F, 4.82552109e-04F, -5.20675687e-03F, 3.38718901e-02F,
                                -0.152387056F,   -0.917102632F,   -1.62805993F};
    float exponent = kTerms[0];
    WL_UNROLL for (int i = 1; i < 7; ++i) exponent = fmaf(exponent, fabsf(x), kTerms[i]);
    const float tail = ptx::exp2(exponent * fabsf(x));
    return x < 0 ? 2 - tail : tail;
  }
};

}  // namespace warploom::device
