// Moves, selection, logic, shifts and bit fields.
#include <algorithm>

#include "sim/machine.hpp"

namespace sim {
namespace {

using Sources = std::array<u64, 4>;

/// `formula(type, sources)` sees the registers as they lie.
template <class Formula>
Action bitwise(Statement& s, Formula formula) {
  std::array<int, 4> sources{};
  for (int i = 0; i < 4; ++i) sources[i] = s.reg(std::min(i + 1, static_cast<int>(s.operands.size()) - 1));
  return per_lane([=, type = s.take_type(), d = s.reg(0)](Warp& w, int lane) {
    w[d][lane] =
        formula(type, Sources{w[sources[0]][lane], w[sources[1]][lane], w[sources[2]][lane], w[sources[3]][lane]});
  });
}

#define BITWISE(value) \
  [](Statement& s) { return bitwise(s, []([[maybe_unused]] Type type, const Sources& x) -> u64 { return value; }); }

/// Also packs a vector into a register, and unpacks one.
Action move(Statement& s) {
  const Type type = s.take_type();
  const std::vector<int> to = s.operands.at(0).registers, from = s.operands.at(1).registers;
  if (to.size() == 1 && from.size() == 1) {
    return per_lane([d = to[0], a = from[0]](Warp& w, int lane) { w[d][lane] = w[a][lane]; });
  }
  const Type part{Type::Kind::unsigned_integer, type.bits / static_cast<int>(std::max(to.size(), from.size()))};
  return per_lane([=](Warp& w, int lane) {
    u64 whole = from.size() == 1 ? w[from[0]][lane] : 0;
    for (std::size_t i = 0; from.size() > 1 && i < from.size(); ++i)
      whole |= part.truncate(w[from[i]][lane]) << i * part.bits;
    for (std::size_t i = 0; i < to.size(); ++i) w[to[i]][lane] = whole >> i * part.bits;
  });
}

u64 shift_right(Type type, u64 value, u32 amount) {
  if (type.is_signed()) return static_cast<i64>(type.extend(value)) >> std::min(amount, 63U);
  return amount < 64 ? type.extend(value) >> amount : 0;
}

u64 ones(u64 count) { return count % 256 >= 64 ? ~u64{0} : (u64{1} << count % 256) - 1; }

u64 extract_field(Type type, const Sources& x) {
  const int length = static_cast<int>(std::min<u64>(x[2] % 256, 64));
  return length == 0 ? 0 : Type{type.kind, length}.extend(shift_right(type, x[0], x[1] % 256));
}

u64 insert_field(Type /*type*/, const Sources& x) {
  if (x[2] % 256 >= 64) return x[1];
  const u64 field = ones(x[3]) << x[2] % 256;
  return (x[1] & ~field) | (x[0] << x[2] % 256 & field);
}

u64 permute_bytes(Type type, const Sources& x) {
  const u64 bytes = type.truncate(x[0]) | x[1] << 32;
  u64 result = 0;
  for (int i = 0; i < 4; ++i) {
    const u64 selector = x[2] >> 4 * i, byte = bytes >> selector % 8 * 8 & 0xff;
    result |= ((selector & 8) != 0 ? byte / 128 * 0xff : byte) << 8 * i;
  }
  return result;
}

/// The fourth source is a truth table over the other three.
u64 look_up(const Sources& x) {
  u64 result = 0;
  for (int row = 0; row < 8; ++row) {
    const auto literal = [&](int source) { return (row >> (2 - source) & 1) != 0 ? x[source] : ~x[source]; };
    if ((x[3] >> row & 1) != 0) result |= literal(0) & literal(1) & literal(2);
  }
  return result;
}

Action dot_of_bytes(Statement& s) {
  const bool left_signed = s.take_type().is_signed(), right_signed = s.take_type().is_signed();
  return per_lane([=, d = s.reg(0), a = s.reg(1), b = s.reg(2), c = s.reg(3)](Warp& w, int lane) {
    const auto byte = [&](int reg, int i, bool is_signed) {
      const auto bits = static_cast<int>(w[reg][lane] >> 8 * i & 0xff);
      return is_signed && bits > 127 ? bits - 256 : bits;
    };
    u32 sum = w[c][lane];
    for (int i = 0; i < 4; ++i) sum += byte(a, i, left_signed) * byte(b, i, right_signed);
    w[d][lane] = sum;
  });
}

Action funnel_shift(Statement& s) {
  require(s.take("wrap"), "only the wrapping form is simulated");
  return bitwise(s, [left = s.take_one({"l", "r"}) == "l"](Type type, const Sources& x) {
    const u64 both = type.truncate(x[0]) | x[1] << 32;
    return left ? both << x[2] % 32 >> 32 : both >> x[2] % 32;
  });
}

const InstructionFamily kFamily{
    {"mov", move},
    {"selp", BITWISE((x[2] & 1) != 0 ? x[0] : x[1])},
    {"and", BITWISE(x[0] & x[1])},
    {"or", BITWISE(x[0] | x[1])},
    {"xor", BITWISE(x[0] ^ x[1])},
    {"not", BITWISE(~x[0])},
    {"lop3", BITWISE(look_up(x))},
    {"shl", BITWISE(static_cast<u32>(x[1]) < 64 ? x[0] << static_cast<u32>(x[1]) : 0)},
    {"shr", BITWISE(shift_right(type, x[0], static_cast<u32>(x[1])))},
    {"shf", funnel_shift},
    {"dp4a", dot_of_bytes},
    {"bfe", BITWISE(extract_field(type, x))},
    {"bfi", BITWISE(insert_field(type, x))},
    {"prmt", BITWISE(permute_bytes(type, x))},
    {"popc", BITWISE(std::popcount(type.truncate(x[0])))},
    {"clz", BITWISE(type.bits - std::bit_width(type.truncate(x[0])))},
};

}  // namespace
}  // namespace sim
