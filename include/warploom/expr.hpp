#pragma once

#include <map>
#include <memory>
#include <string>

#include "warploom/export.hpp"

namespace warploom {

/// A scalar formula over named variables. One `Expr` is evaluated by the CPU reference and printed into GPU kernels.
///
///     const Expr score = Expr::variable("score"), cap = Expr::variable("cap");
///     const Expr capped = cap * tanh(score / cap);
///     capped.evaluate({{"score", 3.0}, {"cap", 50.0}});
class WARPLOOM_API Expr {
 public:
  /// Mixed operands take the later type. A real is a float on the GPU and a double on the CPU; an integer has 32 bits
  /// and wraps.
  enum class Type { boolean, integer, real };
  struct Node;

  Expr(bool value);
  Expr(int value);
  Expr(double value);
  explicit Expr(std::shared_ptr<const Node> node) : node_(std::move(node)) {}

  /// `name` is a letter followed by letters, digits and underscores.
  static Expr variable(const std::string& name, Type type = Type::real);

  Type type() const;
  /// Booleans come back as 0 or 1.
  double evaluate(const std::map<std::string, double>& variables = {}) const;
  /// The formula as a person would write it.
  std::string to_string() const;
  const Node& node() const { return *node_; }

 private:
  std::shared_ptr<const Node> node_;
};

WARPLOOM_API Expr operator-(const Expr& x);
WARPLOOM_API Expr operator+(const Expr& x, const Expr& y);
WARPLOOM_API Expr operator-(const Expr& x, const Expr& y);
WARPLOOM_API Expr operator*(const Expr& x, const Expr& y);
/// Always a real division.
WARPLOOM_API Expr operator/(const Expr& x, const Expr& y);

WARPLOOM_API Expr operator==(const Expr& x, const Expr& y);
WARPLOOM_API Expr operator!=(const Expr& x, const Expr& y);
WARPLOOM_API Expr operator<(const Expr& x, const Expr& y);
WARPLOOM_API Expr operator<=(const Expr& x, const Expr& y);
WARPLOOM_API Expr operator>(const Expr& x, const Expr& y);
WARPLOOM_API Expr operator>=(const Expr& x, const Expr& y);

WARPLOOM_API Expr operator!(const Expr& x);
WARPLOOM_API Expr operator&&(const Expr& x, const Expr& y);
WARPLOOM_API Expr operator||(const Expr& x, const Expr& y);

WARPLOOM_API Expr abs(const Expr& x);
/// `minimum` and `maximum` give NaN if either operand is NaN.
WARPLOOM_API Expr minimum(const Expr& x, const Expr& y);
WARPLOOM_API Expr maximum(const Expr& x, const Expr& y);
WARPLOOM_API Expr exp(const Expr& x);
WARPLOOM_API Expr log(const Expr& x);
WARPLOOM_API Expr sqrt(const Expr& x);
WARPLOOM_API Expr tanh(const Expr& x);
/// x * y + z, rounded once.
WARPLOOM_API Expr fma(const Expr& x, const Expr& y, const Expr& z);
WARPLOOM_API Expr where(const Expr& condition, const Expr& if_true, const Expr& if_false);

}  // namespace warploom
