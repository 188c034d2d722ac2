// Integer and floating-point arithmetic, scalar and packed, and comparisons.
#include <algorithm>
#include <cmath>

#include "sim/machine.hpp"

namespace sim {
namespace {

__extension__ using Wide = __int128;

/// The destination and up to three sources. Missing sources repeat the last.
struct Registers {
  explicit Registers(const Statement& s) : d(s.reg(0)), a(s.reg(1)), b(source(s, 2)), c(source(s, 3)) {}
  static int source(const Statement& s, int index) {
    return s.reg(std::min(index, static_cast<int>(s.operands.size()) - 1));
  }
  int d, a, b, c;
};

Wide widen(Type type, u64 value) {
  return type.is_signed() ? Wide{static_cast<i64>(type.extend(value))} : Wide{type.extend(value)};
}

/// `formula` sees exact values, and its result wraps.
template <class Formula>
Action integer(const Statement& s, Type type, Formula formula) {
  return per_lane([=, r = Registers(s)](Warp& w, int lane) {
    w[r.d][lane] =
        static_cast<u64>(formula(widen(type, w[r.a][lane]), widen(type, w[r.b][lane]), widen(type, w[r.c][lane])));
  });
}

float flush(float x) { return std::abs(x) < std::numeric_limits<float>::min() ? std::copysign(0.0F, x) : x; }

/// Approximate instructions give the exact result, which is within their bounds.
template <class Formula>
Action floating(Statement& s, Type type, Formula formula) {
  require(!type.is_integer(), "it takes no integers");
  s.ignore({"rn", "approx", "full"});
  const Registers r(s);
  if (const std::string_view mode = s.take_one({"rz", "rm", "rp"}); !mode.empty()) {
    require(type.kind == Type::Kind::f32, "directed rounding is simulated for float alone");
    return per_lane([=](Warp& w, int lane) {
      const auto in = [&](int reg) { return static_cast<long double>(as_float(w[reg][lane])); };
      const long double exact = formula(in(r.a), in(r.b), in(r.c));
      const auto nearest = static_cast<float>(exact);
      const bool down = mode == "rm" || (mode == "rz" && exact > 0), past = down ? nearest > exact : nearest < exact;
      w[r.d][lane] = as_bits(past ? std::nextafter(nearest, down ? -INFINITY : INFINITY) : nearest);
    });
  }
  if (type.kind == Type::Kind::f32) {
    return per_lane([=, ftz = s.take("ftz"), saturate = s.take("sat")](Warp& w, int lane) {
      const auto in = [&](int reg) { return ftz ? flush(as_float(w[reg][lane])) : as_float(w[reg][lane]); };
      const float result = formula(in(r.a), in(r.b), in(r.c));
      w[r.d][lane] = as_bits(saturate ? std::fmin(std::fmax(result, 0.0F), 1.0F) : ftz ? flush(result) : result);
    });
  }
  s.take("ftz");  // Only the first guess of a reciprocal has it.
  return per_lane([=](Warp& w, int lane) {
    u64 packed = 0;
    for (int i = 0; i < type.count; ++i) {
      const auto in = [&](int reg) { return type.decode(w[reg][lane], i); };
      packed |= type.encode(formula(in(r.a), in(r.b), in(r.c))) << i * type.bits;
    }
    w[r.d][lane] = packed;
  });
}

template <class Formula>
Action numeric(Statement& s, Formula formula) {
  const Type type = s.take_type();
  return type.is_integer() ? integer(s, type, formula) : floating(s, type, formula);
}

#define FORMULA(value) [](auto a, [[maybe_unused]] auto b, [[maybe_unused]] auto c) -> decltype(a) { return value; }
#define NUMERIC(value) [](Statement& s) { return numeric(s, FORMULA(value)); }
#define INTEGER(value) [](Statement& s) { return integer(s, s.take_type(), FORMULA(value)); }
#define FLOATING(value) [](Statement& s) { return floating(s, s.take_type(), FORMULA(value)); }

template <bool kAdds>
Action multiply(Statement& s) {
  const Type type = s.take_type();
  if (!type.is_integer()) return floating(s, type, FORMULA(kAdds ? std::fma(a, b, c) : a * b));
  const int shift = s.take_one({"lo", "wide", "hi"}) == "hi" ? type.bits : 0;
  // The addend of a wide product is wide too, so it is taken as it lies.
  return per_lane([=, r = Registers(s)](Warp& w, int lane) {
    __extension__ const auto product =
        static_cast<unsigned __int128>(widen(type, w[r.a][lane])) * widen(type, w[r.b][lane]);
    w[r.d][lane] = static_cast<u64>(product >> shift) + (kAdds ? w[r.c][lane] : 0);
  });
}

template <bool kMaximum>
Action extreme(Statement& s) {
  if (s.take("NaN")) return floating(s, s.take_type(), FORMULA(std::isnan(a) || (kMaximum ? a > b : a < b) ? a : b));
  return numeric(s, FORMULA(b != b || (kMaximum ? a > b : a < b) ? a : b));
}

Action divide(Statement& s) {
  const Type type = s.take_type();
  // The hardware gives an unspecified value for a zero divisor, and compilers rely on that being harmless.
  return type.is_integer() ? integer(s, type, FORMULA(b == 0 ? -1 : a / b)) : floating(s, type, FORMULA(a / b));
}

Action compare(Statement& s) {
  // For each relation: the outcomes that satisfy it, as bits for less, equal, greater and unordered.
  static const std::map<std::string, int> relations{
      {"lt", 1},   {"eq", 2},   {"le", 3},   {"gt", 4},   {"ne", 5},   {"ge", 6}, {"num", 7}, {"nan", 8}, {"ltu", 9},
      {"equ", 10}, {"leu", 11}, {"gtu", 12}, {"neu", 13}, {"geu", 14}, {"lo", 1}, {"ls", 3},  {"hi", 4},  {"hs", 6}};
  const auto relation = relations.find(s.modifiers.at(0));
  require(relation != relations.end() && s.operands.size() == 3 && s.operands[0].registers.size() == 1,
          "this form is not simulated");
  s.take(relation->first);
  return per_lane([accepted = relation->second, type = s.take_type(), r = Registers(s)](Warp& w, int lane) {
    const auto outcome = [](auto a, auto b) { return a < b ? 1 : a == b ? 2 : a > b ? 4 : 8; };
    const u64 a = w[r.a][lane], b = w[r.b][lane];
    const int found =
        type.is_integer() ? outcome(widen(type, a), widen(type, b)) : outcome(type.decode(a), type.decode(b));
    w[r.d][lane] = (found & accepted) != 0 ? 1 : 0;
  });
}

const InstructionFamily kFamily{
    {"add", NUMERIC(a + b)},
    {"sub", NUMERIC(a - b)},
    {"neg", NUMERIC(-a)},
    {"abs", NUMERIC(a < 0 ? -a : a + 0)},
    {"mul", multiply<false>},
    {"mad", multiply<true>},
    {"fma", multiply<true>},
    {"min", extreme<false>},
    {"max", extreme<true>},
    {"div", divide},
    {"rem", INTEGER(b == 0 ? -1 : a % b)},
    {"copysign", FLOATING(std::copysign(b, a))},
    {"rcp", FLOATING(1 / a)},
    {"sqrt", FLOATING(std::sqrt(a))},
    {"rsqrt", FLOATING(1 / std::sqrt(a))},
    {"ex2", FLOATING(std::exp2(a))},
    {"lg2", FLOATING(std::log2(a))},
    {"sin", FLOATING(std::sin(a))},
    {"cos", FLOATING(std::cos(a))},
    {"tanh", FLOATING(std::tanh(a))},
    {"setp", compare},
};

}  // namespace
}  // namespace sim
