#include "graph/product_node.hpp"

#include "core/fail.hpp"
#include "plan/built_plan.hpp"

namespace warploom::graph {

std::string ProductNode::describe(const Expr::Node& node) const {
  std::vector<std::string> formulas;
  for (const matmul_ops::Epilogue::Output& output : epilogue->outputs) {
    formulas.push_back(
        fmt::format("{}{:.80}", output.folding == device::kNotFolded ? "" : "fold of ", output.value.to_string()));
  }
  return fmt::format("{}{}{} giving {}", epilogue->is_paired ? "paired " : "", node.name,
                     prologue ? " with a prologue" : "", fmt::join(formulas, " and "));
}

matmul_ops::Problem ProductNode::problem_for(std::span<const Tensor> results, std::span<const Tensor> operands) const {
  const Factor<Tensor> a = factor(operands, 0), b = factor(operands, 1),
                       second = factor(operands, epilogue->is_paired ? 2 : 1);
  const std::optional<Routing<Tensor>> routes = routing(operands);
  return matmul_ops::Problem(
      {.a = {&a},
       .b = {{&b, halves[0]}, {&second, halves[1]}},
       .grouping = form.grouping,
       .routing = routes ? &*routes : nullptr,
       .wide = form.wide,
       .options = form.options,
       .batch_invariant = batch_invariant,
       .epilogue = epilogue,
       .prologue = prologue,
       .inputs = operands.last(epilogue->inputs.size() + (prologue ? prologue->inputs.size() : 0)),
       .outputs = results,
       .reshaped_outputs = reshaped_results});
}

std::size_t ProductNode::workspace_size(std::span<const Tensor> results, std::span<const Tensor> operands) const {
  return eager_workspace_size(problem_for(results, operands));
}

void ProductNode::run(std::span<const Tensor> results, std::span<const Tensor> operands, Workspace workspace,
                      Stream stream) const {
  run_eagerly(problem_for(results, operands), stream, workspace);
}

}  // namespace warploom::graph
