// What follows a product pointwise is its cone. The product's kernel writes the values of the cone that the rest of the
// graph needs, and computes whatever leads to them.
#include "graph/epilogues.hpp"

#include <algorithm>
#include <set>

#include "expr/internal.hpp"
#include "graph/product_node.hpp"

namespace warploom::graph {
namespace {

using matmul_ops::Epilogue;
using NodeSet = std::set<const Expr::Node*>;

constexpr std::size_t kLargestCone = 256;

bool has(const NodeSet& set, const Expr& x) { return set.contains(&x.node()); }
bool is_same(const Expr& a, const Expr& b) { return &a.node() == &b.node(); }

/// `seeds`, and the nodes that depend on them through nodes that `passes` accepts.
NodeSet following(std::span<const Expr> nodes, NodeSet seeds, const std::function<bool(const Expr&)>& passes = {}) {
  for (const Expr& x : nodes) {
    if ((!passes || passes(x)) &&
        std::ranges::any_of(x.node().operands, [&](const Expr& operand) { return has(seeds, operand); }))
      seeds.insert(&x.node());
  }
  return seeds;
}

/// The type that keeps every bit of `x`.
DType unrounded_type(const Expr& x) {
  if (x.node().exact) return x.dtype();
  return x.type() == Expr::Type::real ? widen(x).dtype() : x.type() == Expr::Type::integer ? i32 : boolean;
}

/// A product with the same left factor, whose results meet these. One kernel then makes both.
std::optional<Expr> partner_of(const Expr& first, std::span<const Expr> nodes) {
  const ProductNode& own = *ProductNode::of(first);
  const auto pointwise = [](const Expr& x) { return x.node().kind == NodeKind::pointwise || regroups_rows(x); };
  for (const Expr& second : nodes) {
    const ProductNode* other = ProductNode::of(second);
    if (other == nullptr || other->epilogue || is_same(first, second) || other->form != own.form ||
        own.form.grouping == device::kGroupedDepth || shape_of(first) != shape_of(second) ||
        first.type() != second.type())
      continue;
    bool alike = true;
    for (std::size_t i = 0; i < first.node().operands.size(); ++i) {
      const Expr *a = &first.node().operands[i], *b = &second.node().operands[i];
      const bool is_right = i >= own.form.a.parts() && i < own.factor_parts();
      if (shape_of(*a) != shape_of(*b) || a->dtype() != b->dtype()) alike = false;
      // Each product reshapes its left factor for itself.
      while (regroups_rows(*a) && regroups_rows(*b)) a = a->node().operands.data(), b = b->node().operands.data();
      alike &= is_right || is_same(*a, *b);
    }
    if (!alike || has(following(nodes, {&first.node()}), second)) continue;
    const NodeSet mine = following(nodes, {&first.node()}, pointwise),
                  theirs = following(nodes, {&second.node()}, pointwise);
    if (std::ranges::any_of(mine, [&](const Expr::Node* node) { return theirs.contains(node); })) return second;
  }
  return std::nullopt;
}

class Absorber {
 public:
  Absorber(const std::vector<Expr>& outputs, const std::vector<Expr>& nodes, const Expr& product)
      : outputs_(outputs), nodes_(nodes), users_(users_in(nodes)), products_{product} {
    if (const std::optional<Expr> partner = partner_of(product, nodes)) products_.push_back(*partner);
    NodeSet seeds, externals;
    for (const Expr& x : products_) seeds.insert(&x.node());
    dependent_ = following(nodes, seeds);
    for (const Expr& output : outputs) mark_stored(output);
    for (const Expr& x : nodes) {
      if (!x.node().external) continue;
      externals.insert(&x.node());
      for (const Expr& operand : x.node().operands) mark_stored(operand);
    }
    after_externals_ = following(nodes, externals);
    for (std::size_t limit = kLargestCone; !plan(limit);) limit = cone_.size() + folds_ - 1;
  }

