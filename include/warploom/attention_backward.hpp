#pragma once

#include "warploom/attention.hpp"

namespace warploom {

/// Where the gradients of attention's inputs go. Each has the shape and type of its input, and any strides. Those of
/// `q`, `k` and `v` have one type, which may be any that `out` may have.
struct AttentionGradients {
  Tensor q, k, v;
  std::optional<Tensor> bias{}, alibi_slopes{}, sinks{};
  /// For each of the tensors of `score_mod`, or for none.
  std::vector<std::optional<Tensor>> looked_up{};
  std::optional<Tensor> scales{};  ///< float32 [3]: these divide the gradients of `q`, `k` and `v` before rounding.
  /// float32 [4]: the largest magnitudes of those three, and of the gradient of the dot products.
  std::optional<Tensor> amax{};
};

/// The gradients of attention's results.
struct AttentionSeeds {
  AttentionSeeds(const Tensor& of_out, const std::optional<Tensor>& of_lse = {}) : out(of_out), lse(of_lse) {}

  Tensor out;
  std::optional<Tensor> lse;
  std::optional<Tensor> out_scales{};  ///< For an 8-bit `out`; see `q_scales`.
};

/// `out`, `q`, `k`, `v` and `options` are those of the forward call, which gave `lse`, or else `row_max` and `row_sum`.
/// Those two stay exact even where a bias pushes a whole row toward -inf. Padding gets zeros.
WARPLOOM_API void attention_backward(const AttentionGradients& gradients, const AttentionSeeds& seeds,
                                     const Tensor& out, const Tensor& q, const Tensor& k, const Tensor& v,
                                     const AttentionOptions& options, Stream stream = {});

/// See `AttentionPlan`.
class WARPLOOM_API AttentionBackwardPlan : public Plan {
 public:
  AttentionBackwardPlan(const AttentionGradients& gradients, const AttentionSeeds& seeds, const Tensor& out,
                        const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options,
                        const PlanOptions& choices = {});

  void run(const AttentionGradients& gradients, const AttentionSeeds& seeds, const Tensor& out, const Tensor& q,
           const Tensor& k, const Tensor& v, const AttentionOptions& options, Workspace workspace = {},
           Stream stream = {}) const;
};

}  // namespace warploom
