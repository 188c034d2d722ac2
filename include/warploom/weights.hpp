// Weights in fewer bytes: integers with a scale for each group, and 2:4 sparsity.
#pragma once

#include "warploom/quantize.hpp"

namespace warploom {

/// Unsigned codes of 4 or 8 bits for a weight [..., N, K]. Each `group` values of a row share a scale and a zero.
struct WeightFormat {
  int bits = 4;
  int group = 128;
};

/// The tensors to allocate, with no addresses. Scales have the type `dtype`.
WARPLOOM_API Factor<Tensor> weight_layout(const Dims& shape, DType dtype, WeightFormat format = {});
/// Rounds to the nearest of the codes that span each group's range.
WARPLOOM_API void quantize_weight(const Factor<Tensor>& out, const Tensor& weight, Stream stream = {});

/// `gptq` stores each zero less one, and `gptq_v2` as it is. `awq` is AutoAWQ's GEMM layout, and has 4 bits.
enum class Checkpoint : std::uint8_t { gptq, gptq_v2, awq };

/// Rearranges a checkpoint's tensors, and changes no value.
WARPLOOM_API void import_weight(const Factor<Tensor>& out, Checkpoint kind, const Tensor& qweight, const Tensor& qzeros,
                                const Tensor& scales, Stream stream = {});

/// Keeps the two largest of each four neighbours in a row, and sets the others to zero.
WARPLOOM_API Expr prune(const Expr& weight);
WARPLOOM_API void prune(const Tensor& out, const Tensor& weight, Stream stream = {});

/// A pruned weight [N, K] of float16, bfloat16 or int8. N and K are multiples of 32. On a GPU the bytes are
/// cuSPARSELt's, which may differ between its releases, so store the pruned matrix and not these.
struct SparseWeight {
  Tensor bytes;  ///< uint8 [sparse_weight_size]
  DType dtype;
  std::int64_t rows, columns;
};

WARPLOOM_API std::int64_t sparse_weight_size(const Tensor& weight);
/// Prunes `weight` and compresses it into `bytes`.
WARPLOOM_API SparseWeight sparsify(const Tensor& bytes, const Tensor& weight, Stream stream = {});
/// x [M, K] times the transpose of the weight. `out` has the type of `x`, or int32 for int8.
WARPLOOM_API void sparse_linear(const Tensor& out, const Tensor& x, const SparseWeight& weight, Stream stream = {});

}  // namespace warploom
