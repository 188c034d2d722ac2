#pragma once

#include <functional>

#include "graph/program.hpp"

namespace warploom::graph {

/// A value that a kernel has to write.
struct Sink {
  Expr value;
  int buffer;
  Indices target;                      ///< Where each element goes, with coordinate n for axis n of `value`.
  const Expr::Node* stored = nullptr;  ///< The node that the buffer stands for, if it is a temporary.
};

/// A way to lay the kernel's coordinates over the axes of one node.
struct Space {
  Expr anchor;
  std::array<std::vector<int>, 3> axes;  ///< For the batch, the rows and the columns, each outermost first.
  bool reduces_rows;
};

/// What the kernels before this one have left.
struct Surroundings {
  std::span<const Buffer> buffers;
  std::function<std::optional<int>(const Expr&)> buffer_of;
  std::function<bool(const Expr&)> must_be_stored;
  std::function<bool(const Index&, const Index&)> same_size;

  bool is_leaf(const Expr& x) const { return buffer_of(x) || must_be_stored(x); }
};

/// The kernel that writes `sinks` from that space, if there is one. `nodes` are those that the sinks need.
std::optional<Program> lower(const Space& space, std::span<const Sink> sinks, std::span<const Expr> nodes,
                             const Surroundings& around);

}  // namespace warploom::graph
