#include "expr/program.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <map>

#include "core/fail.hpp"

namespace warploom {
namespace {

using Type = Expr::Type;

std::string_view device_type(Type type) {
  return type == Type::real ? "float" : type == Type::integer ? "int" : "bool";
}

double as_type(Type type, double value) {
  if (type == Type::boolean) return value != 0 ? 1 : 0;
  return type == Type::integer ? static_cast<std::int32_t>(std::llrint(std::trunc(value))) : value;
}

std::string constant_text(const Expr::Node& node) {
  if (node.type == Type::boolean) return node.value != 0 ? "true" : "false";
  return fmt::format("{}", node.value);
}

std::string constant_code(const Expr::Node& node) {
  if (node.type != Type::real) return constant_text(node);
  const auto value = static_cast<float>(node.value);
  if (std::isfinite(value)) return fmt::format("{:.8e}f", value);
  return fmt::format("__uint_as_float({:#x}u)", std::bit_cast<std::uint32_t>(value));
}

std::string fill(std::string_view pattern, const std::array<std::string, 3>& operands) {
  return fmt::format(fmt::runtime(pattern), operands[0], operands[1], operands[2]);
}

}  // namespace

ExprProgram::ExprProgram(Expr expr) : expr_(std::move(expr)) {
  std::map<const Expr::Node*, int> step_of;
  std::map<std::string_view, Type> variable_types;
  const std::function<int(const Expr::Node&)> visit = [&](const Expr::Node& node) {
    if (const auto found = step_of.find(&node); found != step_of.end()) return found->second;
    if (!node.name.empty() && variable_types.emplace(node.name, node.type).first->second != node.type) {
      reject("Expr: the variable '{}' has two different types", node.name);
    }
    Step step{&node};
    for (std::size_t i = 0; i < node.operands.size(); ++i) {
      step.operands[i] = visit(node.operands[i].node());
      ++steps_[step.operands[i]].uses;
    }
    steps_.push_back(step);
    return step_of[&node] = static_cast<int>(steps_.size()) - 1;
  };
  visit(expr_.node());
}

ExprProgram::ExprProgram(Expr expr, std::span<const std::string> inputs) : ExprProgram(std::move(expr)) {
  for (Step& step : steps_) {
    if (step.node->name.empty()) continue;
    const auto found = std::find(inputs.begin(), inputs.end(), step.node->name);
    if (found == inputs.end()) reject("Expr: the variable '{}' was given no value", step.node->name);
    step.input = static_cast<int>(found - inputs.begin());
  }
}

double ExprProgram::evaluate(std::span<const double> values) {
  for (Step& step : steps_) {
    const Expr::Node& node = *step.node;
    const auto operand = [&](int i) { return steps_[step.operands[i]].value; };
    const double value = node.operation != nullptr ? node.operation->evaluate(operand(0), operand(1), operand(2))
                         : node.name.empty()       ? node.value
                                                   : values[step.input];
    step.value = as_type(node.type, value);
  }
  return steps_.back().value;
}

std::string ExprProgram::text() const {
  std::string definitions;
  std::vector<std::string> texts;
  for (const Step& step : steps_) {
    const Expr::Node& node = *step.node;
    if (node.operation == nullptr) {
      texts.push_back(node.name.empty() ? constant_text(node) : node.name);
      continue;
    }
    std::string text =
        fill(node.operation->text, {texts[step.operands[0]], texts[step.operands[1]], texts[step.operands[2]]});
    // Writing a shared part out at each use would grow exponentially.
    if (step.uses > 1) {
      const std::string label = fmt::format("_{}", texts.size());
      definitions += fmt::format("{} = {}; ", label, text);
      text = label;
    }
    texts.push_back(std::move(text));
  }
  return definitions + texts.back();
}

std::string ExprProgram::device_function(std::string_view name) const {
  std::string code = fmt::format("  template <class Inputs>\n  static WL_DEVICE {} {}(const Inputs& in) {{\n",
                                 device_type(expr_.type()), name);
  for (std::size_t index = 0; index < steps_.size(); ++index) {
    const Step& step = steps_[index];
    const Expr::Node& node = *step.node;
    std::array<std::string, 3> operands;
    for (std::size_t i = 0; i < node.operands.size(); ++i) {
      operands[i] = fmt::format("{}(t{})", device_type(node.operand_type), step.operands[i]);
    }
    const std::string value = node.operation != nullptr ? fill(node.operation->code, operands)
                              : node.name.empty()       ? constant_code(node)
                                                        : "in." + node.name;
    code += fmt::format("    const {} t{} = {};\n", device_type(node.type), index, value);
  }
  return code + fmt::format("    return t{};\n  }}\n", steps_.size() - 1);
}

}  // namespace warploom