  std::vector<Expr> rewritten(bool batch_invariant) const {
    Expr::Node call = products_[0].node();
    auto node = std::make_shared<ProductNode>(*ProductNode::of(products_[0]));
    if (products_.size() == 2) {
      const auto right = std::span(products_[1].node().operands).subspan(node->form.a.parts(), node->form.b.parts());
      call.operands.insert(call.operands.begin() + static_cast<int>(node->factor_parts()), right.begin(), right.end());
      node->halves[1] = ProductNode::of(products_[1])->halves[0];
    }
    std::vector<Epilogue::Input> inputs;
    for (const Expr& leaf : leaves_) {
      const Expr* base = &leaf;
      while (regroups_rows(*base) || (base->node().kind == NodeKind::view && base->node().name == "broadcast" &&
                                      shape_of(*base) == shape_of(base->node().operands[0])))
        base = base->node().operands.data();
      if (base->node().kind == NodeKind::variable && product(shape_of(leaf)) == product(call.shape))
        node->operands_in_place |= 1U << call.operands.size();
      inputs.push_back(input_for(leaf));
      call.operands.push_back(leaf);
    }
    node->epilogue = std::make_shared<const Epilogue>(products_[0].type(), products_.size() == 2, inputs, formulas_);
    if (products_.size() == 1) absorb_prologue(call, *node, users_, outputs_);
    for (std::size_t i = 0; i < results_.size(); ++i) {
      if (formulas_[i].folding == device::kNotFolded && shape_of(results_[i]) != call.shape)
        node->reshaped_results |= 1U << i;
    }
    node->batch_invariant = batch_invariant;
    call.external = node;

    std::map<const Expr::Node*, Expr> replacements;
    for (int i = 0; i < std::ssize(results_); ++i) {
      const Expr& x = results_[i];
      const Epilogue::Output& output = formulas_[i];
      Expr::Node result = call;
      result.axis = i;
      result.dtype = output.dtype;
      result.type = type_for(output.dtype);
      result.shape = shape_of(x);
      if (output.folding == device::kNotFolded) {
        replacements.emplace(&x.node(), retype(make_expr(std::move(result)), x.dtype()));
      } else {
        const Index columns = call.shape[1];
        result.shape = {blocks_in(call.shape[0], 16),
                        output.folding == device::kFoldedBlocks ? blocks_in(columns, 16) : columns};
        replacements.emplace(&x.node(), finish_fold(x, make_expr(std::move(result))));
      }
    }
    for (const auto& [twin, original] : twins_) replacements.emplace(twin, replacements.at(original));
    return replace_nodes(outputs_, [&](const Expr& x, const Expr::Node& /*copy*/) {
      const auto found = replacements.find(&x.node());
      return found == replacements.end() ? std::nullopt : std::optional(found->second);
    });
  }

 private:
  /// Such a value is written in its own type in any case.
  void mark_stored(const Expr& x) {
    stored_.insert(&x.node());
    if (x.node().kind == NodeKind::view) mark_stored(x.node().operands[0]);
  }

  bool is_matrix() const { return products_[0].rank() == 2; }

  /// Whether a value that does not depend on the product is computed in its kernel, rather than read.
  bool is_recomputed(const Expr& x) const {
    return x.node().kind == NodeKind::pointwise && (x.rank() == 0 || (!x.node().rounds && !has(after_externals_, x)));
  }

  bool can_join(const Expr& x) const {
    const Expr::Node& node = x.node();
    if (regroups_rows(x)) return is_matrix() && has(cone_, node.operands[0]);
    const auto is_inside = [&](const Expr& operand) {
      return !has(dependent_, operand) || (has(cone_, operand) && shape_of(operand) == node.shape);
    };
    // Only then does `x` have the product's size, which `fitted` takes for granted.
    if (node.kind != NodeKind::pointwise || x.dtype() == i64 || !std::ranges::all_of(node.operands, is_inside))
      return false;
    const auto is_leaf = [&](const Expr& part) { return !is_recomputed(part); };
    return std::ranges::all_of(node.operands, [&](const Expr& operand) {
      return has(dependent_, operand) ||
             std::ranges::all_of(nodes_under({&operand, 1}, is_leaf), [&](const Expr& part) {
               return !is_leaf(part) || fitted(part, node.shape, shape_of(products_[0]));
             });
    });
  }

