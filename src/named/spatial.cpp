#include "named/spatial.hpp"

#include <numeric>

#include "core/fail.hpp"

namespace warploom::named {
namespace {

constexpr std::int64_t kLargest = 1 << 20;

Expr with_axis_moved(const Expr& x, bool is_forward) {
  std::vector<int> order(x.rank());
  std::iota(order.begin(), order.end(), 0);
  std::rotate(order.begin() + 1, is_forward ? order.end() - 1 : order.begin() + 2, order.end());
  return permute(x, order);
}

}  // namespace

Expr channels_second(const Expr& x, bool is_last) { return is_last && x.rank() > 2 ? with_axis_moved(x, true) : x; }
Expr channels_as_given(const Expr& x, bool is_last) { return is_last && x.rank() > 2 ? with_axis_moved(x, false) : x; }

int position_axes(std::string_view operation, int rank) {
  if (rank < 3 || rank > 5)
    reject("{}: x has {} axes; expected a batch, channels and one to three of positions", operation, rank);
  return rank - 2;
}

std::int64_t value_along(const Dims& list, const char* name, int axis, int axes, std::int64_t usual,
                         std::int64_t least) {
  const std::int64_t value = list.size() == 0 ? usual : list[list.size() == axes ? axis : 0];
  if ((list.size() > 1 && list.size() != axes) || value < least || value > kLargest)
    reject("{} is {}; expected 1 or {} values from {} to {}", name, to_string(list), axes, least, kLargest);
  return value;
}

Slides slides_of(const Dims& window, const Sliding& sliding, int axes, bool strides_by_window) {
  Slides slides;
  std::int64_t taps = 1;
  for (int axis = 0; axis < axes; ++axis) {
    const std::int64_t size = value_along(window, "the window", axis, axes, 0, 1);
    const Slide& slide = slides.emplace_back(
        Slide{size, value_along(sliding.stride, "stride", axis, axes, strides_by_window ? size : 1, 1),
              value_along(sliding.dilation, "dilation", axis, axes, 1, 1),
              value_along(sliding.padding, "padding", axis, axes, 0, 0),
              value_along(sliding.padding_after.value_or(sliding.padding), "padding_after", axis, axes, 0, 0)});
    taps *= size;
    if (taps > kLargest || slide.span() > kLargest)
      reject("the window is {}; the limit is {} taps, and as many positions along an axis", to_string(window),
             kLargest);
  }
  return slides;
}

Expr along_channels(const Expr& values, const char* name, const Expr& like, int axis) {
  Indices shape(like.rank(), 1);
  shape[axis] = shape_of(like)[axis];
  return reshape_to(with_shape(values, name, {shape[axis]}), shape);
}

Expr finished(Expr x, int channel_axis, const std::optional<Expr>& bias, const std::optional<Expr>& residual,
              std::optional<Activation> activation) {
  const DType dtype = x.dtype();
  if (bias) x = x + along_channels(*bias, "bias", x, channel_axis);
  if (residual) x = x + with_shape(*residual, "residual", shape_of(x));
  if (activation) x = activate(x, *activation);
  return is_floating(dtype) ? retype(x, dtype) : x;
}

const SpatialRequest& spatial_of(const Given& given) {
  if (!given.request.spatial) reject("its sizes are missing");
  return *given.request.spatial;
}

void run_backward(Call& call, const LayerGradients& gradients, const Tensor& grad, Stream stream) {
  if (!gradients.x && !gradients.weight && !gradients.bias && !gradients.residual) return;
  call.in("output_grad", grad)
      .out("grad_x", gradients.x)
      .out("grad_weight", gradients.weight)
      .out("grad_bias", gradients.bias)
      .out("grad_residual", gradients.residual)
      .run(stream);
}

}  // namespace warploom::named
