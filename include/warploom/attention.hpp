#pragma once

#include <cstdint>
#include <optional>

#include "warploom/attention_rules.hpp"
#include "warploom/export.hpp"
#include "warploom/plan.hpp"
#include "warploom/stream.hpp"
#include "warploom/tensor.hpp"

namespace warploom {

/// Which corner of the score matrix the diagonal passes through when query and key lengths differ.
enum class Alignment { bottom_right, top_left };

/// How many keys a query sees before and after the diagonal. No value means no limit.
struct Window {
  std::optional<std::int64_t> left{}, right{};
};

/// All options combine. Scores are scaled, capped, given bias and ALiBi, passed to `score_mod` and masked, in that
/// order. `Input` is `Tensor`, or `Expr` in a graph.
template <class Input>
struct BasicAttentionOptions {
  bool causal = false;
  std::optional<double> scale{};  ///< 1/sqrt(channels) by default.
  Window window{};
  Alignment alignment = Alignment::bottom_right;

  std::optional<Input> bias{};          ///< float32 or q's type; broadcasts to [batch, head, query, key].
  std::optional<Input> mask{};          ///< boolean, true keeps; broadcasts like `bias`.
  std::optional<double> softcap{};      ///< A score s becomes softcap * tanh(s / softcap).
  std::optional<Input> alibi_slopes{};  ///< [head] or [batch, head]; adds -slope * |distance from the diagonal|.
  std::optional<Input> sinks{};         ///< [head]; a logit, not scaled, that joins the softmax and has no value.

  std::optional<ScoreMod> score_mod{};
  std::optional<MaskMod> mask_mod{};
  /// uint8 `BlockState`s, or boolean; broadcasts to [batch, head, query block, key block]. See `block_mask`.
  std::optional<Input> block_mask{};

  double dropout = 0;  ///< The chance that a weight becomes zero. The others are divided by 1 - dropout.
  std::optional<Input> dropout_seed{};  ///< One int32 or int64, which with a weight's place decides its fate.
  std::optional<Input> dropout_mask{};  ///< In place of a seed: boolean, true keeps; broadcasts like `bias`.

  std::optional<Input> q_lengths{};     ///< int32 [batch]. Rows past a length give zeros.
  std::optional<Input> kv_lengths{};    ///< int32 [batch]. Keys past a length may hold anything.
  std::optional<Input> cu_seqlens_q{};  ///< int32 [batch + 1], the running total of query lengths.
  std::optional<Input> cu_seqlens_k{};  ///< The same for keys.

  /// Further results, each float32 [batch, head, query], or [head, token] for packed queries.
  std::optional<Input> lse{};      ///< The natural logarithm of the softmax's denominator.
  std::optional<Input> row_max{};  ///< The largest score.
  std::optional<Input> row_sum{};  ///< The sum of exp(score - row_max).

  /// For int8 or FP8 inputs, whose values are their codes times these. Each is float32 or E8M0, and has the axes of its
  /// input, or the last few. An axis has one scale, or one for each block of a power of two of places.
  std::optional<Input> q_scales{}, k_scales{}, v_scales{};
  bool tiled_scales = false;  ///< The three are MXFP8's, as `quantize` lays them out in tiles.
  /// int8 or e4m3: lets 16-bit inputs be quantised to that, in blocks, where 8-bit products can run.
  std::optional<DType> quantize{};
  std::optional<Input> out_scale{};  ///< One float32, which divides the result before it is rounded to `out`.
  std::optional<Input> amax{};       ///< float32 [2]: the largest magnitudes of that result, and of the weights.

  bool batch_invariant = false;  ///< A sequence's result has the same bits in any batch, at some cost in speed.
  bool deterministic = false;    ///< Gradients, too, have the same bits on every run. `batch_invariant` implies it.
};

using AttentionOptions = BasicAttentionOptions<Tensor>;

/// out = softmax(scale * q k^T) v.
///
/// Tensors are [batch, position, head, channel], or [token, head, channel] with `cu_seqlens`, and may have any strides.
/// The head counts of `k` and `v` each divide that of `q`. A row that sees no key gives zeros.
/// `out` has the type of `q`, or is int8 or FP8. With 8-bit inputs it may have any floating type too.
WARPLOOM_API void attention(const Tensor& out, const Tensor& q, const Tensor& k, const Tensor& v,
                            const AttentionOptions& options = {}, Stream stream = {});

/// The result of attention over some of the keys, shaped as `attention` gives it.
struct AttentionState {
  Tensor out, lse;
};

/// Combines attention over two disjoint sets of keys into attention over both. Give a sink to only one of them.
WARPLOOM_API void merge_attention(const AttentionState& merged, const AttentionState& first,
                                  const AttentionState& second, Stream stream = {});

/// What a caller must allocate.
struct AttentionShapes {
  Dims out, statistics;
  DType statistics_type;
};
WARPLOOM_API AttentionShapes attention_shapes(const Tensor& q, const Tensor& v);

/// Attention prepared ahead of time, with scratch memory that the caller provides.
class WARPLOOM_API AttentionPlan : public Plan {
 public:
  /// Reads no element, so the tensors' addresses may be null.
  AttentionPlan(const Tensor& out, const Tensor& q, const Tensor& k, const Tensor& v,
                const AttentionOptions& options = {}, const PlanOptions& choices = {});

  /// Addresses, lengths, batch size, head counts, strides and option values may differ from the planned call's.
  /// Types, head sizes, alignment and the set of options may not. The planned query lengths choose the engine.
  void run(const Tensor& out, const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options = {},
           Workspace workspace = {}, Stream stream = {}) const;
};

}  // namespace warploom
