#pragma once

#include "support/support.hpp"

namespace warploom::test {

/// How a test tensor lies in its buffer.
struct Layout {
  std::vector<int> order{};  ///< Axes from the outermost in memory. Row-major if empty.
  int padding = 0;           ///< Spare elements after each run of the innermost axis.
  int offset = 0;            ///< Spare elements before and after everything.
  int reversed_axis = -1;
};

/// Where a call runs: on the GPU or the CPU in the tensors' own types, or on the CPU in float64.
enum class Side { device, host, exact };

/// A tensor inside a buffer that ends at its last element, unless the layout pads it. The rest is poison: NaN where
/// the type has one.
class Buffer {
 public:
  using Filler = std::function<double(const Dims& index)>;

  /// With no `filler`, the elements are poison too.
  Buffer(DType dtype, const Dims& shape, const Filler& filler = {}, const Layout& layout = {});

  /// Each copy is made on first use. A buffer serves only one of the two sides on the CPU.
  Tensor on(Side side);
  /// The elements on one side, in row-major order.
  std::vector<double> values(Side side);
  /// Fails if anything around the tensor changed on the GPU.
  testing::AssertionResult guards_intact() const;

 private:
  void for_each_element(const std::function<void(const Dims&, std::int64_t)>& visit) const;

  Dims shape_, strides_;
  std::int64_t start_ = 0;
  Array host_;
  std::optional<Array> device_, on_cpu_;
};

/// Compares rows of `width`: each error must be within `tolerance` times the larger of the row's norm and `floor`.
/// NaN and infinities must match exactly, and so must a row of zeros.
testing::AssertionResult rows_match(const std::vector<double>& got, const std::vector<double>& want, std::int64_t width,
                                    double tolerance, double floor);

}  // namespace warploom::test
