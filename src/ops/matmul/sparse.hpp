// 2:4 sparsity on a GPU, through cuSPARSELt.
#pragma once

#include "warploom/weights.hpp"

namespace warploom::matmul_ops {

/// cuSPARSELt takes row-major tensors at multiples of 16 bytes, whose rows are a multiple of this.
inline constexpr int kSparseRows = 16;

std::int64_t compressed_size(const SparseWeight& weight, Device device);
void compress(const SparseWeight& weight, const Tensor& pruned, Stream stream);
void multiply_sparse(const Tensor& out, const Tensor& x, const SparseWeight& weight, Stream stream);

}  // namespace warploom::matmul_ops
