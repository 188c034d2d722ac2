// A prologue is computed again for each tile of columns, so only a light one is worth it. Any other work on a factor
// runs once, in a kernel before the product.
#include <algorithm>

#include "expr/internal.hpp"
#include "graph/epilogues.hpp"

namespace warploom::graph {
namespace {

using matmul_ops::Epilogue;

constexpr int kMostOperations = 5;

/// It takes an instruction or two.
bool is_light(const Expr& x) {
  const Expr any = Expr::variable("any");
  static const std::array kLight{any + any,         any - 1,           any * any,         -any,
                                 abs(any),          minimum(any, any), maximum(any, any), fma(any, any, any),
                                 stop_gradient(any)};
  const ExprOperation* operation = x.node().operation;
  return operation->typing >= ExprOperation::Typing::comparison ||
         std::ranges::any_of(kLight, [&](const Expr& example) { return example.node().operation == operation; });
}

}  // namespace

void absorb_prologue(Expr::Node& call, ProductNode& node, const Users& users, std::span<const Expr> outputs) {
  const Expr factor = call.operands[0];
  const DType dtype = factor.dtype();
  if (size_of(dtype) != 2 || node.form.wide != dtype || node.form.a.scaled || node.form.b.scaled ||
      call.operands[1].dtype() != dtype || node.form.grouping != device::kUngrouped)
    return;
  const auto is_shared = [&](const Expr& x) {
    return users.at(&x.node()).size() > 1 ||
           std::ranges::any_of(outputs, [&](const Expr& output) { return &output.node() == &x.node(); });
  };
  const Expr* top = &factor;
  while (regroups_rows(*top) && factor.rank() == 2 && !is_shared(*top)) top = top->node().operands.data();
  if (!top->node().rounds || is_shared(*top)) return;

  const auto is_leaf = [](const Expr& x) { return x.node().kind != NodeKind::pointwise; };
  std::map<const Expr::Node*, Expr> scalars;
  std::optional<Expr> source;
  std::vector<Expr> leaves;
  std::vector<Epilogue::Input> inputs;
  int operations = 0;
  const Expr& formula = top->node().operands[0];
  for (const Expr& x : nodes_under({&formula, 1}, is_leaf)) {
    Expr scalar = x;
    if (!is_leaf(x)) {
      if (!is_light(x) || ++operations > kMostOperations) return;
      scalar = one_element(x, [&](const Expr& operand) { return scalars.at(&operand.node()); });
    } else if (x.node().kind != NodeKind::constant) {
      const std::optional<Expr> leaf = fitted(x, shape_of(*top), shape_of(factor));
      if (!leaf || (!x.node().exact && x.node().kind != NodeKind::variable) || x.dtype() == f64) return;
      if (!source && shape_of(x) == shape_of(*top) && x.dtype() == dtype) {
        source = reshape_to(x, shape_of(factor));
        scalar = Expr::variable("product");
      } else {
        scalar = Expr::variable(Epilogue::input_name(leaves.size()), x.type());
        leaves.push_back(*leaf);
        const Epilogue::Input& input = inputs.emplace_back(input_for(*leaf));
        if ((input.along_rows && input.along_columns) || leaves.size() > device::kMostPrologueInputs) return;
      }
    }
    scalars.emplace(&x.node(), scalar);
  }
  if (!source) return;
  call.operands[0] = *source;
  call.operands.insert(call.operands.end(), leaves.begin(), leaves.end());
  node.prologue = std::make_shared<const Epilogue>(Expr::Type::real, false, inputs,
                                                   std::vector<Epilogue::Output>{{scalars.at(&formula.node()), dtype}});
}

}  // namespace warploom::graph
