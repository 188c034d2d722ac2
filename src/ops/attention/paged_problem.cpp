// Checks a call of `paged_attention`.
#include "core/arithmetic.hpp"
#include "ops/attention/problem.hpp"
#include "runtime/kernel_views.hpp"

namespace warploom::attention_ops {
namespace {

AttentionOptions shared_options(const PagedAttentionOptions& options) {
  return {.causal = options.causal,
          .scale = options.scale,
          .window = options.window,
          .alignment = options.alignment,
          .softcap = options.softcap,
          .alibi_slopes = options.alibi_slopes,
          .sinks = options.sinks,
          .score_mod = options.score_mod,
          .mask_mod = options.mask_mod,
          .q_lengths = options.q_lengths,
          .cu_seqlens_q = options.cu_seqlens_q,
          .lse = options.lse,
          .batch_invariant = options.batch_invariant};
}

device::Strided check_bias(const Checker& check, const char* name, const std::optional<Tensor>& bias, DType type,
                           int heads, int channels) {
  if (!bias) return {};
  check.input(name, *bias, {type}, {heads, channels});
  return {.data = bias->data(), .head = bias->stride(0), .column = bias->stride(1)};
}

device::NewTokens check_keys_and_values(const Checker& check, const Tensor& q, const KVCache& cache, int batch,
                                        const PagedAttentionOptions& options) {
  if (!options.k) {
    if (options.v || options.k_bias || options.v_bias || options.read_only_lengths) {
      check.refuse("k is missing; expected it with v, k_bias, v_bias or read_only_lengths, which concern new tokens");
    }
    return {};
  }
  const CacheSpec& spec = cache.spec();
  device::NewTokens tokens = cache_ops::check_new_tokens(check, cache, q, *options.k, options.v);
  if (options.v_bias && !options.v) check.refuse("v_bias is given, but this cache stores values in its keys");
  tokens.keys.bias = check_bias(check, "k_bias", options.k_bias, spec.dtype, spec.kv_heads, spec.head_dim);
  tokens.values.bias = check_bias(check, "v_bias", options.v_bias, spec.dtype, spec.kv_heads, spec.value_dim);
  if (options.read_only_lengths) check.input("read_only_lengths", *options.read_only_lengths, {i32}, {batch});
  tokens.read_only_lengths = int_vector(options.read_only_lengths);
  return tokens;
}

/// Rows are padded to whole chunks.
std::int64_t rotated_row(const Tensor& q) { return round_up(q.size(3), 8); }

}  // namespace

Problem::Problem(const Tensor& out, const Tensor& q, const KVCache& cache, const PageTable& page_table,
                 const Tensor& kv_lengths, const PagedAttentionOptions& options, bool planning)
    : k(cache.keys().rows), v(cache.values().rows) {
  const Checker check("paged_attention", q.device(), planning);
  const CacheSpec& spec = cache.spec();
  const AttentionOptions shared = shared_options(options);
  check_queries(check, q, shared);
  if (options.cu_seqlens_q && q.rank() == 4)
    check.expected("q", q, "[token, head, channel], since cu_seqlens_q is given");
  if (q.dtype() != spec.dtype || q.size(-1) != spec.head_dim || heads % spec.kv_heads != 0) {
    check.expected("q", q, "{} with {} channels and a multiple of {} heads, as the cache has", name_of(spec.dtype),
                   spec.head_dim, spec.kv_heads);
  }
  const cache_ops::CheckedCache checked(check, cache, &page_table, batch);
  pools = checked.arguments;
  check.input("kv_lengths", kv_lengths, {i32}, {batch});
  keys = {.lengths = kv_lengths, .capacity = checked.capacity, .longest = checked.capacity};

  const rope_ops::CheckedRope rope =
      options.rope ? rope_ops::CheckedRope(check, *options.rope, q, batch) : rope_ops::CheckedRope();
  if (options.logn_length < 0 || options.logn_length == 1)
    check.refuse("logn_length is {}; expected 2 or more, or zero for none", options.logn_length);
  steps = {rope_ops::token_batch(q, batch, options.cu_seqlens_q, kv_lengths),
           {by_position(this->q), check_bias(check, "q_bias", options.q_bias, spec.dtype, heads, spec.head_dim), heads},
           check_keys_and_values(check, q, cache, batch, options)};
  steps->batch.counts = int_vector(options.q_lengths);
  steps->batch.anchored_at_end = 1;
  steps->batch.capacity = checked.capacity;
  steps->keys_and_values.rope = rope.arguments;
  steps->keys_and_values.rope.logn_length = options.logn_length;

  static_cast<cache_ops::CacheTraits&>(traits) = cache_ops::traits_of(cache);
  traits.tokens = rope.shape;
  for (const auto& rows : {steps->queries, steps->keys_and_values.keys, steps->keys_and_values.values})
    rope_ops::note_rows(traits.tokens, rows);
  traits.appends = options.k.has_value();
  traits.transforms_queries =
      options.rope || options.q_bias || options.logn_length != 0 || spec.format == CacheFormat::int4;
  check_options(check, out, q, shared);
  check.outputs_apart({{"out", &out}}, {{"k", given(options.k)}, {"v", given(options.v)}});
}

std::size_t Problem::rotated_query_bytes() const {
  return traits.transforms_queries ? q.element_count() / q.size(3) * rotated_row(q) * size_of(q.dtype()) : 0;
}

Problem Problem::with_rotated_queries(void* rotated) const {
  Problem next = *this;
  const std::int64_t row = rotated_row(q), token = row * heads;
  if (traits.transforms_queries)
    next.q = {rotated, q.dtype(), q.shape(), {queries.packed ? 0 : token * q.size(1), token, row, 1}, q.device()};
  return next;
}

}  // namespace warploom::attention_ops