  /// A reduction over all rows, such as the gradient of a bias, or an amax.
  bool is_foldable(const Expr& x) const {
    const Expr::Node& node = x.node();
    if (node.kind != NodeKind::reduction || node.unsplit || node.type != Expr::Type::real || x.dtype() == f64 ||
        !has(cone_, node.operands[0]) || !is_matrix() ||
        ProductNode::of(products_[0])->form.grouping != device::kUngrouped)
      return false;
    return node.blocks.back() <= 1 && std::ranges::max(node.blocks) <= 1 &&
           product(std::span(node.shape).first(x.rank() - 1)).constant() == 1;
  }

  static Expr finish_fold(const Expr& x, const Expr& partial) {
    Expr::Node node = x.node();
    node.operands = {partial};
    node.blocks = {0, node.blocks.back()};
    node.shape = {1, node.shape.back()};
    node.rule = {};
    for (int axis = 0; axis < 2; ++axis)
      node.blocks[axis] = shape_of(partial)[axis].constant() == 1 ? 1 : node.blocks[axis];
    return reshape_to(node.blocks == std::vector{1, 1} ? retype(partial, x.dtype()) : make_expr(std::move(node)),
                      shape_of(x));
  }

  /// Gives whether a cone of up to `limit` nodes has few enough inputs and results.
  bool plan(std::size_t limit) {
    cone_.clear(), results_.clear(), formulas_.clear(), leaves_.clear(), leaf_variables_.clear(), scalars_.clear(),
        twins_.clear(), needed_.clear();
    folds_ = 0;
    for (const Expr& x : products_) cone_.insert(&x.node());
    NodeSet folded;
    for (const Expr& x : nodes_) {
      if (cone_.size() + folds_ >= limit || !has(dependent_, x)) continue;
      if (can_join(x)) cone_.insert(&x.node());
      if (is_foldable(x)) folded.insert(&x.node()), ++folds_;
    }
    // Up to here there is only one value to write, so all that work is free.
    for (trunk_ = products_[0];
         !has(stored_, trunk_) && users_.at(&trunk_.node()).size() == 1 && has(cone_, users_.at(&trunk_.node())[0]);)
      trunk_ = Expr(users_.at(&trunk_.node())[0]);

    NodeSet reshaped;
    for (const Expr& output : outputs_) {
      const Expr::Node& node = output.node();
      if (has(cone_, output) || node.kind != NodeKind::view || node.name != "reshape" ||
          !has(cone_, node.operands[0])) {
        need(output);
      } else if (reshaped.insert(&node).second) {
        results_.push_back(output);
        formulas_.push_back({scalar(output, node.shape), output.dtype()});
      }
    }
    for (const Expr& x : nodes_) {
      if (has(folded, x)) {
        add_fold(x);
      } else if (!has(cone_, x) && !has(reshaped, x)) {
        for (const Expr& operand : x.node().operands) need(operand);
      }
    }
    return results_.size() <= device::kMostEpilogueOutputs && leaves_.size() <= device::kMostEpilogueInputs;
  }

  /// Something outside the kernel uses `x`. It is written, or else what it is computed from is.
  void need(const Expr& x) {
    if (!has(cone_, x) || !needed_.insert(&x.node()).second) return;
    const Expr::Node& node = x.node();
    if (!has(stored_, x) && !node.rounds && !node.external && !is_same(x, trunk_)) {
      for (const Expr& operand : node.operands) need(operand);
    } else if (node.rounds && has(needed_, node.operands[0]) && has(stored_, node.operands[0]) &&
               node.operands[0].dtype() == x.dtype()) {
      twins_.emplace_back(&node, &node.operands[0].node());
    } else {
      results_.push_back(x);
      formulas_.push_back({scalar(x, node.shape), has(stored_, x) ? x.dtype() : unrounded_type(x)});
    }
  }

  void add_fold(const Expr& x) {
    const Expr::Node& node = x.node();
    const Expr combine = apply(*node.operation, {Expr::variable("left"), Expr::variable("right")});
    const bool is_extreme = combine.evaluate({{"left", 3}, {"right", 3}}) == 3;
    results_.push_back(x);
    formulas_.push_back({scalar(node.operands[0], shape_of(node.operands[0])), f32,
                         node.blocks.back() == 0 && is_extreme ? device::kFoldedBlocks : device::kFoldedColumns,
                         combine, node.value});
  }

