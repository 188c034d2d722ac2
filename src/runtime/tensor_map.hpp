#pragma once

#include <initializer_list>

#include "device/types.cuh"
#include "warploom/tensor.hpp"

namespace warploom {

/// Whether the copy engine can address `tensor`. An empty tensor counts if its layout would.
bool fits_tensor_map(const Tensor& tensor);

/// Describes `tensor` to the copy engine, for boxes whose rows are 32, 64 or 128 bytes and land swizzled. `box` has the
/// tensor's order of axes; a kernel gives coordinates from the last axis to the first. What lies outside reads as zero.
/// With `tf32`, floats are rounded as they load.
device::TensorMap make_tensor_map(const Tensor& tensor, std::initializer_list<int> box, bool tf32 = false);

}  // namespace warploom
