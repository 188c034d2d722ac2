#include "ops/attention/rules.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "expr/program.hpp"
#include "runtime/hash.hpp"
#include "runtime/once_map.hpp"

namespace warploom {
namespace {

bool is_same_view(const Tensor& a, const Tensor& b) {
  return a.data() == b.data() && a.dtype() == b.dtype() && a.shape() == b.shape() && a.strides() == b.strides();
}

}  // namespace

Expr lookup(const Tensor& table, const std::vector<Expr>& indices) {
  if (table.rank() > 4 || table.rank() != std::ssize(indices))
    reject("lookup: there are {} indices for {} axes; expected one for each, and at most 4", indices.size(),
           table.rank());
  for (const Expr& index : indices) {
    if (index.type() != Expr::Type::integer || index.rank() != 0)
      reject("lookup: an index is {:.200}; expected an integer", index.to_string());
  }
  return make_expr({.kind = NodeKind::lookup,
                    .type = type_for(table.dtype()),
                    .operands = indices,
                    .name = "lookup",
                    .table = std::make_shared<const Tensor>(table)});
}

Rule::Rule(const Expr& formula, Expr::Type type) {
  const bool is_mask = type == Expr::Type::boolean;
  const char* name = is_mask ? "mask_mod" : "score_mod";
  if ((formula.type() == Expr::Type::boolean) != is_mask)
    reject("{}: it gives {:.200}; expected a {}", name, formula.to_string(), is_mask ? "boolean" : "number");
  const Expr typed = formula.type() == type ? formula : formula + 0.0;
  const Expr body = rewrite({&typed, 1}, [&](const Expr& /*original*/, Expr::Node node) {
    const bool is_place = node.name == "batch" || node.name == "head" || node.name == "query" || node.name == "key";
    const bool is_argument =
        node.type == Expr::Type::integer ? is_place : node.type == type && !is_mask && node.name == "score";
    if (node.kind == NodeKind::variable && !is_argument)
      reject("{}: '{}' is not one of its arguments", name, node.name);
    if (node.kind == NodeKind::lookup) {
      const Tensor& table = *node.table;
      node.axis = static_cast<int>(
          std::ranges::find_if(tensors_, [&](const Tensor& x) { return is_same_view(x, table); }) - tensors_.begin());
      if (node.axis == std::ssize(tensors_)) tensors_.push_back(table);
      node.name = fmt::format("table{}", node.axis);
      node.table = std::make_shared<const Tensor>(nullptr, table.dtype(), table.shape());
    }
    return make_expr(std::move(node));
  })[0];
  // The code has the types, and the text has the numbers in full.
  const std::string key = hash_hex(ExprProgram(body).device_function(name) + body.to_string());
  static auto& formulas = *new OnceMap<std::string, Formula>;
  formula_ = &formulas.get(key, [&] {
    return Formula{formula,
                   body,
                   key,
                   static_cast<int>(tensors_.size()),
                   {reads(body, {"batch"}), reads(body, {"head"}), reads(body, {"query"})}};
  });
}

void Rule::rebind(std::span<const Tensor> tensors) {
  if (tensors.size() != tensors_.size())
    reject("Rule: there are {} tensors; expected {}", tensors.size(), tensors_.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].dtype() != tensors_[i].dtype() || tensors[i].rank() != tensors_[i].rank()) {
      reject("Rule: tensor {} is {}; expected {} with {} axes", i, to_string(tensors[i]), name_of(tensors_[i].dtype()),
             tensors_[i].rank());
    }
  }
  std::ranges::copy(tensors, tensors_.begin());
}

const Expr& Rule::expression() const { return formula_->written; }
const std::string& Rule::key() const { return formula_->key; }

}  // namespace warploom
