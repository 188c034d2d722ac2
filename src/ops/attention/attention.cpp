#include <array>

#include "ops/attention/engines.hpp"
#include "plan/built_plan.hpp"

namespace warploom {

using attention_ops::Problem;

const Family& Problem::family() const {
  static const std::array engines{&decode_engine(), &mixed_engine(), &hopper_engine(), &portable_engine()};
  static const Family plain{"attention", engines}, paged{"paged_attention", engines};
  return traits.paged() ? paged : plain;
}

AttentionShapes attention_shapes(const Tensor& q, const Tensor& v) {
  const Checker check("attention", q.device());
  rope_ops::check_token_shape(check, "q", q, true, "cu_seqlens_q");
  rope_ops::check_token_shape(check, "v", v, true, "cu_seqlens_k");
  return attention_ops::result_shapes(q, v.size(-1));
}

AttentionShapes attention_shapes(const Tensor& q, const KVCache& cache) {
  rope_ops::check_token_shape(Checker("paged_attention", q.device()), "q", q, true, "cu_seqlens_q");
  return attention_ops::result_shapes(q, cache.spec().value_dim);
}

void attention(const Tensor& out, const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options,
               Stream stream) {
  Problem problem(out, q, k, v, options);
  // MLA: decode then reads each key once. A plan cannot rely on this, since its addresses may change.
  problem.traits.values_in_keys =
      k.data() == v.data() && k.strides() == v.strides() && k.size(-2) == v.size(-2) && k.size(-1) > v.size(-1);
  run_eagerly(problem, stream);
}

AttentionPlan::AttentionPlan(const Tensor& out, const Tensor& q, const Tensor& k, const Tensor& v,
                             const AttentionOptions& options, const PlanOptions& choices)
    : Plan(Problem(out, q, k, v, options, true), choices) {}

void AttentionPlan::run(const Tensor& out, const Tensor& q, const Tensor& k, const Tensor& v,
                        const AttentionOptions& options, Workspace workspace, Stream stream) const {
  built().run(Problem(out, q, k, v, options), workspace, stream);
}

void paged_attention(const Tensor& out, const Tensor& q, const KVCache& cache, const PageTable& page_table,
                     const Tensor& kv_lengths, const PagedAttentionOptions& options, Stream stream) {
  run_eagerly(Problem(out, q, cache, page_table, kv_lengths, options), stream);
}

PagedAttentionPlan::PagedAttentionPlan(const Tensor& out, const Tensor& q, const KVCache& cache,
                                       const PageTable& page_table, const Tensor& kv_lengths,
                                       const PagedAttentionOptions& options, const PlanOptions& choices)
    : Plan(Problem(out, q, cache, page_table, kv_lengths, options, true), choices) {}

void PagedAttentionPlan::run(const Tensor& out, const Tensor& q, const KVCache& cache, const PageTable& page_table,
                             const Tensor& kv_lengths, const PagedAttentionOptions& options, Workspace workspace,
                             Stream stream) const {
  built().run(Problem(out, q, cache, page_table, kv_lengths, options), workspace, stream);
}

}  // namespace warploom
