#include "graph/buffer.hpp"

#include <algorithm>
#include <cstdlib>

namespace warploom::graph {

Layout::Layout(const Tensor& tensor) {
  const auto is_dense = [&] {
    std::int64_t expected = 1;
    for (int i = tensor.rank() - 1; i >= 0; expected *= tensor.size(order[i--])) {
      if (tensor.size(order[i]) != 1 && tensor.stride(order[i]) != expected) return false;
    }
    return true;
  };
  if (tensor.element_count() == 0 || is_dense()) return;
  // An axis that repeats is outermost. One of size one stays inside the axis before it, wherever its stride points.
  std::array<std::int64_t, Dims::kMaxRank> steps{};
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    const std::int64_t step = tensor.size(axis) != 1              ? std::abs(tensor.stride(axis))
                              : axis == 0 || steps[axis - 1] == 1 ? 0
                                                                  : steps[axis - 1];
    steps[axis] = step == 0 ? INT64_MAX : step;
  }
  std::sort(order.begin(), order.begin() + tensor.rank(),
            [&](int a, int b) { return steps[a] != steps[b] ? steps[a] > steps[b] : a < b; });
  dense = is_dense();
  unit = dense || tensor.stride(order[tensor.rank() - 1]) == 1;
}

Index Buffer::offset(const Indices& place) const {
  Index total;
  for (std::size_t i = 0; i < shape.size(); ++i) {
    const int axis = layout.order[i];
    if (shape[axis].constant() == 1) continue;
    const Index stride = layout.unit && i + 1 == shape.size() ? 1 : Index::symbol(symbol + 1 + axis);
    total = layout.dense ? Index::join(total, shape[axis], place[axis]) : total + place[axis] * stride;
  }
  return total;
}

}  // namespace warploom::graph
