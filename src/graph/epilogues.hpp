#pragma once

#include "expr/node.hpp"

namespace warploom::graph {

/// The same values, with the pointwise work and the reductions that follow each product moved into its kernel.
std::vector<Expr> fuse_products(std::vector<Expr> outputs, bool batch_invariant);

/// Rewrites that give products more to fuse: a transposed product becomes the product of the swapped factors, and the
/// halves of a split one become two products, which can be paired.
std::vector<Expr> prepare_products(std::vector<Expr> outputs);

/// Each node's users, each once.
using Users = std::map<const Expr::Node*, std::vector<Expr>>;
Users users_in(std::span<const Expr> nodes);

/// A reshape of the leading axes alone.
bool regroups_rows(const Expr& x);

/// Like `rewrite`, but a node that `change` gives nothing for is copied only if its operands changed.
std::vector<Expr> replace_nodes(std::span<const Expr> roots,
                                const std::function<std::optional<Expr>(const Expr&, const Expr::Node&)>& change);

}  // namespace warploom::graph
