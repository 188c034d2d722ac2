#include "sim/types.hpp"

#include <algorithm>
#include <map>
#include <vector>

#include "core/small_float.hpp"

namespace sim {

std::optional<Type> Type::named(std::string_view name) {
  using enum Kind;
  static const std::map<std::string_view, Type> types{{"pred", {unsigned_integer, 1}},
                                                      {"b8", {unsigned_integer, 8}},
                                                      {"b16", {unsigned_integer, 16}},
                                                      {"b32", {unsigned_integer, 32}},
                                                      {"b64", {unsigned_integer, 64}},
                                                      {"u8", {unsigned_integer, 8}},
                                                      {"u16", {unsigned_integer, 16}},
                                                      {"u32", {unsigned_integer, 32}},
                                                      {"u64", {unsigned_integer, 64}},
                                                      {"s8", {signed_integer, 8}},
                                                      {"s16", {signed_integer, 16}},
                                                      {"s32", {signed_integer, 32}},
                                                      {"s64", {signed_integer, 64}},
                                                      {"f16", {f16, 16}},
                                                      {"f16x2", {f16, 16, 2}},
                                                      {"bf16", {bf16, 16}},
                                                      {"bf16x2", {bf16, 16, 2}},
                                                      {"e4m3", {e4m3, 8}},
                                                      {"e5m2", {e5m2, 8}},
                                                      {"e4m3x2", {e4m3, 8, 2}},
                                                      {"e5m2x2", {e5m2, 8, 2}},
                                                      {"tf32", {tf32, 32}},
                                                      {"f32", {f32, 32}},
                                                      {"f64", {f64, 64}}};
  const auto found = types.find(name);
  return found == types.end() ? std::nullopt : std::optional(found->second);
}

double Type::decode(u64 value, int index) const {
  const auto table_of = [](const auto& format, int count) {
    std::vector<float> table(count);
    for (u32 code = 0; code < table.size(); ++code) table[code] = static_cast<float>(format.decode(code));
    return table;
  };
  static const std::vector<float> halves = table_of(warploom::kFloat16, 1 << 16),
                                  fine_codes = table_of(warploom::kFloat8E4M3, 1 << 8);
  value = truncate(value >> index * bits);
  switch (kind) {
    case Kind::f16: return halves[value];
    case Kind::bf16: return as_float(value << 16);
    case Kind::e4m3: return fine_codes[value];
    case Kind::e5m2: return halves[value << 8];
    case Kind::signed_integer: return static_cast<double>(static_cast<i64>(extend(value)));
    case Kind::unsigned_integer: return static_cast<double>(value);
    case Kind::tf32: return as_float(value & 0xffffe000);
    case Kind::f64: return std::bit_cast<double>(value);
    default: return as_float(value);
  }
}

u64 Type::encode(double value) const {
  switch (kind) {
    case Kind::f16: return warploom::kFloat16.encode(value);
    case Kind::bf16: return warploom::kBfloat16.encode(value);
    case Kind::e4m3: return warploom::kFloat8E4M3.encode(value);
    case Kind::e5m2: return warploom::kFloat8E5M2.encode(std::clamp(value, -57344.0, 57344.0));
    case Kind::f64: return std::bit_cast<u64>(value);
    default: return as_bits(static_cast<float>(value));
  }
}

}  // namespace sim
