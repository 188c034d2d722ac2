// Each scalar operation, once: its types, how it prints, and its value.
#include <cmath>

#include "expr/node.hpp"

// `value` is a formula over the doubles a, b and c.
#define WL_OPERATION(typing, text, code, value, ...)                                                              \
  static constexpr ExprOperation kOperation{                                                                      \
      ExprOperation::Typing::typing, text, code,                                                                  \
      [](double a, [[maybe_unused]] double b, [[maybe_unused]] double c) { return static_cast<double>(value); }}; \
  return apply(kOperation, {__VA_ARGS__})

namespace warploom {

Expr operator-(const Expr& x) { WL_OPERATION(arithmetic, "(-{})", "math::negate({})", -a, x); }
Expr operator+(const Expr& x, const Expr& y) {
  WL_OPERATION(arithmetic, "({} + {})", "math::add({}, {})", a + b, x, y);
}
Expr operator-(const Expr& x, const Expr& y) {
  WL_OPERATION(arithmetic, "({} - {})", "math::subtract({}, {})", a - b, x, y);
}
Expr operator*(const Expr& x, const Expr& y) {
  if (x.type() == Expr::Type::real || y.type() == Expr::Type::real) {
    WL_OPERATION(real, "({} * {})", "{} * {}", a * b, x, y);
  }
  // A double cannot hold the low bits of every product of two integers.
  WL_OPERATION(arithmetic, "({} * {})", "math::multiply({}, {})",
               static_cast<std::int32_t>(std::llrint(a) * std::llrint(b)), x, y);
}
Expr operator/(const Expr& x, const Expr& y) { WL_OPERATION(real, "({} / {})", "Math::divide({}, {})", a / b, x, y); }

Expr operator==(const Expr& x, const Expr& y) { WL_OPERATION(comparison, "({} == {})", "{} == {}", a == b, x, y); }
Expr operator!=(const Expr& x, const Expr& y) { WL_OPERATION(comparison, "({} != {})", "{} != {}", a != b, x, y); }
Expr operator<(const Expr& x, const Expr& y) { WL_OPERATION(comparison, "({} < {})", "{} < {}", a < b, x, y); }
Expr operator<=(const Expr& x, const Expr& y) { WL_OPERATION(comparison, "({} <= {})", "{} <= {}", a <= b, x, y); }
Expr operator>(const Expr& x, const Expr& y) { return y < x; }
Expr operator>=(const Expr& x, const Expr& y) { return y <= x; }

Expr operator!(const Expr& x) { WL_OPERATION(logic, "!{}", "!{}", a == 0, x); }
Expr operator&&(const Expr& x, const Expr& y) { WL_OPERATION(logic, "({} && {})", "{} && {}", a != 0 && b != 0, x, y); }
Expr operator||(const Expr& x, const Expr& y) { WL_OPERATION(logic, "({} || {})", "{} || {}", a != 0 || b != 0, x, y); }

Expr abs(const Expr& x) { WL_OPERATION(arithmetic, "abs({})", "math::absolute({})", std::abs(a), x); }
Expr minimum(const Expr& x, const Expr& y) {
  WL_OPERATION(arithmetic, "minimum({}, {})", "math::minimum({}, {})", a < b || std::isnan(a) ? a : b, x, y);
}
Expr maximum(const Expr& x, const Expr& y) {
  WL_OPERATION(arithmetic, "maximum({}, {})", "math::maximum({}, {})", a > b || std::isnan(a) ? a : b, x, y);
}
Expr exp(const Expr& x) { WL_OPERATION(real, "exp({})", "Math::exp({})", std::exp(a), x); }
Expr log(const Expr& x) { WL_OPERATION(real, "log({})", "Math::log({})", std::log(a), x); }
Expr sqrt(const Expr& x) { WL_OPERATION(real, "sqrt({})", "Math::sqrt({})", std::sqrt(a), x); }
Expr tanh(const Expr& x) { WL_OPERATION(real, "tanh({})", "Math::tanh({})", std::tanh(a), x); }
Expr fma(const Expr& x, const Expr& y, const Expr& z) {
  WL_OPERATION(real, "fma({}, {}, {})", "fmaf({}, {}, {})", std::fma(a, b, c), x, y, z);
}
Expr where(const Expr& condition, const Expr& if_true, const Expr& if_false) {
  WL_OPERATION(selection, "where({}, {}, {})", "{} != 0 ? {} : {}", a != 0 ? b : c, condition, if_true, if_false);
}

}  // namespace warploom
