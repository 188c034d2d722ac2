#include "ops/matmul/epilogue.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "expr/program.hpp"
#include "runtime/hash.hpp"

namespace warploom::matmul_ops {
namespace {

bool is_like(const Expr& x, const Expr& example) { return x.node().operation == example.node().operation; }

/// Looks beneath changes of type that keep a real value.
const Expr& bare(const Expr& x) {
  const Expr::Node& node = x.node();
  const bool copies =
      is_conversion(node) || (node.operation != nullptr && node.operation->typing == ExprOperation::Typing::unchanged);
  const bool keeps = copies && !node.rounds && node.type >= node.operands[0].type();
  return keeps ? bare(node.operands[0]) : x;
}

std::optional<int> input_number(const Expr& x) {
  const Expr::Node& node = bare(x).node();
  if (node.kind != NodeKind::variable || !node.name.starts_with("in")) return std::nullopt;
  return std::stoi(node.name.substr(2));
}

std::optional<Epilogue::Affine> affine_form(const Epilogue& epilogue) {
  const Epilogue::Output& output = epilogue.outputs[0];
  if (epilogue.is_paired || epilogue.outputs.size() != 1 || output.folding != device::kNotFolded) return std::nullopt;
  const Expr any = Expr::variable("any");
  Epilogue::Affine form;
  const Expr* term = &bare(output.value);
  if (term->node().rounds && term->dtype() == output.dtype) term = &bare(term->node().operands[0]);
  if (is_like(*term, any + any)) {
    form.bias = input_number(term->node().operands[1]);
    if (!form.bias) return std::nullopt;
    const Epilogue::Input& bias = epilogue.inputs[*form.bias];
    if (bias.along_rows || !bias.along_columns || bias.dtype != output.dtype) return std::nullopt;
    term = &bare(term->node().operands[0]);
  }
  for (; is_like(*term, any * any); term = &bare(term->node().operands[0])) {
    const std::optional<int> number = input_number(term->node().operands[1]);
    if (!number || form.scalars.size() == 2) return std::nullopt;
    const Epilogue::Input& scalar = epilogue.inputs[*number];
    if (scalar.along_rows || scalar.along_columns || scalar.is_number || scalar.dtype != f32) return std::nullopt;
    form.scalars.push_back(*number);
  }
  return term->node().name == "product" ? std::optional(form) : std::nullopt;
}

}  // namespace

Epilogue::Epilogue(Expr::Type sum_type, bool paired, std::vector<Input> all_inputs, std::vector<Output> all_outputs)
    : sum(sum_type),
      is_paired(paired),
      inputs(std::move(all_inputs)),
      outputs(std::move(all_outputs)),
      affine(affine_form(*this)) {
  std::string text = fmt::format("{} {}", device_type(sum), is_paired);
  for (const Input& input : inputs)
    text += fmt::format(" {} {} {} {}", name_of(input.dtype), input.along_rows, input.along_columns, input.is_number);
  for (const Output& output : outputs) {
    text += fmt::format(" {} {} {} {} {}", name_of(output.dtype), ExprProgram(output.value).device_function("of"),
                        int{output.folding}, output.combine.to_string(), output.identity);
  }
  hash_hex(text).copy(fingerprint.data(), fingerprint.size());
}

std::vector<std::string> Epilogue::variable_names() const {
  std::vector<std::string> names{"product", "second"};
  for (std::size_t i = 0; i < inputs.size(); ++i) names.push_back(input_name(i));
  return names;
}

}  // namespace warploom::matmul_ops
