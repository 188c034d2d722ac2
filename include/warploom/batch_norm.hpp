// Batch norm of [batch, channel, positions...], with any strides. Parameters and statistics are [channel], and
// arithmetic is in float32.
#pragma once

#include "warploom/conv.hpp"

namespace warploom {

/// `Input` is `Tensor`, or `Expr` in a graph.
template <class Input>
struct BasicBatchNormOptions {
  std::optional<Input> weight{}, bias{};
  /// Training normalises by the batch's statistics, and eager calls move these toward them. Inference reads these.
  std::optional<Input> running_mean{}, running_variance{};
  bool training = false;
  double eps = 1e-5;
  double momentum = 0.1;            ///< The batch's share. Its variance is made unbiased first.
  std::optional<Input> residual{};  ///< Added before the activation.
  std::optional<Activation> activation{};
  /// float32, for eager calls: the batch's mean and 1 / sqrt(variance + eps). Training writes them, and they save the
  /// backward call a pass.
  std::optional<Input> mean{}, rstd{};
};
using BatchNormOptions = BasicBatchNormOptions<Tensor>;

/// With `channels_last`, `x` is [batch, positions..., channel].
WARPLOOM_API Expr batch_norm(const Expr& x, const BasicBatchNormOptions<Expr>& options, bool channels_last = false);
WARPLOOM_API void batch_norm(const Tensor& out, const Tensor& x, const BatchNormOptions& options, Stream stream = {});
/// `grad` is that of the result; the rest is as in the forward call.
WARPLOOM_API void batch_norm_backward(const LayerGradients& gradients, const Tensor& grad, const Tensor& x,
                                      const BatchNormOptions& options, Stream stream = {});

/// From each channel's sum and sum of squares over `count` elements, as a convolution's graph or several GPUs give
/// them, to the `scale` and `shift` that normalise it. It writes the statistics that `options` has, as training does.
WARPLOOM_API void batch_norm_finalize(const Tensor& scale, const Tensor& shift, const Tensor& sum,
                                      const Tensor& sum_of_squares, std::int64_t count, const BatchNormOptions& options,
                                      Stream stream = {});

}  // namespace warploom
