#include "expr/program.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>

#include "core/device_type.hpp"
#include "core/fail.hpp"
#include "expr/table.hpp"

namespace warploom {
namespace {

using Type = Expr::Type;

std::string constant_text(Type type, double value) {
  if (type == Type::boolean) return value != 0 ? "true" : "false";
  return fmt::format("{}", value);
}

std::string fill(std::string_view pattern, std::vector<std::string> operands) {
  operands.resize(3);
  return fmt::format(fmt::runtime(pattern), operands[0], operands[1], operands[2]);
}

std::vector<Expr> checked_nodes(const Expr& expr) {
  std::vector<Expr> nodes = nodes_under({&expr, 1});
  std::map<std::string_view, Type> types;
  for (const Expr& x : nodes) {
    if (x.node().kind == NodeKind::variable && types.emplace(x.node().name, x.type()).first->second != x.type()) {
      reject("Expr: the variable '{}' has two different types", x.node().name);
    }
  }
  return nodes;
}

}  // namespace

std::string_view device_type(Type type) {
  return type == Type::real ? "float" : type == Type::integer ? "int" : "bool";
}

std::string constant_code(Type type, double value) {
  if (type != Type::real) return constant_text(type, value);
  const auto single = static_cast<float>(value);
  if (std::isfinite(single)) return fmt::format("{:.8e}f", single);
  return fmt::format("__uint_as_float({:#x}u)", std::bit_cast<std::uint32_t>(single));
}

std::string operation_code(const Expr::Node& node, std::span<const std::string> operands) {
  std::vector<std::string> converted;
  for (const std::string& operand : operands) {
    const bool is_condition = converted.empty() && node.operation->typing == ExprOperation::Typing::selection;
    converted.push_back(is_condition ? operand : fmt::format("{}({})", device_type(node.operand_type), operand));
  }
  const std::string code = fill(node.operation->code, converted);
  return node.rounds ? fmt::format("decode(encode<{}>({}))", device_type(*node.dtype), code) : code;
}

std::string formula_text(const Expr& expr) {
  const std::vector<Expr> nodes = checked_nodes(expr);
  std::map<const Expr::Node*, int> uses;
  for (const Expr& x : nodes) {
    for (const Expr& operand : x.node().operands) ++uses[&operand.node()];
  }
  std::string definitions;
  std::map<const Expr::Node*, std::string> texts;
  for (const Expr& x : nodes) {
    const Expr::Node& node = x.node();
    std::vector<std::string> operands;
    operands.reserve(node.operands.size());
    for (const Expr& operand : node.operands) operands.push_back(texts[&operand.node()]);
    std::string text = node.kind == NodeKind::constant    ? constant_text(node.type, node.value)
                       : operands.empty()                 ? node.name
                       : node.rounds                      ? fmt::format("{}({})", name_of(x.dtype()), operands[0])
                       : node.kind == NodeKind::pointwise ? fill(node.operation->text, operands)
                       : node.kind == NodeKind::custom    ? operands[0]
                                                          : fmt::format("{}({})", node.name, fmt::join(operands, ", "));
    // Writing a shared part out at each use would grow exponentially.
    if (!operands.empty() && uses[&node] > 1) {
      const std::string label = fmt::format("_{}", texts.size());
      definitions += fmt::format("{} = {}; ", label, text);
      text = label;
    }
    texts[&node] = std::move(text);
  }
  return definitions + texts[&expr.node()];
}

ExprProgram::ExprProgram(Expr expr) : expr_(std::move(expr)) {
  std::map<const Expr::Node*, int> step_of;
  for (const Expr& x : checked_nodes(expr_)) {
    const Expr::Node& node = x.node();
    if (x.rank() != 0 || (node.kind != NodeKind::pointwise && node.kind != NodeKind::constant &&
                          node.kind != NodeKind::variable && node.kind != NodeKind::lookup)) {
      reject("Expr: {:.200} involves tensors; expected a scalar formula, or a Graph to run it", x.to_string());
    }
    Step step{&node};
    for (std::size_t i = 0; i < node.operands.size(); ++i) step.operands[i] = step_of[&node.operands[i].node()];
    step_of[&node] = static_cast<int>(steps_.size());
    steps_.push_back(step);
  }
}

ExprProgram::ExprProgram(Expr expr, std::span<const std::string> inputs, std::span<const Tensor> tables)
    : ExprProgram(std::move(expr)) {
  tables_ = tables;
  for (Step& step : steps_) {
    if (step.node->kind == NodeKind::lookup && step.node->axis >= std::ssize(tables))
      reject("Expr: it has a lookup, which only attention's rules may");
    if (step.node->kind != NodeKind::variable) continue;
    const auto found = std::find(inputs.begin(), inputs.end(), step.node->name);
    if (found == inputs.end()) reject("Expr: the variable '{}' was given no value", step.node->name);
    step.input = static_cast<int>(found - inputs.begin());
  }
}

double ExprProgram::looked_up(const Step& step) const {
  const Tensor& tensor = tables_[step.node->axis];
  const device::Table table = as_table(tensor);
  std::int64_t offset = 0;
  for (int axis = 0; axis < tensor.rank(); ++axis)
    offset += table.step(axis, static_cast<int>(steps_[step.operands[axis]].value));
  return load_element(tensor.dtype() == i64 ? i32 : tensor.dtype(),
                      static_cast<std::byte*>(tensor.data()) + offset * size_of(tensor.dtype()));
}

double ExprProgram::evaluate(std::span<const double> values) {
  for (Step& step : steps_) {
    const Expr::Node& node = *step.node;
    const auto operand = [&](int i) { return steps_[step.operands[i]].value; };
    const double value = node.operation != nullptr ? node.operation->evaluate(operand(0), operand(1), operand(2))
                         : node.kind == NodeKind::constant ? node.value
                         : node.kind == NodeKind::lookup   ? looked_up(step)
                                                           : values[step.input];
    step.value = node.type == Type::real && !node.rounds ? value : finish_value(node, value);
  }
  return steps_.back().value;
}

std::string ExprProgram::device_function(std::string_view name, int first_table) const {
  std::string code = fmt::format("  template <class Inputs>\n  static WL_DEVICE {} {}(const Inputs& in) {{\n",
                                 device_type(expr_.type()), name);
  for (std::size_t index = 0; index < steps_.size(); ++index) {
    const Step& step = steps_[index];
    const Expr::Node& node = *step.node;
    std::vector<std::string> operands(node.operands.size());
    for (std::size_t i = 0; i < operands.size(); ++i) operands[i] = fmt::format("t{}", step.operands[i]);
    const std::string value = node.operation != nullptr         ? operation_code(node, operands)
                              : node.kind == NodeKind::constant ? constant_code(node.type, node.value)
                              : node.kind == NodeKind::lookup
                                  ? fmt::format("decode(in.tables[{}].template at<{}>({}))", first_table + node.axis,
                                                device_type(node.table->dtype()), fmt::join(operands, ", "))
                                  : "in." + node.name;
    code += fmt::format("    const {} t{} = {};\n", device_type(node.type), index, value);
  }
  return code + fmt::format("    return t{};\n  }}\n", steps_.size() - 1);
}

}  // namespace warploom
