#pragma once

#include "device/types.cuh"

namespace warploom::device {

/// Divides by a number that the host knows, with one multiplication. Both operands are under 2^31 and not negative.
struct Divisor {
  int value;
  u32 multiplier, shift;

  static WL_SHARED Divisor of(int value) {
    u32 shift = 0;
    while ((1U << shift) < static_cast<u32>(value)) ++shift;
    return {value, static_cast<u32>((((u64{1} << shift) - value) << 32) / (value > 0 ? value : 1) + 1), shift};
  }

  friend WL_SHARED int operator/(int number, const Divisor& divisor) {
    const auto high = static_cast<u32>(u64{static_cast<u32>(number)} * divisor.multiplier >> 32);
    return static_cast<int>((high + number) >> divisor.shift);
  }

  friend WL_SHARED int operator%(int number, const Divisor& divisor) {
    return number - number / divisor * divisor.value;
  }
};

}  // namespace warploom::device
