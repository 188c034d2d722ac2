// Conversions between number types.
#include <algorithm>
#include <cmath>

#include "sim/machine.hpp"

namespace sim {
namespace {

double round_to_integer(std::string_view mode, double x) {
  if (mode.empty()) return x;
  return mode == "rni"   ? std::nearbyint(x)
         : mode == "rzi" ? std::trunc(x)
         : mode == "rmi" ? std::floor(x)
                         : std::ceil(x);
}

/// NaN gives zero, and values out of range give the nearest limit.
u64 saturated(Type type, long double x) {
  const long double limit = std::ldexp(1.0L, type.is_signed() ? type.bits - 1 : type.bits);
  x = std::isnan(x) ? 0 : std::clamp(x, type.is_signed() ? -limit : 0, limit - 1);
  return type.is_signed() ? static_cast<u64>(static_cast<i64>(x)) : static_cast<u64>(x);
}

Action convert(Statement& s) {
  s.ignore({"rn", "satfinite"});  // Only FP8 has the latter, and always.
  const std::string_view rounding = s.take_one({"rni", "rzi", "rmi", "rpi"});
  const Type to = s.take_type(), from = s.take_type();
  const int d = s.reg(0), a = s.reg(1), last = s.reg(static_cast<int>(s.operands.size()) - 1);
  if (from.is_integer()) {
    return per_lane([=](Warp& w, int lane) {
      const u64 value = from.extend(w[a][lane]);
      w[d][lane] = to.is_integer() ? to.extend(value)
                                   : to.encode(from.is_signed() ? static_cast<double>(static_cast<i64>(value))
                                                                : static_cast<double>(value));
    });
  }
  if (to.is_integer()) {
    return per_lane(
        [=](Warp& w, int lane) { w[d][lane] = saturated(to, round_to_integer(rounding, from.decode(w[a][lane]))); });
  }
  // A pair is made from a packed pair, or from two registers of which the first goes to the high half.
  return per_lane([=, saturate = s.take("sat")](Warp& w, int lane) {
    u64 packed = 0;
    for (int i = 0; i < to.count; ++i) {
      const double value = round_to_integer(rounding, from.decode(w[i == 0 ? last : a][lane], i % from.count));
      packed |= to.encode(saturate ? std::fmin(std::fmax(value, 0), 1) : value) << i * to.bits;
    }
    w[d][lane] = packed;
  });
}

const InstructionFamily kFamily{{"cvt", convert}};

}  // namespace
}  // namespace sim
