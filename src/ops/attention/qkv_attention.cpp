#include "warploom/qkv_attention.hpp"

#include "ops/attention/problem.hpp"
#include "plan/built_plan.hpp"

namespace warploom {
namespace {

using attention_ops::Problem;
using device::kInterleavedRun;

constexpr const char* kName = "qkv_attention";

Problem interleaved_problem(const Checker& check, const Tensor& out, const Tensor& qkv, int heads,
                            const AttentionOptions& options, bool planning) {
  const std::int64_t tokens = qkv.size(1), width = out.size(0) * kInterleavedRun;
  if (heads < 1 || width % heads != 0) check.refuse("heads is {}; expected a divisor of Q's {} channels", heads, width);
  for (const auto& [name, tensor] : {std::pair{"qkv", &qkv}, {"out", &out}}) {
    check.input(name, *tensor, {i8, e4m3, e5m2});
    if (tensor->element_count() != 0 &&
        (tensor->stride(2) != 1 || (tokens > 1 && tensor->stride(1) != kInterleavedRun) ||
         (tensor->size(0) > 1 && tensor->stride(0) < tokens * kInterleavedRun)))
      check.refuse("{} has strides {}; expected runs of 32 channels that follow each other, token after token", name,
                   to_string(tensor->strides()));
  }
  // Views of the right sizes and addresses pass the usual checks, and then take the real strides.
  const auto stand_in = [&](const Tensor& whole, int part) {
    const Tensor own = whole.slice(0, part * out.size(0), (part + 1) * out.size(0));
    return Tensor(own.data(), own.dtype(), {tokens, heads, width / heads}, own.device());
  };
  Problem problem(stand_in(out, 0), stand_in(qkv, 0), stand_in(qkv, 1), stand_in(qkv, 2), options, planning, kName);
  problem.interleave(qkv.stride(0), out.stride(0));
  return problem;
}

Problem problem_of(const Tensor& out, const Tensor& qkv, int heads, AttentionOptions options, bool planning = false) {
  const Checker check(kName, qkv.device(), planning);
  if (const Dims shape = qkv_attention_shape(qkv); out.shape() != shape)
    check.expected("out", out, "shape {}", to_string(shape));
  if (!options.cu_seqlens_k) options.cu_seqlens_k = options.cu_seqlens_q;
  if (!options.k_scales) options.k_scales = options.q_scales;
  if (!options.v_scales) options.v_scales = options.q_scales;
  if (qkv.rank() == 3) return interleaved_problem(check, out, qkv, heads, options, planning);
  if (heads != 0 && heads != qkv.size(-3)) check.expected("qkv", qkv, "{} heads", heads);
  const auto batch_first = [&](const Tensor& x) { return qkv.rank() == 5 ? x.transpose(0, 1) : x; };
  const auto part = [&](int which) { return batch_first(qkv.select(qkv.rank() - 2, which)); };
  return {batch_first(out), part(0), part(1), part(2), options, planning, kName};
}

}  // namespace

Dims qkv_attention_shape(const Tensor& qkv) {
  if (qkv.rank() == 3 && qkv.size(0) % 3 == 0 && qkv.size(2) == kInterleavedRun)
    return {qkv.size(0) / 3, qkv.size(1), kInterleavedRun};
  if ((qkv.rank() != 4 && qkv.rank() != 5) || qkv.size(-2) != 3) {
    Checker(kName, qkv.device())
        .expected("qkv", qkv,
                  "[position, batch, head, 3, channel], [token, head, 3, channel] or [3 x channels / 32, token, 32]");
  }
  return qkv.select(qkv.rank() - 2, 0).shape();
}

void qkv_attention(const Tensor& out, const Tensor& qkv, int heads, const AttentionOptions& options, Stream stream) {
  run_eagerly(problem_of(out, qkv, heads, options), stream);
}

QkvAttentionPlan::QkvAttentionPlan(const Tensor& out, const Tensor& qkv, int heads, const AttentionOptions& options,
                                   const PlanOptions& choices)
    : Plan(problem_of(out, qkv, heads, options, true), choices) {}

void QkvAttentionPlan::run(const Tensor& out, const Tensor& qkv, int heads, const AttentionOptions& options,
                           Workspace workspace, Stream stream) const {
  built().run(problem_of(out, qkv, heads, options), workspace, stream);
}

}  // namespace warploom
