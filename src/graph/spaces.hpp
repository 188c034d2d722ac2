// The ways to lay a kernel over some nodes, and the preparation that makes sure of one.
#pragma once

#include <map>
#include <set>

#include "graph/lowering.hpp"

namespace warploom::graph {

/// The order in which each node's axes lie in memory, or would if it were stored like what it is made from.
class MemoryOrders {
 public:
  void set(const Expr& input, const Layout& layout);
  /// Outermost first, without the axes whose size is fixed at one.
  const std::vector<int>& of(const Expr& x);

 private:
  std::map<const Expr::Node*, std::pair<Expr, std::vector<int>>> orders_;
};

/// Makes each reduction that many blocks have to share into a `partial` node and a reduction of that. The number of
/// parts is a symbol from `new_symbol`.
std::vector<Expr> split_reductions(std::span<const Expr> outputs, MemoryOrders& orders, bool batch_invariant,
                                   const std::function<Index()>& new_symbol);

/// The nodes that get a buffer whatever happens, so that no value needs too many loads or too long a formula.
std::set<const Expr::Node*> choose_cuts(std::span<const Expr> outputs);

/// The likeliest first.
std::vector<Space> candidate_spaces(std::span<const Sink> sinks, std::span<const Expr> nodes, MemoryOrders& orders,
                                    const Surroundings& around);

}  // namespace warploom::graph
