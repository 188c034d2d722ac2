#pragma once

#include "warploom/quantize.hpp"

namespace warploom {

enum class Activation : std::uint8_t { gelu, gelu_tanh, silu, relu };

struct ActivationOptions {
  bool gated = false;  ///< The activation of each row's first half, times its second half: GEGLU, SwiGLU or ReGLU.
  std::optional<Tensor> bias{};  ///< Added to `x` first.
};

WARPLOOM_API Expr activate(const Expr& x, Activation kind, bool gated = false);
WARPLOOM_API void activate(const Destination& out, const Tensor& x, Activation kind,
                           const ActivationOptions& options = {}, Stream stream = {});
/// The gradient of `x`. Its column sums are that of the bias.
WARPLOOM_API void activate_backward(const Destination& out, const Tensor& grad, const Tensor& x, Activation kind,
                                    const ActivationOptions& options = {}, Stream stream = {});

inline void gelu(const Destination& out, const Tensor& x, Stream stream = {}) {
  activate(out, x, Activation::gelu, {}, stream);
}

}  // namespace warploom
