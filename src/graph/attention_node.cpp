#include <array>

#include "core/fail.hpp"
#include "expr/option_fields.hpp"
#include "expr/origin.hpp"
#include "graph/external.hpp"
#include "ops/attention/problem.hpp"
#include "plan/built_plan.hpp"
#include "warploom/graph.hpp"

namespace warploom {
namespace {

template <class Options>
auto inputs_of(Options& o) {
  return std::array{&o.bias,         &o.mask,         &o.alibi_slopes, &o.sinks,      &o.q_lengths,
                    &o.kv_lengths,   &o.cu_seqlens_q, &o.cu_seqlens_k, &o.block_mask, &o.dropout_seed,
                    &o.dropout_mask, &o.q_scales,     &o.k_scales,     &o.v_scales};
}

class AttentionNode final : public ExternalOperation {
 public:
  explicit AttentionNode(const BasicAttentionOptions<Expr>& given)
      : options_{.causal = given.causal,
                 .scale = given.scale,
                 .window = given.window,
                 .alignment = given.alignment,
                 .softcap = given.softcap,
                 .score_mod = given.score_mod,
                 .mask_mod = given.mask_mod,
                 .dropout = given.dropout,
                 .tiled_scales = given.tiled_scales,
                 .quantize = given.quantize,
                 .batch_invariant = given.batch_invariant} {
    for (std::size_t i = 0; i < inputs_of(given).size(); ++i) {
      if (*inputs_of(given)[i]) inputs_of(options_)[i]->emplace();
    }
  }

  std::size_t workspace_size(std::span<const Tensor> results, std::span<const Tensor> operands) const override {
    return eager_workspace_size(problem_for(results[0], operands, true));
  }

  void run(std::span<const Tensor> results, std::span<const Tensor> operands, Workspace workspace,
           Stream stream) const override {
    run_eagerly(problem_for(results[0], operands, false), stream, workspace);
  }

 private:
  attention_ops::Problem problem_for(const Tensor& result, std::span<const Tensor> operands, bool planning) const {
    AttentionOptions options = options_;
    std::size_t next = 3;
    for (std::optional<Tensor>* input : inputs_of(options)) {
      if (*input) *input = operands[next++];
    }
    return {result, operands[0], operands[1], operands[2], options, planning};
  }

  AttentionOptions options_;
};

}  // namespace

Expr attention(const Expr& q, const Expr& k, const Expr& v, const BasicAttentionOptions<Expr>& options) {
  if (options.lse || options.row_max || options.row_sum) reject("attention: a graph node gives no statistics");
  if (options.out_scale || options.amax)
    reject("attention: a graph node has no out_scale or amax; quantise its result");
  Expr::Node node{.kind = NodeKind::external,
                  .dtype = attention_ops::is_code(q.dtype()) ? bf16 : q.dtype(),
                  .shape = shape_of(q),
                  .operands = {q, k, v},
                  .name = "attention",
                  .external = std::make_shared<AttentionNode>(options)};
  for (const Expr& x : node.operands) {
    if (x.rank() != 3 && x.rank() != 4)
      reject("attention: an operand is {}; expected [batch, position, head, channel] or [token, head, channel]",
             to_string(shape_of(x)));
  }
  node.shape.back() = shape_of(v).back();
  for (const std::optional<Expr>* input : inputs_of(options)) {
    if (*input) node.operands.push_back(**input);
  }
  return Origin("attention", {q, k, v}).with("", options).gives(make_expr(std::move(node)));
}

}  // namespace warploom
