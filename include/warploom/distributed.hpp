// Operations across ranks. With n ranks, [M, ...] is a rank's part of the rows and [n M, ...] is all of them, in order.
#pragma once

#include "warploom/attention_backward.hpp"
#include "warploom/batch_norm.hpp"
#include "warploom/communicator.hpp"
#include "warploom/paged_attention.hpp"

namespace warploom {

/// out [n M, N] is `linear` of every rank's x [M, K]. A quantised `x` travels as its codes and scales.
/// The weight is this rank's own, and N may differ between ranks. A residual or a preactivation is like `out`.
WARPLOOM_API void all_gather_linear(const Communicator& ranks, const Tensor& out, const Factor<Tensor>& x,
                                    const Factor<Tensor>& weight, const LinearOptions& options = {},
                                    Stream stream = {});

struct ReducedLinearOptions {
  std::optional<Tensor> bias{};      ///< Added once; every rank has all of it.
  std::optional<Tensor> residual{};  ///< Like `out`.
  ProductOptions product{};
  bool fp8_payload = false;  ///< For `linear_reduce_scatter`: products travel as E4M3, with a scale for each row.
};

/// out [M, N] is this rank's rows of the sum over ranks of `linear` of x [n M, K]. K may differ between ranks.
WARPLOOM_API void linear_reduce_scatter(const Communicator& ranks, const Tensor& out, const Factor<Tensor>& x,
                                        const Factor<Tensor>& weight, const ReducedLinearOptions& options = {},
                                        Stream stream = {});
/// The same, but every rank gets all the rows. `out` is row-major.
WARPLOOM_API void linear_all_reduce(const Communicator& ranks, const Tensor& out, const Factor<Tensor>& x,
                                    const Factor<Tensor>& weight, const ReducedLinearOptions& options = {},
                                    Stream stream = {});

/// The gradients of `x`, the weight and the bias. `grad` is that of the result, before any activation. This gathers `x`
/// again, so that no rank keeps all of it.
WARPLOOM_API void all_gather_linear_backward(const Communicator& ranks, const LayerGradients& gradients,
                                             const Tensor& grad, const Tensor& x, const Tensor& weight,
                                             Stream stream = {});
/// Every rank gets the whole gradient of the bias.
WARPLOOM_API void linear_reduce_scatter_backward(const Communicator& ranks, const LayerGradients& gradients,
                                                 const Tensor& grad, const Tensor& x, const Tensor& weight,
                                                 Stream stream = {});

/// Each rank has attended to its own keys with the same queries. All get the result over all keys, with the same bits.
/// For decode, give `paged_attention` this rank's pages and lengths. `merged` may be `own`.
WARPLOOM_API void merge_attention(const Communicator& ranks, const AttentionState& merged, const AttentionState& own,
                                  Stream stream = {});

struct RingOptions {
  /// Of 2 n equal runs of positions, rank r then holds runs r and 2 n - 1 - r, which gives all ranks equal work.
  bool causal = false;
  std::optional<double> scale{}, softcap{};
  bool deterministic = false;
};

/// Self-attention over a sequence that is split between ranks. Tensors are [batch, position, head, channel].
WARPLOOM_API void ring_attention(const Communicator& ranks, const AttentionState& result, const Tensor& q,
                                 const Tensor& k, const Tensor& v, const RingOptions& options = {}, Stream stream = {});
WARPLOOM_API void ring_attention_backward(const Communicator& ranks, const Tensor& grad_q, const Tensor& grad_k,
                                          const Tensor& grad_v, const Tensor& grad, const AttentionState& result,
                                          const Tensor& q, const Tensor& k, const Tensor& v,
                                          const RingOptions& options = {}, Stream stream = {});

/// Training with the statistics of all ranks, whose batches and positions may differ, or be empty. It needs
/// `options.mean` and `options.rstd`.
WARPLOOM_API void batch_norm(const Communicator& ranks, const Tensor& out, const Tensor& x,
                             const BatchNormOptions& options, Stream stream = {});
/// The gradients of the weight and the bias are this rank's share, as data parallelism expects.
WARPLOOM_API void batch_norm_backward(const Communicator& ranks, const LayerGradients& gradients, const Tensor& grad,
                                      const Tensor& x, const BatchNormOptions& options, Stream stream = {});

}  // namespace warploom
