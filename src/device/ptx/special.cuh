#pragma once

#include "device/base.cuh"

// Single instructions of the special function unit, and others that C++ cannot name.
namespace warploom::device::ptx {

/// Within 2 units in the last place. Subnormal results become zero.
WL_DEVICE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

WL_DEVICE float log2(float x) {
  asm("lg2.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

/// Within 1 unit in the last place. Unlike a division it has no slow path, whose call would serialise wgmma.
WL_DEVICE float reciprocal(float x) {
  asm("rcp.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

/// The same in one instruction, with subnormals taken as zero.
WL_DEVICE float reciprocal_of_normal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

WL_DEVICE float sqrt(float x) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

/// Relative error up to 2^-11.
WL_DEVICE float tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

/// For angles from -pi to pi, within 2^-20.
WL_DEVICE float sin(float x) {
  asm("sin.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

WL_DEVICE float cos(float x) {
  asm("cos.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

WL_DEVICE float min_keeping_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

WL_DEVICE float max_keeping_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

}  // namespace warploom::device::ptx
