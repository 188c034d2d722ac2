#pragma once

#include "graph/product_node.hpp"

namespace warploom::graph {

/// The same values, with the pointwise work and the reductions that follow each product moved into its kernel.
std::vector<Expr> fuse_products(std::vector<Expr> outputs, bool batch_invariant);

/// Rewrites that give products more to fuse: a transposed product becomes the product of the swapped factors, and the
/// halves of a split one become two products, which can be paired.
std::vector<Expr> prepare_products(std::vector<Expr> outputs);

/// Each node's users, each once.
using Users = std::map<const Expr::Node*, std::vector<Expr>>;
Users users_in(std::span<const Expr> nodes);

/// If the left factor of `call` is a light formula over one tensor, makes that the prologue of `node`.
void absorb_prologue(Expr::Node& call, ProductNode& node, const Users& users, std::span<const Expr> outputs);

/// `leaf`, which broadcasts to `shape`, as it broadcasts to `matrix`, which has the same rows. Nothing if strides
/// cannot say that.
std::optional<Expr> fitted(const Expr& leaf, const Indices& shape, const Indices& matrix);
matmul_ops::Epilogue::Input input_for(const Expr& fitted_leaf);
/// A pointwise node for one element, with its operands replaced by what `scalar` gives.
Expr one_element(const Expr& x, const std::function<Expr(const Expr&)>& scalar);

/// A reshape of the leading axes alone.
bool regroups_rows(const Expr& x);

/// Like `rewrite`, but a node that `change` gives nothing for is copied only if its operands changed.
std::vector<Expr> replace_nodes(std::span<const Expr> roots,
                                const std::function<std::optional<Expr>(const Expr&, const Expr::Node&)>& change);

}  // namespace warploom::graph
