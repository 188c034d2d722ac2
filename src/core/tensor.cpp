#include "warploom/tensor.hpp"

#include <algorithm>

#include "core/fail.hpp"

namespace warploom {
namespace {

Dims row_major_strides(const Dims& shape) {
  Dims strides = shape;
  std::uint64_t stride = 1;  // Unsigned, since the shape has not been checked yet.
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    strides[axis] = static_cast<std::int64_t>(stride);
    stride *= std::max<std::int64_t>(shape[axis], 1);
  }
  return strides;
}

int checked_axis(int axis, int rank) {
  if (axis < -rank || axis >= rank) reject("Tensor: axis {} is not among {} axes", axis, rank);
  return axis < 0 ? axis + rank : axis;
}

Dims without(const Dims& dims, int axis) {
  std::array<std::int64_t, Dims::kMaxRank> values{};
  std::copy(dims.begin() + axis + 1, dims.end(), std::copy_n(dims.begin(), axis, values.begin()));
  return Dims(std::span(values).first(dims.size() - 1));
}

Dims with(const Dims& dims, int axis, std::int64_t value) {
  std::array<std::int64_t, Dims::kMaxRank + 1> values{};
  *std::copy_n(dims.begin(), axis, values.begin()) = value;
  std::copy(dims.begin() + axis, dims.end(), values.begin() + axis + 1);
  return Dims(std::span(values).first(dims.size() + 1));
}

}  // namespace

Dims::Dims(std::span<const std::int64_t> values) : size_(static_cast<int>(values.size())) {
  if (values.size() > kMaxRank) reject("Tensor: got {} axes; the limit is {}", values.size(), kMaxRank);
  std::copy(values.begin(), values.end(), values_.begin());
}

Tensor::Tensor(const void* data, DType dtype, const Dims& shape, Device device)
    : Tensor(data, dtype, shape, row_major_strides(shape), device) {}

Tensor::Tensor(const void* data, DType dtype, const Dims& shape, const Dims& strides, Device device)
    : data_(const_cast<void*>(data)), shape_(shape), strides_(strides), device_(device), dtype_(dtype) {
  if (shape.size() != strides.size()) {
    reject("Tensor: shape {} and strides {} differ in length", to_string(shape), to_string(strides));
  }
  constexpr std::int64_t kMaxElements = std::int64_t{1} << 59;  // Keeps byte counts in range.
  for (const std::int64_t size : shape) {
    if (size < 0) reject("Tensor: shape {} has a negative size", to_string(shape));
    if (__builtin_mul_overflow(element_count_, size, &element_count_) || element_count_ > kMaxElements) {
      reject("Tensor: shape {} has more than 2^59 elements", to_string(shape));
    }
  }
}

Tensor Tensor::transpose(int first, int second) const {
  first = checked_axis(first, rank());
  second = checked_axis(second, rank());
  Tensor result = *this;
  std::swap(result.shape_[first], result.shape_[second]);
  std::swap(result.strides_[first], result.strides_[second]);
  return result;
}

Tensor Tensor::slice(int axis, std::int64_t begin, std::int64_t end) const {
  axis = checked_axis(axis, rank());
  if (begin < 0 || begin > end || end > shape_[axis]) {
    reject("Tensor: {}:{} is not a range of axis {} of {}", begin, end, axis, to_string(shape_));
  }
  Dims shape = shape_;
  shape[axis] = end - begin;
  return {static_cast<std::byte*>(data_) + begin * strides_[axis] * size_of(dtype_), dtype_, shape, strides_, device_};
}

Tensor Tensor::select(int axis, std::int64_t index) const {
  axis = checked_axis(axis, rank());
  return {slice(axis, index, index + 1).data_, dtype_, without(shape_, axis), without(strides_, axis), device_};
}

Tensor Tensor::unsqueeze(int axis) const {
  axis = checked_axis(axis, rank() + 1);
  return {data_, dtype_, with(shape_, axis, 1), with(strides_, axis, 0), device_};
}

std::string to_string(Device device) {
  if (device.is_target()) return fmt::format("target:{}", device.gpu_index - Device::kFirstTarget);
  return device.is_gpu() ? fmt::format("gpu:{}", device.gpu_index) : "cpu";
}

std::string to_string(const Dims& dims) { return fmt::format("[{}]", fmt::join(dims.begin(), dims.end(), ", ")); }

std::string to_string(const Tensor& tensor) {
  return fmt::format("{} {} on {}", name_of(tensor.dtype()), to_string(tensor.shape()), to_string(tensor.device()));
}

}  // namespace warploom
