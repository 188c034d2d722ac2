// Operations over one to three axes of positions. Tensors are [batch, channel, positions...], and may have any strides.
// `Input` is `Tensor`, or `Expr` in a graph.
#pragma once

#include "warploom/matmul.hpp"

namespace warploom {

/// How a window moves. Each list has a value for each axis of positions, or one for all, or none for the usual.
struct Sliding {
  Dims stride{};  ///< Usually 1, and for pooling the window's size.
  Dims padding{};
  std::optional<Dims> padding_after{};  ///< Usually as much as before.
  Dims dilation{};
  bool channels_last = false;  ///< The input and the result are [batch, positions..., channel].
};

template <class Input>
struct BasicConvOptions {
  Sliding sliding{};
  int groups = 1;
  std::optional<Input> bias{};      ///< [filters]
  std::optional<Input> residual{};  ///< Like the result. It is added before the activation.
  std::optional<Activation> activation{};
  ProductOptions product{};
};
using ConvOptions = BasicConvOptions<Tensor>;

/// `weight` is [filters, channels / groups, window...], and is not flipped. In a graph its sizes are fixed.
/// The types are those of `linear`.
WARPLOOM_API Expr conv(const Expr& x, const Expr& weight, const BasicConvOptions<Expr>& options = {});
WARPLOOM_API void conv(const Tensor& out, const Tensor& x, const Tensor& weight, const ConvOptions& options = {},
                       Stream stream = {});
WARPLOOM_API Dims conv_shape(const Dims& x, const Dims& weight, const Sliding& sliding = {});

/// The gradients that are given are written. Each has the shape of its input.
struct LayerGradients {
  std::optional<Tensor> x{}, weight{}, bias{}, residual{};
};

/// `grad` is that of the result; the rest is as in the forward call.
WARPLOOM_API void conv_backward(const LayerGradients& gradients, const Tensor& grad, const Tensor& x,
                                const Tensor& weight, const ConvOptions& options = {}, Stream stream = {});

enum class Pooling : std::uint8_t { max, average, average_without_padding };

/// A window that holds only padding gives -inf for `max`, and otherwise zero.
WARPLOOM_API Expr pool(const Expr& x, Pooling mode, const Dims& window, const Sliding& sliding = {});
/// int32: the row-major position in its channel of each window's first largest value, or -1.
WARPLOOM_API Expr max_pool_indices(const Expr& x, const Dims& window, const Sliding& sliding = {});

struct PoolOptions {
  Sliding sliding{};
  std::optional<Tensor> indices{};  ///< A further result of `max`.
};
WARPLOOM_API void pool(const Tensor& out, const Tensor& x, Pooling mode, const Dims& window,
                       const PoolOptions& options = {}, Stream stream = {});
/// Of `max`, only the first largest value gets a gradient.
WARPLOOM_API void pool_backward(const Tensor& out, const Tensor& grad, const Tensor& x, Pooling mode,
                                const Dims& window, const Sliding& sliding = {}, Stream stream = {});

/// `linear` is bilinear over two axes. Corners are not aligned, as by PyTorch's default.
enum class Resampling : std::uint8_t { nearest, linear };

/// Each axis of positions grows by `up` / `down`.
WARPLOOM_API Expr resample(const Expr& x, Resampling mode, const Dims& up, const Dims& down = {},
                           bool channels_last = false);
/// To the sizes of `out`.
WARPLOOM_API void resample(const Tensor& out, const Tensor& x, Resampling mode, Stream stream = {});
WARPLOOM_API void resample_backward(const Tensor& out, const Tensor& grad, const Tensor& x, Resampling mode,
                                    Stream stream = {});

template <class Input>
struct BasicCausalConvOptions {
  std::optional<Input> bias{};  ///< [channel]
  std::optional<Activation> activation{};
  /// [batch, channel, width - 1]: what came before the first position. Zeros by default.
  std::optional<Input> state{};
  /// int32 [batch, position], for packed sequences: a position sees only those with its own number.
  std::optional<Input> sequence_ids{};
};
using CausalConvOptions = BasicCausalConvOptions<Tensor>;

/// Depthwise: `x` is [batch, channel, position] and `weight` [channel, width], whose last tap meets the current
/// position.
WARPLOOM_API Expr causal_conv1d(const Expr& x, const Expr& weight, const BasicCausalConvOptions<Expr>& options = {});
WARPLOOM_API void causal_conv1d(const Tensor& out, const Tensor& x, const Tensor& weight,
                                const CausalConvOptions& options = {}, Stream stream = {});
WARPLOOM_API void causal_conv1d_backward(const LayerGradients& gradients, const Tensor& grad, const Tensor& x,
                                         const Tensor& weight, const CausalConvOptions& options = {},
                                         Stream stream = {});
/// The same forward call, for decoding: `options.state` then moves on past these positions.
WARPLOOM_API void causal_conv1d_update(const Tensor& out, const Tensor& x, const Tensor& weight,
                                       const CausalConvOptions& options, Stream stream = {});

}  // namespace warploom
