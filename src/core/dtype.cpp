#include "warploom/dtype.hpp"

#include <array>
#include <cstring>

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

}  // namespace

std::string_view name_of(DType type) {
  constexpr std::array kNames{"bool", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64"};
  return kNames.at(static_cast<std::size_t>(type));
}

double load_element(DType type, const void* address) {
  switch (type) {
    case DType::boolean: return read<std::uint8_t>(address) != 0 ? 1 : 0;
    case DType::u8: return read<std::uint8_t>(address);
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
    case DType::u8: return write(address, static_cast<std::uint8_t>(value));
    case DType::i32: return write(address, static_cast<std::int32_t>(value));
    case DType::i64: return write(address, static_cast<std::int64_t>(value));
    case DType::f16: return write(address, static_cast<std::uint16_t>(kFloat16.encode(value)));
    case DType::bf16: return write(address, static_cast<std::uint16_t>(kBfloat16.encode(value)));
    case DType::f32: return write(address, static_cast<float>(value));
    case DType::f64: return write(address, value);
  }
}

}  // namespace warploom
