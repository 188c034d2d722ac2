#include <algorithm>

#include "core/fail.hpp"
#include "expr/node.hpp"
#include "expr/program.hpp"

namespace warploom {
namespace {

/// Walking and destroying an expression recurse, so depth is bounded well inside a thread's stack.
constexpr int kMaxDepth = 1000;

Expr make(Expr::Node node) { return Expr(std::make_shared<const Expr::Node>(std::move(node))); }

}  // namespace

Expr::Expr(bool value) : Expr(make({.type = Type::boolean, .value = value ? 1.0 : 0.0})) {}
Expr::Expr(int value) : Expr(make({.type = Type::integer, .value = static_cast<double>(value)})) {}
Expr::Expr(double value) : Expr(make({.type = Type::real, .value = value})) {}

Expr Expr::variable(const std::string& name, Type type) {
  // Names are printed into kernels, so nothing but an identifier may pass.
  const auto is_letter = [](char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); };
  const auto is_inner = [&](char c) { return is_letter(c) || (c >= '0' && c <= '9') || c == '_'; };
  if (name.empty() || !is_letter(name[0]) || !std::all_of(name.begin(), name.end(), is_inner)) {
    reject("Expr: the variable name is '{}'; expected a letter followed by letters, digits and underscores", name);
  }
  return make({.type = type, .name = name});
}

Expr::Type Expr::type() const { return node_->type; }

double Expr::evaluate(const std::map<std::string, double>& variables) const {
  std::vector<std::string> names;
  std::vector<double> values;
  for (const auto& [name, value] : variables) {
    names.push_back(name);
    values.push_back(value);
  }
  return ExprProgram(*this, names).evaluate(values);
}

std::string Expr::to_string() const { return ExprProgram(*this).text(); }

Expr apply(const ExprOperation& operation, std::vector<Expr> operands) {
  using Typing = ExprOperation::Typing;
  using Type = Expr::Type;
  const Typing typing = operation.typing;
  Type common = typing == Typing::real ? Type::real : typing == Typing::arithmetic ? Type::integer : Type::boolean;
  int depth = 0;
  for (const Expr& operand : operands) {
    const bool is_condition = typing == Typing::logic || (typing == Typing::selection && &operand == operands.data());
    if (is_condition && operand.type() != Type::boolean) {
      reject("Expr: {} is a number; expected a boolean, such as a comparison", operand.to_string());
    }
    common = std::max(common, operand.type());
    depth = std::max(depth, operand.node().depth + 1);
  }
  if (depth > kMaxDepth) reject("Expr: the formula is nested {} deep; the limit is {}", depth, kMaxDepth);
  return make({.type = typing == Typing::comparison ? Type::boolean : common,
               .operation = &operation,
               .operands = std::move(operands),
               .operand_type = common,
               .depth = depth});
}

}  // namespace warploom
