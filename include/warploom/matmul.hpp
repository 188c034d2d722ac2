#pragma once

#include "warploom/activation.hpp"
#include "warploom/quantize.hpp"

namespace warploom {

struct ProductOptions {
  /// Of the result. By default the factors' floating type, int32 for unscaled int8, and otherwise bfloat16.
  /// Eager calls take it from their output.
  std::optional<DType> dtype{};
  bool tf32 = false;               ///< Lets float32 factors be rounded to 11 bits.
  bool fast_accumulation = false;  ///< Lets a sum of FP8 products keep only 14 bits.
  friend bool operator==(const ProductOptions&, const ProductOptions&) = default;
};

/// Which rows go to which expert. All are int32 on the factors' device.
template <class T>
struct Routing {
  /// [experts]: where each expert's rows end. Rows after the last give zeros.
  T ends;
  /// [rows]: an order of the slots 0 to rows - 1, sorted by expert. Row r is then read from row `gather[r] / top_k`.
  std::optional<T> gather{};
  /// [rows]: the same kind of order. Row r is then written to row `scatter[r]`.
  std::optional<T> scatter{};
  int top_k = 1;
};

/// x [..., M, K] times the transpose of weight [..., N, K]. Leading axes broadcast. Sums are in float32, or int32.
WARPLOOM_API Expr linear(const Factor<Expr>& x, const Factor<Expr>& weight, const ProductOptions& options = {});
/// As in NumPy.
WARPLOOM_API Expr matmul(const Expr& a, const Expr& b, const ProductOptions& options = {});
/// Of matrices with a last axis more, which holds the real and the imaginary part.
WARPLOOM_API Expr complex_matmul(const Expr& a, const Expr& b, const ProductOptions& options = {});
/// Each row of x [rows, K] times the transpose of its expert's matrix in weights [experts, N, K].
WARPLOOM_API Expr grouped_linear(const Factor<Expr>& x, const Factor<Expr>& weights, const Routing<Expr>& routing,
                                 const ProductOptions& options = {});
/// The gradient of those weights. An expert with no rows gets zeros.
WARPLOOM_API Expr grouped_weight_gradient(const Expr& grad, const Expr& x, const Routing<Expr>& routing,
                                          const ProductOptions& options = {});

struct MatmulOptions {
  ProductOptions product{};
  bool batch_invariant = false;  ///< A row's results have the same bits whatever the number of rows.
};

struct LinearOptions {
  std::optional<Tensor> bias{};
  std::optional<Activation> activation{};
  bool gated = false;                     ///< The activation of each row's first half, times its second half.
  std::optional<Tensor> residual{};       ///< Added last. It may be the output itself, which then accumulates.
  std::optional<Tensor> preactivation{};  ///< An output: what the activation took.
  ProductOptions product{};
  bool batch_invariant = false;
};

WARPLOOM_API void linear(const Destination& out, const Factor<Tensor>& x, const Factor<Tensor>& weight,
                         const LinearOptions& options = {}, Stream stream = {});
WARPLOOM_API void matmul(const Tensor& out, const Tensor& a, const Tensor& b, const MatmulOptions& options = {},
                         Stream stream = {});
WARPLOOM_API void complex_matmul(const Tensor& out, const Tensor& a, const Tensor& b, const MatmulOptions& options = {},
                                 Stream stream = {});
WARPLOOM_API void grouped_linear(const Destination& out, const Factor<Tensor>& x, const Factor<Tensor>& weights,
                                 const Routing<Tensor>& routing, const LinearOptions& options = {}, Stream stream = {});
WARPLOOM_API void grouped_weight_gradient(const Tensor& out, const Tensor& grad, const Tensor& x,
                                          const Routing<Tensor>& routing, const MatmulOptions& options = {},
                                          Stream stream = {});

}  // namespace warploom