  /// One element of `x`, as part of a value of `shape`.
  Expr scalar(const Expr& x, const Indices& shape) {
    if (x.node().kind == NodeKind::constant) return x;
    if (!has(dependent_, x) && !is_recomputed(x)) return leaf_variable(x, shape);
    if (const auto known = scalars_.find(&x.node()); known != scalars_.end()) return known->second;
    if (x.node().external) return Expr::variable(is_same(x, products_[0]) ? "product" : "second", x.type());
    if (x.node().kind == NodeKind::view) return scalar(x.node().operands[0], shape_of(x.node().operands[0]));
    return scalars_.emplace(&x.node(), one_element(x, [&](const Expr& operand) { return scalar(operand, shape); }))
        .first->second;
  }

  Expr leaf_variable(const Expr& x, const Indices& shape) {
    const auto [known, is_new] =
        leaf_variables_.try_emplace(&x.node(), Expr::variable(Epilogue::input_name(leaves_.size()), x.type()));
    if (!is_new) return known->second;
    const bool is_number = x.node().kind == NodeKind::variable && !x.node().dtype && products_[0].dtype() != f64;
    const DType dtype =
        x.type() == Expr::Type::real && !x.node().dtype && products_[0].dtype() == f64 ? f64 : unrounded_type(x);
    leaves_.push_back(is_number ? x : *fitted(retype(x, dtype), shape, shape_of(products_[0])));
    return known->second;
  }

  const std::vector<Expr>&outputs_, &nodes_;
  Users users_;
  std::vector<Expr> products_;
  NodeSet dependent_, stored_, after_externals_;

  NodeSet cone_, needed_;
  std::size_t folds_ = 0;
  Expr trunk_ = 0;
  std::vector<Expr> results_, leaves_;
  std::vector<Epilogue::Output> formulas_;  ///< For each result.
  std::vector<std::pair<const Expr::Node*, const Expr::Node*>>
      twins_;  ///< A cast to the type that a result has anyway.
  std::map<const Expr::Node*, Expr> leaf_variables_, scalars_;
};

}  // namespace

std::optional<Expr> fitted(const Expr& leaf, const Indices& shape, const Indices& matrix) {
  const Indices& own = shape_of(leaf);
  if (shape == matrix || own.size() <= 1) return leaf;
  if (product(std::span(own).first(own.size() - 1)).constant() == 1) return reshape_to(leaf, {own.back()});
  if (own.size() != shape.size() || !std::equal(own.begin(), own.end() - 1, shape.begin())) return std::nullopt;
  return reshape_to(leaf, {matrix[0], own.back()});
}

Epilogue::Input input_for(const Expr& fitted_leaf) {
  const Indices& shape = shape_of(fitted_leaf);
  const auto varies = [&](std::size_t back) { return shape.size() >= back && shape.end()[-back].constant() != 1; };
  return {fitted_leaf.dtype(), varies(2), varies(1), !fitted_leaf.node().dtype};
}

Expr one_element(const Expr& x, const std::function<Expr(const Expr&)>& scalar) {
  Expr::Node node = x.node();
  for (Expr& operand : node.operands) operand = scalar(operand);
  node.shape.clear();
  node.equal_sizes.clear();
  return make_expr(std::move(node));
}

std::vector<Expr> fuse_products(std::vector<Expr> outputs, bool batch_invariant) {
  const auto is_unfused = [](const Expr& x) { return ProductNode::of(x) != nullptr && !ProductNode::of(x)->epilogue; };
  if (std::ranges::none_of(nodes_under(outputs), is_unfused)) return outputs;
  outputs = prepare_products(std::move(outputs));
  while (true) {
    const std::vector<Expr> nodes = nodes_under(outputs);
    const auto product = std::ranges::find_if(nodes, is_unfused);
    if (product == nodes.end()) return outputs;
    outputs = Absorber(outputs, nodes, *product).rewritten(batch_invariant);
  }
}

}  // namespace warploom::graph
