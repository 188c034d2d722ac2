#include <algorithm>
#include <set>

#include "expr/internal.hpp"
#include "graph/epilogues.hpp"
#include "graph/product_node.hpp"

namespace warploom::graph {
namespace {

bool swaps_last_axes(const Expr::Node& node) {
  Indices swapped = coordinates_for(node.shape.size());
  if (node.kind != NodeKind::view || !node.target || swapped.size() < 2 ||
      node.operands[0].rank() != std::ssize(swapped))
    return false;
  std::swap(swapped.end()[-1], swapped.end()[-2]);
  return node.source == swapped;
}

/// Gradients of transposed factors come this way.
std::vector<Expr> turn_transposes(const std::vector<Expr>& outputs) {
  const Users users = users_in(nodes_under(outputs));
  return replace_nodes(outputs, [&](const Expr& x, const Expr::Node& copy) -> std::optional<Expr> {
    if (!swaps_last_axes(copy)) return std::nullopt;
    const Expr::Node* original = &x.node().operands[0].node();
    const ProductNode* product = ProductNode::of(copy.operands[0]);
    if (product == nullptr || product->form.grouping != device::kUngrouped || users.at(original).size() > 1 ||
        std::ranges::any_of(outputs, [&](const Expr& output) { return &output.node() == original; }))
      return std::nullopt;
    // Only the right factor's codes are widened in registers.
    Expr::Node node = copy.operands[0].node();
    if (product->form.a != product->form.b ||
        node.operands[0].dtype() != node.operands[product->form.a.parts()].dtype())
      return std::nullopt;
    std::rotate(node.operands.begin(), node.operands.begin() + static_cast<int>(product->form.a.parts()),
                node.operands.end());
    node.shape = copy.shape;
    return make_expr(std::move(node));
  });
}

/// Which half of the last axis `x` is, if it is one.
std::optional<int> half_taken(const Expr& x) {
  const Expr::Node& node = x.node();
  if (node.kind != NodeKind::view || node.name != "split") return std::nullopt;
  const Index length = shape_of(node.operands[0]).back() / 2;
  for (const int half : {0, 1}) {
    const Expr expected = narrow(node.operands[0], x.rank() - 1, length * half, length);
    if (node.shape == shape_of(expected) && node.source == expected.node().source) return half;
  }
  return std::nullopt;
}

/// What is computed pointwise from `product`, if in the end only its halves are used.
std::set<const Expr::Node*> only_halved(const Expr& product, std::span<const Expr> nodes, const Users& users,
                                        std::span<const Expr> outputs) {
  std::set<const Expr::Node*> wide{&product.node()};
  for (const Expr& x : nodes) {
    const auto is_wide = [&](const Expr& operand) { return wide.contains(&operand.node()); };
    const bool follows = x.node().kind == NodeKind::pointwise || regroups_rows(x);
    if (follows && std::ranges::any_of(x.node().operands, is_wide) && shape_of(x).back() == shape_of(product).back())
      wide.insert(&x.node());
  }
  if (std::ranges::any_of(outputs, [&](const Expr& output) { return wide.contains(&output.node()); })) return {};
  for (const Expr::Node* node : wide) {
    if (!std::ranges::all_of(users.at(node),
                             [&](const Expr& user) { return wide.contains(&user.node()) || half_taken(user); }))
      return {};
  }
  return wide;
}

std::vector<Expr> halve(const std::vector<Expr>& outputs, const std::set<const Expr::Node*>& wide) {
  std::array<std::map<const Expr::Node*, Expr>, 2> halves;
  return replace_nodes(outputs, [&](const Expr& x, const Expr::Node& copy) -> std::optional<Expr> {
    if (const std::optional<int> half = half_taken(x); half && wide.contains(&x.node().operands[0].node()))
      return halves.at(*half).at(&x.node().operands[0].node());
    for (int half = 0; half < 2 && wide.contains(&x.node()); ++half) {
      Expr::Node node = copy;
      const Index length = node.shape.back() = node.shape.back() / 2;
      for (std::size_t i = 0; i < node.operands.size() && !node.external; ++i) {
        Expr& operand = node.operands[i];
        if (const auto own = halves.at(half).find(&x.node().operands[i].node()); own != halves.at(half).end()) {
          operand = own->second;
        } else if (operand.rank() > 0 && shape_of(operand).back().constant() != 1) {
          operand = narrow(operand, operand.rank() - 1, length * half, length);
        }
      }
      if (node.external) {
        auto part = std::make_shared<ProductNode>(*ProductNode::of(x));
        part->halves[0] = half;
        node.external = part;
      }
      halves.at(half).emplace(&x.node(), regroups_rows(x) ? reshape_to(node.operands[0], node.shape) : make_expr(node));
    }
    return std::nullopt;
  });
}

}  // namespace

Users users_in(std::span<const Expr> nodes) {
  Users users;
  for (const Expr& x : nodes) {
    users[&x.node()];
    for (const Expr& operand : x.node().operands) {
      std::vector<Expr>& own = users[&operand.node()];
      if (own.empty() || &own.back().node() != &x.node()) own.push_back(x);
    }
  }
  return users;
}

bool regroups_rows(const Expr& x) {
  const Expr::Node& node = x.node();
  return node.kind == NodeKind::view && node.name == "reshape" && x.rank() > 0 && node.operands[0].rank() > 0 &&
         node.shape.back() == shape_of(node.operands[0]).back();
}

std::vector<Expr> replace_nodes(std::span<const Expr> roots,
                                const std::function<std::optional<Expr>(const Expr&, const Expr::Node&)>& change) {
  return rewrite(roots, [&](const Expr& x, Expr::Node copy) {
    if (const std::optional<Expr> replacement = change(x, copy)) return *replacement;
    const auto address = [](const Expr& operand) { return &operand.node(); };
    return std::ranges::equal(copy.operands, x.node().operands, {}, address, address) ? x : make_expr(std::move(copy));
  });
}

std::vector<Expr> prepare_products(std::vector<Expr> outputs) {
  outputs = turn_transposes(outputs);
  for (bool changed = true; changed;) {
    changed = false;
    const std::vector<Expr> nodes = nodes_under(outputs);
    if (std::ranges::none_of(nodes, [](const Expr& x) { return half_taken(x).has_value(); })) break;
    const Users users = users_in(nodes);
    for (auto x = nodes.begin(); x != nodes.end() && !changed; ++x) {
      const ProductNode* product = ProductNode::of(*x);
      if (product == nullptr || product->halves[0] >= 0 || product->form.grouping == device::kGroupedDepth) continue;
      const std::set<const Expr::Node*> wide = only_halved(*x, nodes, users, outputs);
      changed = !wide.empty();
      if (changed) outputs = halve(outputs, wide);
    }
  }
  return outputs;
}

}  // namespace warploom::graph
