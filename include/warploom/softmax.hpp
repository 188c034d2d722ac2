#pragma once

#include <optional>

#include "warploom/expr.hpp"
#include "warploom/stream.hpp"

namespace warploom {

/// `Input` is `Tensor`, or `Expr` in a graph.
template <class Input>
struct BasicSoftmaxOptions {
  double scale = 1;
  std::optional<Input> mask{};  ///< Boolean, true keeps; broadcasts to `x`.
  bool causal = false;          ///< Over the last two axes, aligned bottom-right.
  bool log = false;
  bool batch_invariant = false;  ///< A graph has this among its own options.
};

using SoftmaxOptions = BasicSoftmaxOptions<Tensor>;

/// softmax(scale * x) over the last axis. A row with nothing kept gives zeros, or with `log` -inf.
WARPLOOM_API Expr softmax(const Expr& x, const BasicSoftmaxOptions<Expr>& options = {});
WARPLOOM_API void softmax(const Tensor& out, const Tensor& x, const SoftmaxOptions& options = {}, Stream stream = {});

/// The gradient of `x`, from the forward call's result `y` and its options.
WARPLOOM_API void softmax_backward(const Tensor& out, const Tensor& grad, const Tensor& y,
                                   const SoftmaxOptions& options = {}, Stream stream = {});

}  // namespace warploom
