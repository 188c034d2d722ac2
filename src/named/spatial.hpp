// What the operations over positions share.
#pragma once

#include "expr/windows.hpp"
#include "named/recipes.hpp"

namespace warploom::named {

/// Formulas take channels second. These two move the axis there and back, if `is_last`.
Expr channels_second(const Expr& x, bool is_last);
Expr channels_as_given(const Expr& x, bool is_last);

/// Checks that `x` has one to three axes of positions, and gives their number.
int position_axes(std::string_view operation, int rank);
/// One of a list's values, which are checked to be at least `least`.
std::int64_t value_along(const Dims& list, const char* name, int axis, int axes, std::int64_t usual,
                         std::int64_t least);
Slides slides_of(const Dims& window, const Sliding& sliding, int axes, bool strides_by_window = false);

/// A vector of channels, which broadcasts along `axis` of `like`.
Expr along_channels(const Expr& values, const char* name, const Expr& like, int axis);
/// Adds what is given, and then applies the activation. The type stays.
Expr finished(Expr x, int channel_axis, const std::optional<Expr>& bias, const std::optional<Expr>& residual,
              std::optional<Activation> activation);

/// A request's variant is zero, or one more than its activation.
inline int variant_of(std::optional<Activation> activation) {
  return activation ? 1 + static_cast<int>(*activation) : 0;
}
inline std::optional<Activation> activation_of(const Request& request) {
  return request.variant == 0 ? std::nullopt : std::optional(static_cast<Activation>(request.variant - 1));
}
const SpatialRequest& spatial_of(const Given& given);

/// Runs the gradients of `call`, which has its inputs.
void run_backward(Call& call, const LayerGradients& gradients, const Tensor& grad, Stream stream);

}  // namespace warploom::named
