// Each scalar operation, once: its types, how it prints, its value and its gradient.
#include <bit>
#include <cmath>
#include <numbers>

#include "core/fail.hpp"
#include "expr/internal.hpp"
#include "expr/origin.hpp"

#define WL_LIST(...) __VA_ARGS__

// `value` is a formula over the doubles a, b and c. `gradients` lists one expression for each operand, over the
// operands u, v and w, the result y and its gradient g.
#define WL_OPERATION(name, typing, text, code, value, gradients, ...)                                            \
  static constexpr ExprOperation kOperation{                                                                     \
      ExprOperation::Typing::typing, text, code,                                                                 \
      [](double a, [[maybe_unused]] double b, [[maybe_unused]] double c) { return static_cast<double>(value); }, \
      [](const Expr& y, [[maybe_unused]] const Expr& g) {                                                        \
        const std::vector<Expr>& all = y.node().operands;                                                        \
        [[maybe_unused]] const Expr &u = all[0], &v = all[all.size() / 2], &w = all.back();                      \
        return std::vector<std::optional<Expr>>{WL_LIST gradients};                                              \
      }};                                                                                                        \
  return Origin(name, {__VA_ARGS__}).gives(apply(kOperation, {__VA_ARGS__}))

namespace warploom {
namespace {

constexpr double kErfSlope = 2 * std::numbers::inv_sqrtpi;

bool is_real(const Expr& x) { return x.type() == Expr::Type::real; }
bool is_constant(const Expr& x, double value) { return x.node().kind == NodeKind::constant && x.node().value == value; }
std::int32_t whole(double x) { return static_cast<std::int32_t>(x); }

Expr identity(const Expr& x) { WL_OPERATION("identity", conversion, "{}", "{}", a, (g), x); }

/// Ties share the gradient, as in PyTorch.
Expr if_less(const Expr& u, const Expr& v, const Expr& g) { return where(u < v, g, where(u == v, 0.5 * g, 0)); }

}  // namespace

Expr retype(const Expr& x, DType dtype) {
  if (x.node().dtype == dtype) return x;
  Expr::Node node = identity(x).node();
  node.dtype = dtype;
  node.type = type_for(dtype);
  return make_expr(std::move(node));
}

Expr kept_in_memory(const Expr& x) {
  Expr::Node node = x.node();
  node.kept = true;
  return make_expr(std::move(node));
}

Expr widen(const Expr& x) { return retype(x, x.dtype() == f64 ? f64 : f32); }

Expr cast(const Expr& x, DType dtype) {
  if (dtype == i64) reject("cast: the type is int64; expected int32, since expressions compute in 32 bits");
  if (x.node().exact && x.node().dtype == dtype) return x;
  Expr::Node node = identity(x).node();
  node.dtype = dtype;
  node.type = type_for(dtype);
  node.rounds = true;
  return Origin("cast", {x}).with("dtype", dtype).gives(make_expr(std::move(node)));
}

Expr stop_gradient(const Expr& x) { WL_OPERATION("stop_gradient", unchanged, "stop_gradient({})", "{}", a, (), x); }

Expr operator-(const Expr& x) { WL_OPERATION("negate", arithmetic, "(-{})", "math::negate({})", -a, (-g), x); }
Expr operator+(const Expr& x, const Expr& z) {
  WL_OPERATION("add", arithmetic, "({} + {})", "math::add({}, {})", a + b, (g, g), x, z);
}
Expr operator-(const Expr& x, const Expr& z) {
  WL_OPERATION("subtract", arithmetic, "({} - {})", "math::subtract({}, {})", a - b, (g, -g), x, z);
}
Expr operator*(const Expr& x, const Expr& z) {
  if (is_real(x) && is_constant(z, 1)) return x;
  if (is_real(z) && is_constant(x, 1)) return z;
  if (is_real(x) || is_real(z)) {
    // Never fused with an addition, so that a value is the same wherever it is computed again.
    WL_OPERATION("multiply", real, "({} * {})", "__fmul_rn({}, {})", a * b, (g * v, g * u), x, z);
  }
  // A double cannot hold the low bits of every product of two integers.
  WL_OPERATION("multiply", arithmetic, "({} * {})", "math::multiply({}, {})",
               static_cast<std::int32_t>(std::llrint(a) * std::llrint(b)), (), x, z);
}
Expr operator/(const Expr& x, const Expr& z) {
  WL_OPERATION("divide", real, "({} / {})", "Math::divide({}, {})", a / b, (g / v, -(g / v) * y), x, z);
}
Expr operator%(const Expr& x, const Expr& z) {
  if (is_real(x) || is_real(z)) {
    WL_OPERATION("fmod", real, "({} % {})", "fmodf({}, {})", std::fmod(a, b), (g, g * round((y - u) / v)), x, z);
  }
  WL_OPERATION("fmod", arithmetic, "({} % {})", "math::remainder({}, {})", b == 0 ? 0 : std::fmod(a, b), (), x, z);
}

Expr floor_divide(const Expr& x, const Expr& z) {
  if (is_real(x) || is_real(z)) return Origin("floor_divide", {x, z}).gives(floor(widen(x) / z));
  WL_OPERATION("floor_divide", arithmetic, "({} // {})", "math::floor_divide({}, {})", b == 0 ? 0 : std::floor(a / b),
               (), x, z);
}

Expr operator==(const Expr& x, const Expr& z) {
  WL_OPERATION("equal", comparison, "({} == {})", "{} == {}", a == b, (), x, z);
}
Expr operator!=(const Expr& x, const Expr& z) {
  WL_OPERATION("not_equal", comparison, "({} != {})", "{} != {}", a != b, (), x, z);
}
Expr operator<(const Expr& x, const Expr& z) {
  WL_OPERATION("less", comparison, "({} < {})", "{} < {}", a < b, (), x, z);
}
Expr operator<=(const Expr& x, const Expr& z) {
  WL_OPERATION("less_equal", comparison, "({} <= {})", "{} <= {}", a <= b, (), x, z);
}
Expr operator>(const Expr& x, const Expr& z) { return z < x; }
Expr operator>=(const Expr& x, const Expr& z) { return z <= x; }

Expr operator!(const Expr& x) { WL_OPERATION("logical_not", logic, "!{}", "!{}", a == 0, (), x); }
Expr operator&&(const Expr& x, const Expr& z) {
  WL_OPERATION("logical_and", logic, "({} && {})", "{} && {}", a != 0 && b != 0, (), x, z);
}
Expr operator||(const Expr& x, const Expr& z) {
  WL_OPERATION("logical_or", logic, "({} || {})", "{} || {}", a != 0 || b != 0, (), x, z);
}
Expr where(const Expr& condition, const Expr& if_true, const Expr& if_false) {
  WL_OPERATION("where", selection, "where({}, {}, {})", "{} ? {} : {}", a != 0 ? b : c,
               (std::nullopt, where(u, g, 0), where(u, 0, g)), condition, if_true, if_false);
}

Expr operator&(const Expr& x, const Expr& z) {
  WL_OPERATION("and", bits, "({} & {})", "{} & {}", whole(a) & whole(b), (), x, z);
}
Expr operator|(const Expr& x, const Expr& z) {
  WL_OPERATION("or", bits, "({} | {})", "{} | {}", whole(a) | whole(b), (), x, z);
}
Expr operator^(const Expr& x, const Expr& z) {
  WL_OPERATION("xor", bits, "({} ^ {})", "{} ^ {}", whole(a) ^ whole(b), (), x, z);
}
Expr operator<<(const Expr& x, const Expr& z) {
  WL_OPERATION("shift_left", bits, "({} << {})", "{} << ({} & 31)", whole(a) << (whole(b) & 31), (), x, z);
}
Expr operator>>(const Expr& x, const Expr& z) {
  WL_OPERATION("shift_right", bits, "({} >> {})", "{} >> ({} & 31)", whole(a) >> (whole(b) & 31), (), x, z);
}

Expr float_bits(const Expr& x) {
  const Expr bits = [&] {
    WL_OPERATION("float_bits", real, "float_bits({})", "__float_as_uint({})",
                 std::bit_cast<std::int32_t>(static_cast<float>(a)), (), x);
  }();
  Expr::Node node = bits.node();
  node.type = Expr::Type::integer;
  node.dtype = i32;
  return make_expr(std::move(node));
}

Expr float_from_bits(const Expr& x) {
  const Expr real = [&] {
    WL_OPERATION("float_from_bits", bits, "float_from_bits({})", "__uint_as_float({})", std::bit_cast<float>(whole(a)),
                 (), x);
  }();
  Expr::Node node = real.node();
  node.type = Expr::Type::real;
  node.dtype = f32;
  return make_expr(std::move(node));
}

Expr abs(const Expr& x) {
  WL_OPERATION("abs", arithmetic, "abs({})", "math::absolute({})", std::abs(a), (where(u > 0, g, where(u < 0, -g, 0))),
               x);
}
Expr minimum(const Expr& x, const Expr& z) {
  WL_OPERATION("minimum", arithmetic, "minimum({}, {})", "math::minimum({}, {})", a < b || std::isnan(a) ? a : b,
               (if_less(u, v, g), if_less(v, u, g)), x, z);
}
Expr maximum(const Expr& x, const Expr& z) {
  WL_OPERATION("maximum", arithmetic, "maximum({}, {})", "math::maximum({}, {})", a > b || std::isnan(a) ? a : b,
               (if_less(v, u, g), if_less(u, v, g)), x, z);
}
Expr maximum_number(const Expr& x, const Expr& z) {
  WL_OPERATION("maximum_number", real, "maximum_number({}, {})", "fmaxf({}, {})", std::fmax(a, b), (), x, z);
}
Expr floor(const Expr& x) { WL_OPERATION("floor", real, "floor({})", "floorf({})", std::floor(a), (), x); }
Expr ceil(const Expr& x) { WL_OPERATION("ceil", real, "ceil({})", "ceilf({})", std::ceil(a), (), x); }
Expr round(const Expr& x) { WL_OPERATION("round", real, "round({})", "rintf({})", std::rint(a), (), x); }
Expr fma(const Expr& x, const Expr& factor, const Expr& z) {
  WL_OPERATION("fma", real, "fma({}, {}, {})", "fmaf({}, {}, {})", std::fma(a, b, c), (g * v, g * u, g), x, factor, z);
}

Expr sqrt(const Expr& x) { WL_OPERATION("sqrt", real, "sqrt({})", "Math::sqrt({})", std::sqrt(a), (0.5 * g / y), x); }
Expr rsqrt(const Expr& x) {
  WL_OPERATION("rsqrt", real, "rsqrt({})", "rsqrtf({})", 1 / std::sqrt(a), (-0.5 * g * y * y * y), x);
}
Expr pow(const Expr& x, const Expr& z) {
  if (is_real(x) && is_constant(z, 2)) return x * x;
  if (is_real(x) && is_constant(z, 3)) return x * x * x;
  WL_OPERATION("pow", real, "pow({}, {})", "powf({}, {})", std::pow(a, b),
               (where(v == 0, 0, g * v * pow(u, v - 1)), where(u == 0 && v >= 0, 0, g * y * log(u))), x, z);
}
Expr exp(const Expr& x) { WL_OPERATION("exp", real, "exp({})", "Math::exp({})", std::exp(a), (g * y), x); }
Expr expm1(const Expr& x) { WL_OPERATION("expm1", real, "expm1({})", "expm1f({})", std::expm1(a), (g * exp(u)), x); }
Expr log(const Expr& x) { WL_OPERATION("log", real, "log({})", "Math::log({})", std::log(a), (g / u), x); }
Expr log1p(const Expr& x) { WL_OPERATION("log1p", real, "log1p({})", "log1pf({})", std::log1p(a), (g / (1 + u)), x); }
Expr sin(const Expr& x) { WL_OPERATION("sin", real, "sin({})", "sinf({})", std::sin(a), (g * cos(u)), x); }
Expr cos(const Expr& x) { WL_OPERATION("cos", real, "cos({})", "cosf({})", std::cos(a), (-g * sin(u)), x); }
Expr tan(const Expr& x) { WL_OPERATION("tan", real, "tan({})", "tanf({})", std::tan(a), (g * (1 + y * y)), x); }
Expr tanh(const Expr& x) {
  WL_OPERATION("tanh", real, "tanh({})", "Math::tanh({})", std::tanh(a), (g * (1 - y * y)), x);
}
Expr erf(const Expr& x) {
  WL_OPERATION("erf", real, "erf({})", "erff({})", std::erf(a), (g * (kErfSlope * exp(-u * u))), x);
}
Expr erfc(const Expr& x) {
  WL_OPERATION("erfc", real, "erfc({})", "Math::erfc({})", std::erfc(a), (g * (-kErfSlope * exp(-u * u))), x);
}
Expr sigmoid(const Expr& x) {
  WL_OPERATION("sigmoid", real, "sigmoid({})", "Math::sigmoid({})", 1 / (1 + std::exp(-a)), (g * (y - y * y)), x);
}

}  // namespace warploom
