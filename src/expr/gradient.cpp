// Reverse-mode differentiation.
#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "core/fail.hpp"
#include "expr/internal.hpp"
#include "expr/origin.hpp"

namespace warploom {

Expr with_gradient(const Expr& value, const std::vector<Expr>& inputs, GradientRule rule, bool is_sole) {
  Expr::Node node{.kind = NodeKind::custom,
                  .type = value.type(),
                  .dtype = value.node().dtype,
                  .shape = shape_of(value),
                  .operands = {value},
                  .rule = std::move(rule),
                  .sole_rule = is_sole};
  node.operands.insert(node.operands.end(), inputs.begin(), inputs.end());
  return make_expr(std::move(node));
}

std::vector<std::optional<Expr>> gradients(std::span<const Expr> outputs, std::span<const Expr> seeds,
                                           std::span<const Expr> wrt) {
  const std::vector<Expr> order = nodes_under(outputs);
  std::unordered_set<const Expr::Node*> varying;
  const auto varies = [&](const Expr& x) { return varying.contains(&x.node()); };
  for (const Expr& x : wrt) varying.insert(&x.node());
  for (const Expr& x : order) {
    if (x.type() == Expr::Type::real && std::ranges::any_of(x.node().operands, varies)) varying.insert(&x.node());
  }

  std::unordered_map<const Expr::Node*, Expr> totals;
  const auto add = [&](const Expr& x, const Expr& part) {
    if (x.type() != Expr::Type::real || !varies(x)) return;
    const Expr own = sum_to(part, shape_of(x));
    if (const auto [total, first] = totals.try_emplace(&x.node(), own); !first) total->second = total->second + own;
  };
  for (std::size_t i = 0; i < outputs.size(); ++i) add(outputs[i], broadcast_to(seeds[i], shape_of(outputs[i])));
  for (auto y = order.rbegin(); y != order.rend(); ++y) {
    const Expr::Node& node = y->node();
    const auto total = totals.find(&node);
    if (total == totals.end() || std::ranges::none_of(node.operands, varies)) continue;
    if (node.kind != NodeKind::pointwise && !node.rule) reject("gradient: {} has no gradient", node.name);
    const auto parts = node.rule ? node.rule(*y, total->second) : node.operation->gradient(*y, total->second);
    for (std::size_t i = 0; i < parts.size(); ++i) {
      if (parts[i]) add(node.operands[i], *parts[i]);
    }
  }

  std::vector<std::optional<Expr>> results;
  std::map<std::pair<const Expr::Node*, DType>, Expr> retyped;
  for (const Expr& x : wrt) {
    const auto total = totals.find(&x.node());
    std::optional<Expr>& result = results.emplace_back();
    if (total == totals.end()) continue;
    // Equal gradients stay one node, as those of both terms of a sum are.
    const bool typed = x.node().dtype && is_floating(x.dtype());
    result =
        !typed
            ? total->second
            : retyped.try_emplace({&total->second.node(), x.dtype()}, retype(total->second, x.dtype())).first->second;
  }
  return results;
}

Expr gradient(const Expr& y, const Expr& x, const Expr& seed) {
  // A variable is known by its name, so it may have been written more than once.
  std::vector<Expr> wrt{x};
  for (const Expr& part : nodes_under({&y, 1})) {
    const bool both = part.node().kind == NodeKind::variable && x.node().kind == NodeKind::variable;
    if (both && part.node().name == x.node().name && &part.node() != &x.node()) wrt.push_back(part);
  }
  std::optional<Expr> total;
  for (const std::optional<Expr>& part : gradients({&y, 1}, {&seed, 1}, wrt)) {
    if (part) total = total ? *total + *part : *part;
  }
  if (!total) total = broadcast_to(x.node().dtype && is_floating(x.dtype()) ? cast(0.0, x.dtype()) : 0.0, shape_of(x));
  return Origin("gradient", {y, x, seed}).gives(*total);
}

}  // namespace warploom
