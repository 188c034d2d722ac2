#pragma once

#include "device/table.cuh"
#include "warploom/tensor.hpp"

namespace warploom {

/// For a tensor of up to four axes, each shorter than 2^31.
inline device::Table as_table(const Tensor& tensor) {
  device::Table table{tensor.data(), {1, 1, 1, 1}, {}};
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    table.sizes[axis] = static_cast<int>(tensor.size(axis));
    table.strides[axis] = tensor.stride(axis);
  }
  return table;
}

}  // namespace warploom
