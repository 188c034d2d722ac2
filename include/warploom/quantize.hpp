#pragma once

#include <optional>
#include <span>

#include "warploom/expr.hpp"
#include "warploom/stream.hpp"

namespace warploom {

/// `e4m3`, `e5m2` and `int8` have float32 scales. MXFP8 has a power of two for each 32 values. NVFP4 has two 4-bit
/// values to a byte, the first in the low half, an E4M3 scale for each 16, and a float32 scale for the tensor. Its rows
/// have an even length.
enum class QuantizedFormat : std::uint8_t { e4m3, e5m2, int8, mxfp8, mxfp8_e5m2, nvfp4 };

/// What shares a scale. A block is 128 values of a row, or 32 in MXFP8 and 16 in NVFP4; a square is as many rows of
/// those. The usual one is the tensor for float32 scales, and otherwise the block. NVFP4 by row keeps its blocks, and
/// has a `tensor_scale` for each row.
enum class Granularity : std::uint8_t { usual, tensor, row, block, square };

/// For NVFP4: a block's largest value becomes 4 in place of 6, where that lowers this measure of its error.
enum class FourOverSix : std::uint8_t { off, absolute_error, squared_error };

struct Quantization {
  QuantizedFormat format = QuantizedFormat::e4m3;
  Granularity granularity = Granularity::usual;
  std::optional<bool> power_of_two{};  ///< Rounds float32 scales. By default, for FP8 blocks and squares.
  float min_amax = 0;                  ///< For float32 scales: a smaller largest magnitude counts as this.
  bool tiled_scales = true;            ///< MXFP8 and NVFP4 scales are padded and lie in tiles of 128 x 4.
  bool round_scales_up = false;        ///< NVFP4: no value clips, as in cuDNN.
  FourOverSix four_over_six = FourOverSix::off;
  /// NVFP4: the scale of the block with the largest value, up to 448. Zero is 448, or 256 with `four_over_six`.
  int largest_scale = 0;
};

/// A value is its code in `data`, times its entry of `scales`, times any `tensor_scale`. Scales and the transpose treat
/// the tensor as a matrix, whose columns are the last axis. `T` is `Tensor` or `Expr`.
template <class T>
struct Quantized {
  Quantization how;
  T data, scales;
  std::optional<T> tensor_scale{};  ///< NVFP4 has one.
  /// Rows and blocks of the transpose are quantised afresh.
  std::optional<T> transposed_data{}, transposed_scales{};
  std::optional<T> transposed_tensor_scale{};  ///< Differs from `tensor_scale` only for NVFP4 by row.
  std::optional<T> amax{};                     ///< float32 []: the largest magnitude before scaling.
  /// An input, for delayed scaling: one float32 that multiplies the values, in place of one derived from `amax`.
  std::optional<T> given_scale{};
  /// An input, for NVFP4: one int32. Values then round up or down at random, with no bias. Change it at each step.
  std::optional<T> seed{};
};

/// Two 4-bit codes to a byte of uint8, the first in the low half.
enum class Packing : std::uint8_t { none, uint4, int4, e2m1 };

/// How the codes and the scales of a `Factor` lie.
struct FactorFormat {
  Packing packing = Packing::none;
  /// What shares a scale and a zero. Zero is all. Blocks at the edges may be partial.
  int block_rows = 1, block_columns = 0;
  bool tiled_scales = false;  ///< As in `Quantization`.
  bool tensor_scale_per_row = false;
  friend bool operator==(const FactorFormat&, const FactorFormat&) = default;
};

WARPLOOM_API FactorFormat factor_format(const Quantization& how);

/// An operand of a product, which sums along its rows. A value is (code - zero) x scale x tensor scale.
/// A tensor or a `Quantized` converts to it.
template <class T>
struct Factor {
  Factor(const T& values) : data(values) {}
  Factor(const Quantized<T>& x) : Factor(x.data, factor_format(x.how), x.scales) { tensor_scale = x.tensor_scale; }
  Factor(const T& codes, const FactorFormat& how, const std::optional<T>& block_scales,
         const std::optional<T>& block_zeros = {})
      : data(codes), format(how), scales(block_scales), zeros(block_zeros) {}

  T data;
  FactorFormat format{};
  /// One for each block of each matrix. With just two axes, they treat all leading axes of `data` as rows.
  std::optional<T> scales{};
  std::optional<T> zeros{};         ///< uint8, shaped like the scales. Without them the zero is 8 for `uint4`, else 0.
  std::optional<T> tensor_scale{};  ///< One float32, or [rows, 1] with all leading axes of `data` as rows.
};

/// Every part that can exist is filled in. Those that no output uses cost nothing.
WARPLOOM_API Quantized<Expr> quantize(const Expr& x, const Quantization& how = {},
                                      const std::optional<Expr>& given_scale = {},
                                      const std::optional<Expr>& seed = {});
WARPLOOM_API Expr dequantize(const Quantized<Expr>& x);
WARPLOOM_API Expr values_of(const Factor<Expr>& x);
/// Rotates each 16 values of a row, which spreads outliers and keeps dot products. Rows are whole multiples of 16.
WARPLOOM_API Expr hadamard_rotate(const Expr& x);

/// The types and shapes that a caller must allocate, as tensors with no address.
WARPLOOM_API Quantized<Tensor> quantized_layout(const Dims& shape, const Quantization& how);

/// Where an operation's result goes: to a tensor, or quantised. The optional parts that are given are written too.
struct Destination {
  Destination(const Tensor& tensor, const Tensor* sums = nullptr) : plain(&tensor), column_sums(sums) {}
  Destination(const Quantized<Tensor>& parts, const Tensor* sums = nullptr) : quantized(&parts), column_sums(sums) {}

  const Tensor* plain = nullptr;
  const Quantized<Tensor>* quantized = nullptr;
  const Tensor* column_sums;  ///< Over all axes but the last, before rounding: the gradient of a bias.
};

/// To a plain tensor, this is a cast.
WARPLOOM_API void quantize(const Destination& out, const Tensor& x, Stream stream = {});
/// In one launch, or a few. All are quantised alike, and have the same types and optional parts.
WARPLOOM_API void quantize_many(std::span<const Quantized<Tensor>> outs, std::span<const Tensor> tensors,
                                Stream stream = {});
WARPLOOM_API void hadamard_rotate(const Destination& out, const Tensor& x, Stream stream = {});
WARPLOOM_API void dequantize(const Tensor& out, const Quantized<Tensor>& x, Stream stream = {});

struct TransposeOptions {
  std::optional<Tensor> column_sums{};  ///< Of `x` times `scale`.
  std::optional<Tensor> scale{};        ///< One float32, for FP8 codes.
};
/// Exchanges the last two axes.
WARPLOOM_API void transpose(const Tensor& out, const Tensor& x, const TransposeOptions& options = {},
                            Stream stream = {});

/// The float32 state of delayed scaling, for one tensor or for many at once.
struct ScalingState {
  Tensor history;  ///< [..., length]: past values of amax, the newest first.
  Tensor scale;    ///< [...]
};

struct DelayedScalingOptions {
  QuantizedFormat format = QuantizedFormat::e4m3;
  int margin = 0;            ///< Each unit halves the scale.
  bool most_recent = false;  ///< Uses the newest amax, not the largest of the history.
};

/// Adds `amax` to the history and derives the scale. If the amax in use is zero or not finite, the scale stays.
/// `updated` needs memory of its own.
WARPLOOM_API void update_scaling(const ScalingState& updated, const ScalingState& state, const Tensor& amax,
                                 const DelayedScalingOptions& options = {}, Stream stream = {});

}  // namespace warploom
