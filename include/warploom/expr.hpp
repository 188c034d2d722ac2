#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "warploom/export.hpp"
#include "warploom/tensor.hpp"

namespace warploom {

/// A size that is known only when a graph runs.
inline constexpr std::int64_t dynamic = -1;

/// A formula over named variables: scalars, or the tensors of a `Graph`, which broadcast as in NumPy. One `Expr` is
/// evaluated by the CPU reference, differentiated, and printed into GPU kernels.
///
///     const Expr score = Expr::variable("score"), cap = Expr::variable("cap");
///     const Expr capped = cap * tanh(score / cap);
///     capped.evaluate({{"score", 3.0}, {"cap", 50.0}});
class WARPLOOM_API Expr {
 public:
  /// What arithmetic is done in. Mixed operands take the later type. A real is a float on the GPU and a double on the
  /// CPU; an integer has 32 bits and wraps.
  enum class Type { boolean, integer, real };
  struct Node;
  struct Origin;

  Expr(bool value);
  Expr(int value);
  Expr(double value);
  explicit Expr(std::shared_ptr<const Node> node) : node_(std::move(node)) {}

  /// A scalar. `name` is a letter followed by letters, digits and underscores.
  static Expr variable(const std::string& name, Type type = Type::real);

  Type type() const;
  /// What the value is stored as if it is an output. Nothing is rounded before that, except by `cast`.
  /// The widest floating operand decides; scalars and constants do not count.
  DType dtype() const;
  /// With `dynamic` for the sizes that are not known yet.
  Dims shape() const;
  int rank() const;

  /// Of a scalar formula. Booleans come back as 0 or 1.
  double evaluate(const std::map<std::string, double>& variables = {}) const;
  /// The formula as a person would write it.
  std::string to_string() const;
  const Node& node() const { return *node_; }

 private:
  std::shared_ptr<const Node> node_;
  std::shared_ptr<const Origin> origin_;
  int place_ = 0;
};

WARPLOOM_API Expr operator-(const Expr& x);
WARPLOOM_API Expr operator+(const Expr& x, const Expr& y);
WARPLOOM_API Expr operator-(const Expr& x, const Expr& y);
WARPLOOM_API Expr operator*(const Expr& x, const Expr& y);
/// Always a real division.
WARPLOOM_API Expr operator/(const Expr& x, const Expr& y);
/// The remainder, with the sign of `x`, as `std::fmod` gives it. For integers, a divisor of zero gives zero.
WARPLOOM_API Expr operator%(const Expr& x, const Expr& y);
/// The quotient, rounded down. For integers it is exact, and a divisor of zero gives zero.
WARPLOOM_API Expr floor_divide(const Expr& x, const Expr& y);

WARPLOOM_API Expr operator==(const Expr& x, const Expr& y);
WARPLOOM_API Expr operator!=(const Expr& x, const Expr& y);
WARPLOOM_API Expr operator<(const Expr& x, const Expr& y);
WARPLOOM_API Expr operator<=(const Expr& x, const Expr& y);
WARPLOOM_API Expr operator>(const Expr& x, const Expr& y);
WARPLOOM_API Expr operator>=(const Expr& x, const Expr& y);

WARPLOOM_API Expr operator!(const Expr& x);
WARPLOOM_API Expr operator&&(const Expr& x, const Expr& y);
WARPLOOM_API Expr operator||(const Expr& x, const Expr& y);
WARPLOOM_API Expr where(const Expr& condition, const Expr& if_true, const Expr& if_false);

/// On the bits of integers or booleans. Shifts count modulo 32.
WARPLOOM_API Expr operator&(const Expr& x, const Expr& y);
WARPLOOM_API Expr operator|(const Expr& x, const Expr& y);
WARPLOOM_API Expr operator^(const Expr& x, const Expr& y);
WARPLOOM_API Expr operator<<(const Expr& x, const Expr& y);
WARPLOOM_API Expr operator>>(const Expr& x, const Expr& y);

/// Rounds as `store_element` does.
WARPLOOM_API Expr cast(const Expr& x, DType dtype);
/// `x`, with no gradient.
WARPLOOM_API Expr stop_gradient(const Expr& x);

WARPLOOM_API Expr abs(const Expr& x);
/// `minimum` and `maximum` give NaN if either operand is NaN.
WARPLOOM_API Expr minimum(const Expr& x, const Expr& y);
WARPLOOM_API Expr maximum(const Expr& x, const Expr& y);
WARPLOOM_API Expr floor(const Expr& x);
WARPLOOM_API Expr ceil(const Expr& x);
/// Ties go to the even integer.
WARPLOOM_API Expr round(const Expr& x);
/// x * y + z, rounded once.
WARPLOOM_API Expr fma(const Expr& x, const Expr& y, const Expr& z);

WARPLOOM_API Expr sqrt(const Expr& x);
WARPLOOM_API Expr rsqrt(const Expr& x);
WARPLOOM_API Expr pow(const Expr& x, const Expr& y);
WARPLOOM_API Expr exp(const Expr& x);
WARPLOOM_API Expr expm1(const Expr& x);
WARPLOOM_API Expr log(const Expr& x);
WARPLOOM_API Expr log1p(const Expr& x);
WARPLOOM_API Expr sin(const Expr& x);
WARPLOOM_API Expr cos(const Expr& x);
WARPLOOM_API Expr tan(const Expr& x);
WARPLOOM_API Expr tanh(const Expr& x);
WARPLOOM_API Expr erf(const Expr& x);
WARPLOOM_API Expr erfc(const Expr& x);
WARPLOOM_API Expr sigmoid(const Expr& x);

WARPLOOM_API Expr reciprocal(const Expr& x);
/// x + y * y
WARPLOOM_API Expr add_square(const Expr& x, const Expr& y);
WARPLOOM_API Expr clamp(const Expr& x, const Expr& low, const Expr& high);
/// `x` between `lower` and `upper`. Below `lower` it falls with `slope`.
WARPLOOM_API Expr relu(const Expr& x, const Expr& lower = 0, const std::optional<Expr>& upper = {},
                       const std::optional<Expr>& slope = {});
WARPLOOM_API Expr elu(const Expr& x, const Expr& alpha = 1);
WARPLOOM_API Expr gelu(const Expr& x);
WARPLOOM_API Expr gelu_tanh(const Expr& x);
/// log(1 + exp(beta x)) / beta
WARPLOOM_API Expr softplus(const Expr& x, const Expr& beta = 1);
/// x * sigmoid(beta x), also called swish.
WARPLOOM_API Expr silu(const Expr& x, const Expr& beta = 1);

/// The gradient with respect to `x` of a loss whose gradient with respect to `y` is `seed`.
/// `x` is a variable or any part of `y`'s formula.
WARPLOOM_API Expr gradient(const Expr& y, const Expr& x, const Expr& seed = 1.0);

}  // namespace warploom
