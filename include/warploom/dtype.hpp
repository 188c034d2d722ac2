#pragma once

#include <cstdint>
#include <string_view>

#include "warploom/export.hpp"

namespace warploom {

/// The type of a tensor's elements. A boolean takes one byte. `e4m3` and `e5m2` are the two FP8 formats, and `e8m0` is
/// the power of two that scales a block of MXFP8.
enum class DType : std::uint8_t { boolean, u8, i8, i32, i64, e8m0, e4m3, e5m2, f16, bf16, f32, f64 };

inline constexpr DType boolean = DType::boolean, u8 = DType::u8, i8 = DType::i8, i32 = DType::i32, i64 = DType::i64,
                       e8m0 = DType::e8m0, e4m3 = DType::e4m3, e5m2 = DType::e5m2, f16 = DType::f16, bf16 = DType::bf16,
                       f32 = DType::f32, f64 = DType::f64;

/// Bytes per element.
constexpr int size_of(DType type) {
  switch (type) {
    case DType::boolean:
    case DType::u8:
    case DType::i8:
    case DType::e8m0:
    case DType::e4m3:
    case DType::e5m2: return 1;
    case DType::f16:
    case DType::bf16: return 2;
    case DType::i32:
    case DType::f32: return 4;
    case DType::i64:
    case DType::f64: return 8;
  }
  return 0;
}

/// Of 16 bits or more.
constexpr bool is_floating(DType type) { return type >= DType::f16; }

/// The name that NumPy and PyTorch use, such as "bfloat16".
WARPLOOM_API std::string_view name_of(DType type);

/// Reads one element from host memory.
WARPLOOM_API double load_element(DType type, const void* address);

/// Writes one element to host memory. Floating types round to nearest, ties to even, but `e8m0` rounds up. Integers
/// truncate, and NaN gives zero. Integers and 8-bit floats saturate.
WARPLOOM_API void store_element(DType type, void* address, double value);

}  // namespace warploom
