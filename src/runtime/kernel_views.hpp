// Tensors in the forms that kernels take. An absent tensor gives a null address.
#pragma once

#include <algorithm>
#include <optional>

#include "device/types.cuh"
#include "warploom/tensor.hpp"

namespace warploom {

/// For [batch, position, head, channel].
inline device::Strided by_position(const Tensor& tensor) {
  return {tensor.data(), tensor.stride(0), tensor.stride(2), tensor.stride(1), tensor.stride(3)};
}

/// For tensors whose axes are batch, head, and then perhaps row and column.
inline device::Strided by_head(const std::optional<Tensor>& tensor) {
  if (!tensor) return {};
  const auto stride = [&](int axis) { return axis < tensor->rank() ? tensor->stride(axis) : 0; };
  return {tensor->data(), stride(0), stride(1), stride(2), stride(3)};
}

inline device::IntVector int_vector(const std::optional<Tensor>& tensor) {
  return tensor ? device::IntVector{static_cast<const int*>(tensor->data()), tensor->stride(0)} : device::IntVector{};
}

/// Gains leading axes of size one and stride zero until it has `rank` axes. So a packed tensor gains a batch.
inline Tensor with_rank(Tensor tensor, int rank) {
  while (tensor.rank() < rank) tensor = tensor.unsqueeze(0);
  return tensor;
}

/// Has size one along those of the first two axes that it repeats over.
inline Tensor without_repeats(const Tensor& matrices) {
  Dims shape = matrices.shape();
  for (int axis = 0; axis < 2; ++axis)
    shape[axis] = matrices.stride(axis) == 0 ? std::min<std::int64_t>(shape[axis], 1) : shape[axis];
  return {matrices.data(), matrices.dtype(), shape, matrices.strides(), matrices.device()};
}

}  // namespace warploom
