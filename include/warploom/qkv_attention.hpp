#pragma once

#include "warploom/attention.hpp"

namespace warploom {

/// Self-attention over one tensor that holds Q, K and V, in the layouts of TensorRT's BERT plugin. None is copied.
///
///     qkv                                      out
///     [position, batch, head, 3, channel]      [position, batch, head, channel]
///     [token, head, 3, channel]                [token, head, channel]
///     [3 x heads x channels / 32, token, 32]   [heads x channels / 32, token, 32]
///
/// The last is interleaved: it is 8-bit, its channels run over Q, K and V and within those over heads, and only it
/// needs `heads`. The keys' offsets and the scales of K and V are the queries', unless they are given.
WARPLOOM_API void qkv_attention(const Tensor& out, const Tensor& qkv, int heads, const AttentionOptions& options = {},
                                Stream stream = {});

WARPLOOM_API Dims qkv_attention_shape(const Tensor& qkv);

/// See `AttentionPlan`.
class WARPLOOM_API QkvAttentionPlan : public Plan {
 public:
  QkvAttentionPlan(const Tensor& out, const Tensor& qkv, int heads, const AttentionOptions& options = {},
                   const PlanOptions& choices = {});

  void run(const Tensor& out, const Tensor& qkv, int heads, const AttentionOptions& options = {},
           Workspace workspace = {}, Stream stream = {}) const;
};

}  // namespace warploom
