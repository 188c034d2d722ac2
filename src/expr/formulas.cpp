// Pointwise functions that are written in terms of others.
#include <numbers>

#include "expr/internal.hpp"

namespace warploom {

Expr reciprocal(const Expr& x) { return 1 / x; }
Expr add_square(const Expr& x, const Expr& y) { return x + y * y; }

Expr clamp(const Expr& x, const Expr& low, const Expr& high) {
  const Expr raised = where(x < low, low, x);
  return where(raised > high, high, raised);
}

Expr relu(const Expr& x, const Expr& lower, const std::optional<Expr>& upper, const std::optional<Expr>& slope) {
  const Expr raised = where(x <= lower, slope ? lower + *slope * (x - lower) : lower, x);
  return upper ? where(x >= *upper, *upper, raised) : raised;
}

// The branch that is not taken must stay finite, or its gradient would be NaN.
Expr elu(const Expr& x, const Expr& alpha) { return where(x > 0, x, alpha * expm1(where(x > 0, 0, x))); }

Expr softplus(const Expr& x, const Expr& beta) {
  const Expr scaled = beta * x;
  return (maximum(scaled, 0) + log1p(exp(-abs(scaled)))) / beta;
}

// 1 + erf(x) and 1 + tanh(x) would cancel for negative x.
Expr gelu(const Expr& x) { return 0.5 * x * erfc(x * (-std::numbers::sqrt2 / 2)); }

Expr gelu_tanh(const Expr& x) {
  constexpr double kSlope = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  return x * sigmoid(x * (kSlope + kSlope * 0.044715 * (x * x)));
}

Expr silu(const Expr& x, const Expr& beta) { return x * sigmoid(beta * x); }

}  // namespace warploom
