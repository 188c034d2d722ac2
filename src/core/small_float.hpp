#pragma once

#include <cstdint>

namespace warploom {

/// A binary floating-point format narrower than float, with IEEE subnormals.
struct SmallFloat {
  int exponent_bits;
  int mantissa_bits;
  bool saturates = false;  ///< It has no infinity: only the code of all ones is NaN, and encoding clamps.

  double decode(std::uint32_t code) const;
  /// Rounds once, to nearest with ties to even.
  std::uint32_t encode(double value) const;
};

inline constexpr SmallFloat kFloat16{5, 10}, kBfloat16{8, 7}, kFloat8E4M3{4, 3, true}, kFloat8E5M2{5, 2};

}  // namespace warploom
