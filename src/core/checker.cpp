#include "core/checker.hpp"

#include <algorithm>
#include <cstdlib>
#include <set>

namespace warploom {
namespace {

std::intptr_t address_of(const Tensor& tensor) { return reinterpret_cast<std::intptr_t>(tensor.data()); }

/// The bytes from a tensor's lowest element to the end of its highest.
struct Extent {
  explicit Extent(const Tensor& tensor) : begin(address_of(tensor)), end(begin + size_of(tensor.dtype())) {
    for (int axis = 0; axis < tensor.rank(); ++axis) {
      const std::int64_t reach = (tensor.size(axis) - 1) * tensor.stride(axis) * size_of(tensor.dtype());
      (reach < 0 ? begin : end) += reach;
    }
    full = end - begin == tensor.element_count() * size_of(tensor.dtype());
  }

  /// Whether the other's first or last byte is one of this tensor's.
  bool holds(const Extent& other) const {
    return full && ((other.begin >= begin && other.begin < end) || (other.end > begin && other.end <= end));
  }

  std::intptr_t begin, end;
  bool full;
};

/// Each axis must step past everything that the axes with smaller strides reach.
bool may_overlap_itself(const Tensor& tensor) {
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    if (tensor.size(axis) == 1) continue;
    const std::int64_t step = std::abs(tensor.stride(axis));
    std::int64_t reach = 0;
    for (int other = 0; other < tensor.rank(); ++other) {
      const std::int64_t other_step = std::abs(tensor.stride(other));
      if (other != axis && other_step <= step) reach += (tensor.size(other) - 1) * other_step;
    }
    if (step <= reach) return true;
  }
  return false;
}

}  // namespace

void Checker::input(std::string_view name, const Tensor& tensor, std::initializer_list<DType> types) const {
  if (tensor.device() != device_) expected(name, tensor, "it on {}, with the other tensors", to_string(device_));
  if (std::find(types.begin(), types.end(), tensor.dtype()) == types.end()) {
    std::set<std::string_view> names;
    for (const DType type : types) names.insert(name_of(type));
    expected(name, tensor, "{}", fmt::join(names, " or "));
  }
  if (tensor.element_count() == 0) return;
  if (tensor.data() == nullptr && !planning_) refuse("{} has a null address", name);
  if ((address_of(tensor) & (size_of(tensor.dtype()) - 1)) != 0) {
    refuse("{} starts at {}; expected a multiple of its element size", name, tensor.data());
  }
}

void Checker::input(std::string_view name, const Tensor& tensor, std::initializer_list<DType> types,
                    const Dims& shape) const {
  input(name, tensor, types);
  if (tensor.shape() != shape) expected(name, tensor, "shape {}", to_string(shape));
}

void Checker::output(std::string_view name, const Tensor& tensor, DType type, const Dims& shape) const {
  input(name, tensor, {type}, shape);
  if (tensor.element_count() != 0 && may_overlap_itself(tensor)) {
    refuse("{} has shape {} and strides {}; expected an output whose elements do not overlap", name, to_string(shape),
           to_string(tensor.strides()));
  }
}

void Checker::outputs_apart(std::initializer_list<Named> outputs, std::initializer_list<Named> inputs) const {
  if (planning_) return;
  const auto absent = [](const Named& named) { return named.tensor == nullptr || named.tensor->element_count() == 0; };
  for (const Named& output : outputs) {
    if (absent(output)) continue;
    const Extent written(*output.tensor);
    const auto compare = [&](const Named& other) {
      if (absent(other)) return;
      const Extent extent(*other.tensor);
      if (written.end <= extent.begin || extent.end <= written.begin) return;
      if (written.holds(extent) || extent.holds(written) || output.tensor->data() == other.tensor->data()) {
        refuse("{} overlaps {}; expected an output with memory of its own", output.name, other.name);
      }
    };
    std::for_each(outputs.begin(), &output, compare);
    std::for_each(inputs.begin(), inputs.end(), compare);
  }
}

Tensor Checker::broadcast(std::string_view name, const Tensor& tensor, const Dims& shape) const {
  const int missing = shape.size() - tensor.rank();
  bool fits = missing >= 0;
  Dims strides = shape;
  for (int axis = 0; fits && axis < shape.size(); ++axis) {
    const std::int64_t size = axis < missing ? 1 : tensor.size(axis - missing);
    fits = size == 1 || size == shape[axis];
    strides[axis] = size == 1 ? 0 : tensor.stride(axis - missing);
  }
  if (!fits) expected(name, tensor, "a shape that broadcasts to {}", to_string(shape));
  return {tensor.data(), tensor.dtype(), shape, strides, tensor.device()};
}

std::pair<std::intptr_t, std::intptr_t> byte_range(const Tensor& tensor) {
  const Extent extent(tensor);
  return {extent.begin, extent.end};
}

bool has_aligned_rows(const Tensor& tensor, int bytes) {
  std::int64_t bits = address_of(tensor);
  for (int axis = 0; axis + 1 < tensor.rank(); ++axis) {
    if (tensor.size(axis) > 1) bits |= tensor.stride(axis) * size_of(tensor.dtype());
  }
  return (bits & (bytes - 1)) == 0 && (tensor.stride(-1) == 1 || tensor.size(-1) == 1);
}

}  // namespace warploom
