#pragma once

#include <bit>
#include <cstdint>
#include <optional>
#include <string_view>

namespace sim {

using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;
using i64 = std::int64_t;

/// A bit for each lane of a warp.
using Mask = u32;

template <class Visit>
void for_lanes(Mask mask, const Visit& visit) {
  for (; mask != 0; mask &= mask - 1) visit(std::countr_zero(mask));
}

/// A PTX type, such as .s32 or .bf16x2. Every register holds 64 bits, of which a type uses the lowest.
struct Type {
  enum class Kind { unsigned_integer, signed_integer, f16, bf16, e4m3, e5m2, tf32, f32, f64 };

  static std::optional<Type> named(std::string_view name);

  Kind kind;
  int bits;       ///< Of one value.
  int count = 1;  ///< Values packed in a register.

  bool is_integer() const { return kind <= Kind::signed_integer; }
  bool is_signed() const { return kind == Kind::signed_integer; }
  int bytes() const { return bits * count / 8; }
  u64 truncate(u64 value) const { return value << (64 - bits) >> (64 - bits); }
  /// Extends an integer to 64 bits, with its sign if it has one.
  u64 extend(u64 value) const {
    return is_signed() ? static_cast<i64>(value << (64 - bits)) >> (64 - bits) : truncate(value);
  }
  /// Value `index` of a floating-point register.
  double decode(u64 value, int index = 0) const;
  /// Rounds to nearest.
  u64 encode(double value) const;
};

inline float as_float(u64 bits) { return std::bit_cast<float>(static_cast<u32>(bits)); }
inline u64 as_bits(float value) { return std::bit_cast<u32>(value); }

}  // namespace sim
