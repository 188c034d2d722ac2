#pragma once

#include <cmath>
#include <cstdint>
#include <optional>

#include "core/checker.hpp"
#include "ops/attention/arguments.cuh"
#include "ops/attention/coded.hpp"
#include "ops/attention/rules.hpp"
#include "ops/kv_cache/cache_call.hpp"
#include "plan/operation.hpp"
#include "warploom/paged_attention.hpp"

namespace warploom::attention_ops {

/// The most queries that a sequence may have and still be decoded by choice.
inline constexpr int kFewQueries = 16;

/// What selects and specialises a kernel.
struct Traits : cache_ops::CacheTraits {
  device::TokenTraits tokens{};
  DType bias_type{}, slope_type{}, sink_type{};
  bool has_bias = false, has_mask = false, has_softcap = false, has_alibi = false, has_sinks = false;
  bool has_statistics = false, has_left_window = false, has_right_window = false;
  bool positive_scale = false;
  bool ragged = false;           ///< Some length lives on the device.
  bool aligned_queries = false;  ///< Rows of q are contiguous and start at multiples of 16 bytes.
  bool mappable_queries = false, mappable_keys = false;  ///< The copy engine can read q; k and v.
  bool chunked_output = false;  ///< Rows of the output are whole, aligned 16-byte chunks of an 8-bit or 16-bit type.
  bool equal_groups = false;    ///< K and V have the same number of heads.
  bool appends = false, transforms_queries = false, batch_invariant = false;
  bool ragged_queries = false, has_block_mask = false;
  std::uint8_t dropout = device::kNoDropout;
  std::uint8_t stageable = device::kStagedNothing;
  bool unaligned_bias = false;  ///< It would be stageable, and is shared by the batch, so an aligned copy is cheap.
  DType out_type{};
  DType quantized_type{};  ///< What 16-bit inputs may become; boolean for nothing.
  std::uint8_t scaling = device::kUnscaled;
  bool interleaved = false, interleaved_output = false;
  bool encodes = false, has_amax = false;  ///< The result has a scale or an amax; the latter.
  bool has_keys = false;
  RuleId score_mod, mask_mod;

  bool paged() const { return page_size != 0; }
  bool derives_blocks() const { return (has_mask || mask_mod) && !has_block_mask && !paged(); }
  bool follows_blocks() const { return has_block_mask || derives_blocks(); }
};

/// Which kernels the lengths favour. `kShort` is for decode. Classes from `kShortTiles` on are in short_tiles.hpp.
enum SizeClass { kLong, kShort, kMixed, kShortTiles };

/// The queries' or the keys' lengths.
struct Lengths {
  std::optional<Tensor> lengths, offsets;
  bool packed = false;
  int capacity = 0;  ///< Positions in the tensor: per sequence, or in all if it is packed.
  int longest = 0;   ///< What bias and mask cover.
};

/// What `paged_attention` does to this call's tokens before attention.
struct TokenSteps {
  device::TokenBatch batch;
  device::TokenRows queries;
  device::NewTokens keys_and_values;
};

/// A checked attention call. Packed tensors gain a batch axis of size one and stride zero, and optional inputs are
/// broadcast in full, so that what follows has one layout to handle.
class Problem final : public Operation {
 public:
  Problem(const Tensor& out, const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options,
          bool planning = false, const char* operation = "attention");
  Problem(const Tensor& out, const Tensor& q, const KVCache& cache, const PageTable& page_table,
          const Tensor& kv_lengths, const PagedAttentionOptions& options, bool planning = false);

  const Family& family() const override;
  Device device() const override { return q.device(); }
  Signature signature() const override { return Signature(traits); }
  int size_class(const GpuInfo& gpu) const override;
  std::string describe() const override;
  bool empty() const override { return out.element_count() == 0 && !amax; }
  void run_reference() const override;
  std::optional<TuningSizes> tuning_sizes() const override;
  std::vector<Tensor> results() const override;

  /// Out of 2^16.
  std::uint32_t dropout_threshold() const {
    return std::min(static_cast<std::uint32_t>(std::lround(dropout * 65536)), 65535U);
  }
  double dropout_scale() const { return dropout == 1 ? 0 : 1 / (1 - dropout); }

  /// Makes the tensors interleaved, with these strides from one run of channels to the next.
  void interleave(std::int64_t input_stride, std::int64_t output_stride);
  /// q, k or v.
  Coded input(int which) const {
    return {which == 0 ? q : which == 1 ? k : v, scales[which], tiled_scales, traits.interleaved};
  }
  /// Sets those three, and drops their scales.
  void replace_inputs(const std::array<Tensor, 3>& inputs);

  /// The same call once its queries have been through `steps` into `rotated`, which has `rotated_query_bytes`.
  Problem with_rotated_queries(void* rotated) const;
  std::size_t rotated_query_bytes() const;
  device::AppendArguments append_arguments() const;
  device::RotateArguments rotate_arguments(const Tensor& rotated) const;

  Tensor out, q;                   ///< [batch, position, head, channel]
  Tensor k, v;                     ///< The same, or a cache's [page, slot, head, element].
  device::CacheArguments pools{};  ///< `k` and `v` as kernels take them.
  std::optional<TokenSteps> steps;
  std::optional<Tensor> bias, mask;                ///< [batch, head, query, key]
  std::optional<Tensor> dropout_mask, block_mask;  ///< The same, or by blocks.
  device::Indices dropout_seed{};
  std::vector<Tensor> tables;                   ///< Those of `score_mod`, and then those of `mask_mod`.
  std::optional<Tensor> alibi_slopes, sinks;    ///< [batch, head]
  std::optional<Tensor> lse, row_max, row_sum;  ///< [batch, head, query]
  std::array<std::optional<Tensor>, 3> scales;
  std::optional<Tensor> out_scale, amax;
  bool tiled_scales = false;
  Lengths queries, keys;
  int batch = 0, heads = 0;
  int window_left = 0, window_right = 0;
  bool top_left = false;
  double scale = 0, softcap = 0, dropout = 0;
  int decode_up_to = 0;  ///< Set by the mixed engine; see `device::BatchLengths`.
  Traits traits;

 private:
  void check_queries(const Checker& check, const Tensor& given, const AttentionOptions& options);
  void check_codes(const Checker& check, const std::array<const Tensor*, 3>& inputs, const AttentionOptions& options);
  /// Everything that follows once the keys are known.
  void check_options(const Checker& check, const Tensor& given_out, const Tensor& given_q,
                     const AttentionOptions& options);
};

/// Whether kernels can move its rows in chunks of 16 bytes.
bool is_chunked(const Tensor& rows);

/// An interleaved tensor as it lies in memory, with a run of channels in place of each head.
Tensor runs_of(const Tensor& interleaved);

/// Checks a rule's tensors, and appends them.
void add_tables(const Checker& check, const char* name, const Rule& rule, std::vector<Tensor>& tables);

AttentionShapes result_shapes(const Tensor& q, std::int64_t value_channels);

/// Beside codes, the CPU takes statistics in float64 too.
DType statistic_type(const Tensor& q, const Tensor& statistic);

}  // namespace warploom::attention_ops
