#pragma once

#include <array>
#include <span>
#include <string>
#include <vector>

#include "expr/node.hpp"

namespace warploom {

/// A scalar expression as a list of steps, each shared part once: the form that is evaluated and printed.
class ExprProgram {
 public:
  explicit ExprProgram(Expr expr);
  /// Fixes the order in which `evaluate` takes its values. Every variable must be among `inputs`. Lookups read
  /// `tables`.
  ExprProgram(Expr expr, std::span<const std::string> inputs, std::span<const Tensor> tables = {});

  /// Not for two threads at once: give each its own copy.
  double evaluate(std::span<const double> values);

  /// A function for a kernel's config struct. It reads each variable from the member of that name in its argument, and
  /// takes transcendental functions from the `Math` in scope. Its tables are those in the member `tables` from
  /// `first_table` on.
  std::string device_function(std::string_view name, int first_table = 0) const;

 private:
  struct Step {
    const Expr::Node* node;
    std::array<int, 4> operands{};
    int input = 0;
    double value = 0;
  };

  double looked_up(const Step& step) const;

  Expr expr_;  // Keeps the nodes alive.
  std::vector<Step> steps_;
  std::span<const Tensor> tables_;
};

std::string formula_text(const Expr& expr);

// Pieces of device code.
std::string_view device_type(Expr::Type type);
std::string constant_code(Expr::Type type, double value);
/// The `operation` of `node` on named operands.
std::string operation_code(const Expr::Node& node, std::span<const std::string> operands);

}  // namespace warploom
