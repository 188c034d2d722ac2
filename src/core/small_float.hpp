#pragma once

#include <cstdint>

namespace warploom {

/// A binary floating-point format narrower than float, with IEEE subnormals, infinities and NaN.
struct SmallFloat {
  int exponent_bits;
  int mantissa_bits;

  double decode(std::uint32_t code) const;
  /// Rounds once, to nearest with ties to even.
  std::uint32_t encode(double value) const;
};

inline constexpr SmallFloat kFloat16{5, 10}, kBfloat16{8, 7};

}  // namespace warploom
