#pragma once

#include <cstddef>
#include <cstdint>

#include "warploom/tensor.hpp"

// Element access for the CPU references.
namespace warploom {

template <class... Index>
void* element_address(const Tensor& tensor, Index... index) {
  std::int64_t offset = 0;
  [[maybe_unused]] int axis = 0;
  ((offset += index * tensor.strides()[axis++]), ...);
  return static_cast<std::byte*>(tensor.data()) + offset * size_of(tensor.dtype());
}

template <class... Index>
double get(const Tensor& tensor, Index... index) {
  return load_element(tensor.dtype(), element_address(tensor, index...));
}

template <class... Index>
void put(double value, const Tensor& tensor, Index... index) {
  store_element(tensor.dtype(), element_address(tensor, index...), value);
}

}  // namespace warploom
