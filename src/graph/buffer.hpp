#pragma once

#include <array>
#include <string>

#include "expr/index.hpp"
#include "warploom/tensor.hpp"

namespace warploom::graph {

/// What kernels are specialised for about a tensor's strides. The strides themselves are arguments.
struct Layout {
  Layout() = default;
  explicit Layout(const Tensor& tensor);
  friend bool operator==(const Layout&, const Layout&) = default;

  std::array<std::uint8_t, Dims::kMaxRank> order{0, 1, 2, 3, 4, 5, 6, 7};  ///< Axes from the outermost in memory.
  bool dense = true;  ///< There are no gaps, so the sizes give the strides.
  bool unit = true;   ///< The innermost axis has a stride of one.
};

/// An input, an output, or a tensor in the workspace.
struct Buffer {
  std::string name;
  DType dtype;
  Indices shape;
  Layout layout;
  int symbol;  ///< Holds the address, or a scalar's bits. The strides follow.

  Index offset(const Indices& place) const;
};

}  // namespace warploom::graph
