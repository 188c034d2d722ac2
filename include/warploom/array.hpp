#pragma once

#include <memory>
#include <span>
#include <vector>

#include "warploom/export.hpp"
#include "warploom/tensor.hpp"

namespace warploom {

/// A row-major tensor that owns its memory, for programs that have no allocator of their own. Copies share the memory.
/// Unlike operations, these calls wait for the whole device.
class WARPLOOM_API Array : public Tensor {
 public:
  Array() = default;
  /// The elements are not initialised.
  Array(DType dtype, const Dims& shape, Device device = cpu);
  /// Rounds `values` to `dtype`.
  Array(DType dtype, const Dims& shape, std::span<const double> values, Device device = cpu);

  /// A copy on any device.
  Array to(Device device) const;
  /// Every element, in row-major order.
  std::vector<double> values() const;

 private:
  std::shared_ptr<void> memory_;
};

}  // namespace warploom
