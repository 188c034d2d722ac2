// Norms over the last axis. Arithmetic is in float32, and the types of the tensors may differ.
//
// `weight` and `bias` broadcast to `x`: [width] is the usual case, and [batch, 1, width] gives adaptive norm.
#pragma once

#include <utility>

#include "warploom/quantize.hpp"

namespace warploom {

WARPLOOM_API Expr layer_norm(const Expr& x, const std::optional<Expr>& weight, const std::optional<Expr>& bias,
                             const Expr& eps = 1e-5);
WARPLOOM_API Expr rms_norm(const Expr& x, const std::optional<Expr>& weight, const Expr& eps = 1e-6);

struct NormOptions {
  std::optional<double> eps{};  ///< 1e-5 for layer norm and 1e-6 for RMS norm.
  bool zero_centered = false;   ///< The factor is 1 + weight.
  /// What is normalised is `x + residual`, rounded to the residual's type. `sum` gets that, and may be `residual`
  /// itself.
  std::optional<Tensor> residual{}, sum{};
  std::optional<std::pair<double, double>> clamp{};
  std::optional<Tensor> clamp_mask{};    ///< As `pack_bits` gives it: set where the result lay strictly inside.
  std::optional<Tensor> mean{}, rstd{};  ///< float32, with the shape of `x` but for a last size of one.
  bool batch_invariant = false;
};

WARPLOOM_API void layer_norm(const Destination& out, const Tensor& x, const std::optional<Tensor>& weight,
                             const std::optional<Tensor>& bias, const NormOptions& options = {}, Stream stream = {});
WARPLOOM_API void rms_norm(const Destination& out, const Tensor& x, const std::optional<Tensor>& weight,
                           const std::optional<Tensor>& bias = {}, const NormOptions& options = {}, Stream stream = {});

/// What the forward call read or wrote.
struct NormState {
  Tensor x;  ///< With a residual, this is `sum`.
  std::optional<Tensor> weight{};
  std::optional<Tensor> mean{};  ///< RMS norm has none.
  Tensor rstd;
  std::optional<Tensor> clamp_mask{};
  bool zero_centered = false, batch_invariant = false;
};

struct NormGradients {
  Tensor x;
  std::optional<Tensor> weight{}, bias{};  ///< Both shaped like the weight, or [width] if there is none.
};

/// For layer norm and RMS norm. `sum_grad` is the gradient of `sum`, and is added to that of `x`.
WARPLOOM_API void norm_backward(const NormGradients& out, const Tensor& grad, const NormState& state,
                                const std::optional<Tensor>& sum_grad = {}, Stream stream = {});

}  // namespace warploom
