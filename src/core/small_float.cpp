#include "core/small_float.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

namespace warploom {
namespace {

double power_of_two(int exponent) { return std::bit_cast<double>(static_cast<std::uint64_t>(exponent + 1023) << 52); }

}  // namespace

double SmallFloat::decode(std::uint32_t code) const {
  const int top_exponent = (1 << exponent_bits) - 1, bias = top_exponent / 2;
  const int exponent = static_cast<int>(code >> mantissa_bits) & top_exponent;
  const std::uint32_t leading_one = 1U << mantissa_bits, mantissa = code & (leading_one - 1);
  const double sign = (code >> (exponent_bits + mantissa_bits) & 1) != 0 ? -1 : 1;
  if (exponent == top_exponent && (!saturates || mantissa == leading_one - 1)) {
    return mantissa == 0 ? sign * std::numeric_limits<double>::infinity() : std::numeric_limits<double>::quiet_NaN();
  }
  const std::uint32_t significand = exponent == 0 ? mantissa : mantissa | leading_one;
  return sign * significand * power_of_two(std::max(exponent, 1) - bias - mantissa_bits);
}

std::uint32_t SmallFloat::encode(double value) const {
  const int top_exponent = (1 << exponent_bits) - 1, bias = top_exponent / 2;
  const std::uint32_t sign_bit = 1U << (exponent_bits + mantissa_bits), sign = std::signbit(value) ? sign_bit : 0;
  if (std::isnan(value)) return sign_bit - 1;
  const double magnitude = saturates ? std::min(std::abs(value), decode(sign_bit - 2)) : std::abs(value);
  const int exponent = std::max(static_cast<int>(std::bit_cast<std::uint64_t>(magnitude) >> 52) - 1023, 1 - bias);
  if (exponent > bias && !saturates) return sign | top_exponent << mantissa_bits;
  // The significand's leading one adds to the exponent field, so rounding carries into it, and on to infinity.
  const auto significand = static_cast<std::uint32_t>(std::rint(magnitude * power_of_two(mantissa_bits - exponent)));
  return sign | (((exponent + bias - 1) << mantissa_bits) + significand);
}

}  // namespace warploom
