#pragma once

#include "warploom/attention.hpp"
#include "warploom/kv_cache.hpp"
#include "warploom/rope.hpp"

namespace warploom {

/// The options shared with `AttentionOptions` mean the same here.
struct PagedAttentionOptions {
  /// This call's keys and values, one for each query. They are stored at the end of each sequence before it is read.
  std::optional<Tensor> k{}, v{};
  std::optional<Tensor> q_lengths{}, cu_seqlens_q{};

  /// Steps on the new tokens, in this order.
  std::optional<Tensor> q_bias{}, k_bias{}, v_bias{};  ///< [head, channel], of q's type.
  std::optional<Rope> rope{};
  int logn_length = 0;  ///< A query at a position p past this is scaled by log(p) / log(logn_length).
  /// int32 [batch]. Positions before these are in pages that others share, and are not written.
  std::optional<Tensor> read_only_lengths{};

  bool causal = true;
  std::optional<double> scale{};
  Window window{};
  Alignment alignment = Alignment::bottom_right;
  std::optional<double> softcap{};
  std::optional<Tensor> alibi_slopes{}, sinks{}, lse{};
  std::optional<ScoreMod> score_mod{};  ///< To rules, a query's index is its position in the sequence.
  std::optional<MaskMod> mask_mod{};
  bool batch_invariant = false;
};

/// Attention of each sequence's last queries over its cached keys: decode, chunked prefill, or a mix.
///
/// `q` is [batch, position, head, channel], or [token, head, channel] with `cu_seqlens_q`. `kv_lengths` is int32
/// [batch] and counts this call's tokens too. A sequence of length zero is skipped, and gives zeros.
WARPLOOM_API void paged_attention(const Tensor& out, const Tensor& q, const KVCache& cache, const PageTable& page_table,
                                  const Tensor& kv_lengths, const PagedAttentionOptions& options = {},
                                  Stream stream = {});

WARPLOOM_API AttentionShapes attention_shapes(const Tensor& q, const KVCache& cache);

/// See `AttentionPlan`.
class WARPLOOM_API PagedAttentionPlan : public Plan {
 public:
  PagedAttentionPlan(const Tensor& out, const Tensor& q, const KVCache& cache, const PageTable& page_table,
                     const Tensor& kv_lengths, const PagedAttentionOptions& options = {},
                     const PlanOptions& choices = {});

  void run(const Tensor& out, const Tensor& q, const KVCache& cache, const PageTable& page_table,
           const Tensor& kv_lengths, const PagedAttentionOptions& options = {}, Workspace workspace = {},
           Stream stream = {}) const;
};

}  // namespace warploom
