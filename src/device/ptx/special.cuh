#pragma once

#include "device/base.cuh"

// Single instructions of the special function unit, and others that C++ cannot name.
//
// None has an operand that is both read and written: where NVRTC 13.0 copies such an instruction into the two branches
// before it, it can drop the input.
namespace warploom::device::ptx {

/// Within 2 units in the last place. Subnormal results become zero.
WL_DEVICE float exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

WL_DEVICE float log2(float x) {
  float y;
  asm("lg2.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/// Within 1 unit in the last place. Unlike a division it has no slow path, whose call would serialise wgmma.
WL_DEVICE float reciprocal(float x) {
  float y;
  asm("rcp.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/// The same in one instruction, with subnormals taken as zero.
WL_DEVICE float reciprocal_of_normal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

WL_DEVICE float sqrt(float x) {
  float y;
  asm("sqrt.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/// Relative error up to 2^-11.
WL_DEVICE float tanh(float x) {
  if constexpr (kArchitecture < 75) return tanhf(x);
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/// For angles from -pi to pi, within 2^-20.
WL_DEVICE float sin(float x) {
  float y;
  asm("sin.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

WL_DEVICE float cos(float x) {
  float y;
  asm("cos.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

WL_DEVICE float min_keeping_nan(float a, float b) {
  if constexpr (kArchitecture < 80) return a < b || a != a ? a : b;
  float y;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
  return y;
}

WL_DEVICE float max_keeping_nan(float a, float b) {
  if constexpr (kArchitecture < 80) return a > b || a != a ? a : b;
  float y;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
  return y;
}

}  // namespace warploom::device::ptx
