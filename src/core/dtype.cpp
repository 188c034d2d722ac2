#include "warploom/dtype.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>

#include "core/small_float.hpp"

namespace warploom {
namespace {

template <class T>
T read(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <class T>
void write(void* address, T value) {
  std::memcpy(address, &value, sizeof value);
}

template <class T>
T saturated(double value) {
  using Limits = std::numeric_limits<T>;
  if (std::isnan(value)) return 0;
  return value >= static_cast<double>(Limits::max()) ? Limits::max()
                                                     : static_cast<T>(std::max<double>(value, Limits::min()));
}

std::uint8_t exponent_code(double value) {
  if (std::isnan(value)) return 255;
  int exponent = 0;
  const double mantissa = std::frexp(std::clamp(std::abs(value), 0x1p-127, 0x1p127), &exponent);
  return 127 + exponent - (mantissa == 0.5 ? 1 : 0);
}

}  // namespace

std::string_view name_of(DType type) {
  constexpr std::array kNames{"bool",          "uint8",       "int8",    "int32",    "int64",   "float8_e8m0fnu",
                              "float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64"};
  return kNames.at(static_cast<std::size_t>(type));
}

double load_element(DType type, const void* address) {
  switch (type) {
    case DType::boolean: return read<std::uint8_t>(address) != 0 ? 1 : 0;
    case DType::u8: return read<std::uint8_t>(address);
    case DType::i8: return read<std::int8_t>(address);
    case DType::e8m0:
      return read<std::uint8_t>(address) == 255 ? NAN : std::ldexp(1, read<std::uint8_t>(address) - 127);
    case DType::e4m3: return kFloat8E4M3.decode(read<std::uint8_t>(address));
    case DType::e5m2: return kFloat8E5M2.decode(read<std::uint8_t>(address));
    case DType::i32: return read<std::int32_t>(address);
    case DType::i64: return static_cast<double>(read<std::int64_t>(address));
    case DType::f16: return kFloat16.decode(read<std::uint16_t>(address));
    case DType::bf16: return kBfloat16.decode(read<std::uint16_t>(address));
    case DType::f32: return read<float>(address);
    case DType::f64: break;
  }
  return read<double>(address);
}

void store_element(DType type, void* address, double value) {
  switch (type) {
    case DType::boolean: return write(address, value != 0);
    case DType::u8: return write(address, saturated<std::uint8_t>(value));
    case DType::i8: return write(address, saturated<std::int8_t>(value));
    case DType::e8m0: return write(address, exponent_code(value));
    case DType::e4m3: return write(address, static_cast<std::uint8_t>(kFloat8E4M3.encode(value)));
    case DType::e5m2:
      return write(address, static_cast<std::uint8_t>(kFloat8E5M2.encode(std::clamp(value, -57344.0, 57344.0))));
    case DType::i32: return write(address, saturated<std::int32_t>(value));
    case DType::i64: return write(address, saturated<std::int64_t>(value));
    case DType::f16: return write(address, static_cast<std::uint16_t>(kFloat16.encode(value)));
    case DType::bf16: return write(address, static_cast<std::uint16_t>(kBfloat16.encode(value)));
    case DType::f32: return write(address, static_cast<float>(value));
    case DType::f64: return write(address, value);
  }
}

}  // namespace warploom
