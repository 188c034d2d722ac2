#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "warploom/expr.hpp"

namespace warploom {

/// Everything about one scalar operation. Adding an operation is adding one of these, in operations.cpp.
struct ExprOperation {
  enum class Typing {
    arithmetic,  ///< Integer or real operands; the result has their type.
    real,        ///< Operands and result are real.
    comparison,  ///< Operands of one type; the result is boolean.
    logic,       ///< Operands and result are boolean.
    selection,   ///< A boolean, then two operands of the result's type.
  };

  Typing typing;
  /// Format strings over the operands: for people, and for device code (see device/math.cuh).
  std::string_view text, code;
  double (*evaluate)(double, double, double);
};

/// An operation, a variable (it has a name) or a constant.
struct Expr::Node {
  Type type;
  const ExprOperation* operation = nullptr;
  std::vector<Expr> operands{};
  Type operand_type = Type::real;  ///< What the operands are converted to.
  std::string name{};
  double value = 0;
  int depth = 1;
};

Expr apply(const ExprOperation& operation, std::vector<Expr> operands);

}  // namespace warploom
