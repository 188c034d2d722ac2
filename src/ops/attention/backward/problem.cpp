#include "ops/attention/backward/problem.hpp"

#include "expr/internal.hpp"
#include "ops/attention/score_rule.hpp"
#include "plan/built_plan.hpp"
#include "runtime/kernel_views.hpp"
#include "runtime/tensor_map.hpp"

namespace warploom {
namespace attention_ops {
namespace {

constexpr const char* kName = "attention_backward";

}  // namespace

BackwardProblem::BackwardProblem(const AttentionGradients& gradients, const AttentionSeeds& seeds, const Tensor& out,
                                 const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options,
                                 bool planning)
    : forward(out, q, k, v, options, planning, kName), traits{forward.traits} {
  const Checker check(kName, q.device(), planning);
  if (!options.lse && !(options.row_max && options.row_sum))
    check.refuse("there are no statistics; expected the forward call's lse, or its row_max and row_sum");
  if (!options.row_max) forward.row_sum.reset();
  if (std::max(k.element_count() / k.size(-1) / std::max<std::int64_t>(k.size(-2), 1), std::int64_t{forward.batch}) *
          forward.heads >
      INT32_MAX)
    check.expected("k", k, "at most 2^31 - 1 keys over all of the queries' heads");
  const AttentionShapes shapes = result_shapes(q, v.size(-1));
  if (is_code(q.dtype())) check_result_type(check, "the gradient of out", seeds.out, q.dtype());
  check.input("the gradient of out", seeds.out, {is_code(q.dtype()) ? seeds.out.dtype() : q.dtype()}, out.shape());
  seed_scales =
      check_scales(check, "the scales of the gradient of out", seeds.out_scales, seeds.out, options.tiled_scales);
  scales = check_floats(check, "the gradients' scales", gradients.scales, 3);
  amax = check_floats(check, "the gradients' amax", gradients.amax, 4);
  if (amax) check.output("the gradients' amax", *amax, amax->dtype(), {4});
  check_result_type(check, "the gradient of q", gradients.q, q.dtype());
  seed = with_rank(seeds.out, 4);
  if (seeds.lse) {
    check.input("the gradient of lse", *seeds.lse, {statistic_type(q, *seeds.lse)}, shapes.statistics);
    lse_seed = with_rank(*seeds.lse, 3);
  }
  const auto result = [&](const char* name, const Tensor& gradient, const Tensor& input) {
    check.output(name, gradient, gradients.q.dtype(), input.shape());
    return with_rank(gradient, 4);
  };
  this->q = result("the gradient of q", gradients.q, q);
  this->k = result("the gradient of k", gradients.k, k);
  this->v = result("the gradient of v", gradients.v, v);
  check_targets(check, gradients, options);
  check.outputs_apart({{"the gradient of q", &gradients.q},
                       {"the gradient of k", &gradients.k},
                       {"the gradient of v", &gradients.v},
                       {"the gradient of bias", given(gradients.bias)},
                       {"the gradient of alibi_slopes", given(gradients.alibi_slopes)},
                       {"the gradient of sinks", given(gradients.sinks)},
                       {"the gradients' amax", given(gradients.amax)}},
                      {{"q", &q},
                       {"k", &k},
                       {"v", &v},
                       {"out", &out},
                       {"the gradient of out", &seeds.out},
                       {"bias", given(options.bias)},
                       {"alibi_slopes", given(options.alibi_slopes)},
                       {"sinks", given(options.sinks)}});

  traits.deterministic = options.deterministic || options.batch_invariant;
  traits.has_groups = forward.k.size(2) != forward.heads || forward.v.size(2) != forward.heads;
  traits.aligned_inputs = forward.traits.aligned && forward.traits.aligned_queries && has_aligned_rows(seed, 16);
  traits.mappable_inputs = forward.traits.mappable_keys && forward.traits.mappable_queries && fits_tensor_map(seed) &&
                           out.element_count() != 0;
  traits.chunked_gradients = is_chunked(this->q) && is_chunked(this->k) && is_chunked(this->v);
  traits.forward.chunked_output &= is_chunked(seed);
  traits.seed_type = seed.dtype();
  traits.gradient_type = this->q.dtype();
  traits.code_type = q.dtype();
  traits.has_amax = amax.has_value();
  traits.encodes = scales || amax;
  traits.has_rows = forward.traits.has_keys && out.element_count() != 0;
  const auto is_fp8 = [](DType type) { return type == e4m3 || type == e5m2; };
  traits.mappable_codes = traits.mappable_inputs && is_fp8(q.dtype()) && is_fp8(seed.dtype()) &&
                          forward.traits.scaling == device::kByHead && coded_seed().is_scaled_by_head();
}

void BackwardProblem::check_targets(const Checker& check, const AttentionGradients& gradients,
                                    const AttentionOptions& options) {
  const auto checked = [&](const char* name, const std::optional<Tensor>& gradient, const std::optional<Tensor>& input,
                           int rank) -> std::optional<Tensor> {
    if (!gradient) return std::nullopt;
    if (!input || !is_floating(input->dtype()))
      check.refuse("{} is asked for; expected that input, in a floating type", name);
    check.output(name, *gradient, input->dtype(), input->shape());
    return with_rank(*gradient, rank);
  };
  sinks = checked("the gradient of sinks", gradients.sinks, options.sinks, 1);
  targets[device::kBiasTarget] = checked("the gradient of bias", gradients.bias, options.bias, 4);
  targets[device::kSlopesTarget] =
      checked("the gradient of alibi_slopes", gradients.alibi_slopes, options.alibi_slopes, 2);
  const int tables = forward.traits.score_mod.tables();
  if (!gradients.looked_up.empty() && std::ssize(gradients.looked_up) != tables)
    check.refuse("looked_up has {} entries; expected one for each of score_mod's {} tensors",
                 gradients.looked_up.size(), tables);
  for (std::size_t i = 0; i < gradients.looked_up.size(); ++i)
    targets[i] = checked("the gradient of a tensor of score_mod", gradients.looked_up[i], forward.tables[i], 0);
  for (int target = 0; target < device::kTargets; ++target) traits.targets |= targets[target] ? 1 << target : 0;
  traits.stores_bias = gradients.bias && targets[device::kBiasTarget]->shape() == forward.bias->shape();
}

const Family& BackwardProblem::family() const {
  static const std::array engines{&hopper_backward_engine(), &portable_backward_engine()};
  static const Family family{kName, engines};
  return family;
}

int BackwardProblem::size_class(const GpuInfo& /*gpu*/) const {
  const Problem& p = forward;
  // Among packed sequences, the long ones have most of the work.
  const std::int64_t keys = p.keys.packed
                                ? std::min<std::int64_t>(2LL * p.keys.capacity / std::max(p.batch, 1), p.keys.longest)
                                : p.keys.longest;
  const std::int64_t seen =
      std::min(p.traits.has_right_window ? keys / 2 : keys, std::int64_t{p.window_left} + p.window_right);
  return seen <= (p.traits.has_right_window ? 800 : 1024) ? kShort : kLong;
}

std::string BackwardProblem::describe() const {
  std::string text = forward.describe();
  if (traits.targets != 0) text += fmt::format(", gradients {:#b} of the rule's tensors", traits.targets);
  if (traits.seed_type != traits.forward.element || traits.gradient_type != traits.forward.element)
    text += fmt::format(", gradients from {} to {}", name_of(traits.seed_type), name_of(traits.gradient_type));
  for (const auto& [present, what] :
       {std::pair{traits.stores_bias, "full bias"},
        {traits.deterministic, "deterministic"},
        {traits.encodes, traits.has_amax ? "the gradients' amax" : "scaled gradients"},
        {traits.mappable_codes, "FP8 products"},
        {traits.has_groups, "grouped heads"},
        {!traits.mappable_inputs || !traits.chunked_gradients || !traits.forward.chunked_output,
         "unaligned or no gradients"}}) {
    if (present) text += fmt::format(", {}", what);
  }
  return text;
}

std::optional<TuningSizes> BackwardProblem::tuning_sizes() const { return forward.tuning_sizes(); }

std::vector<Term> terms_of(const BackwardTraits& traits) {
  const Expr body = score_body(traits.forward);
  const auto is_wanted = [&](int target) { return (traits.targets >> target & 1) != 0; };
  const auto place = [](const char* name) { return Expr::variable(name, Expr::Type::integer); };
  std::vector<Term> terms;
  for (const Expr& x : nodes_under({&body, 1})) {
    if (x.node().kind == NodeKind::lookup && is_wanted(x.node().axis))
      terms.push_back({x.node().axis, gradient(body, x), x.node().operands});
  }
  // An index past the end takes the last place, which is how an axis of size one broadcasts.
  if (is_wanted(device::kBiasTarget))
    terms.push_back({device::kBiasTarget,
                     gradient(body, Expr::variable("bias")),
                     {place("batch"), place("head"), place("query"), place("key")}});
  if (is_wanted(device::kSlopesTarget))
    terms.push_back({device::kSlopesTarget, gradient(body, Expr::variable("slope")), {place("batch"), place("head")}});
  return terms;
}

std::pair<Expr, Expr> dot_derivative(const Traits& traits) {
  const Expr derivative = gradient(score_body(traits), Expr::variable("dot"));
  const auto is_constant = [](const Expr& x) {
    return !reads(x, {"dot", "bias", "slope", "distance", "batch", "head", "query", "key", "lead"}) &&
           std::ranges::none_of(nodes_under({&x, 1}),
                                [](const Expr& part) { return part.node().kind == NodeKind::lookup; });
  };
  Expr varying = 1.0, constant = 1.0;
  for (std::vector<Expr> factors{derivative}; !factors.empty();) {
    const Expr factor = factors.back();
    factors.pop_back();
    if (is_constant(factor)) {
      constant = constant * factor;
    } else if (is_product(factor)) {
      factors.insert(factors.end(), factor.node().operands.begin(), factor.node().operands.end());
    } else {
      varying = varying * factor;
    }
  }
  return {varying, constant};
}

}  // namespace attention_ops

using attention_ops::BackwardProblem;

void attention_backward(const AttentionGradients& gradients, const AttentionSeeds& seeds, const Tensor& out,
                        const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options,
                        Stream stream) {
  run_eagerly(BackwardProblem(gradients, seeds, out, q, k, v, options), stream);
}

AttentionBackwardPlan::AttentionBackwardPlan(const AttentionGradients& gradients, const AttentionSeeds& seeds,
                                             const Tensor& out, const Tensor& q, const Tensor& k, const Tensor& v,
                                             const AttentionOptions& options, const PlanOptions& choices)
    : Plan(BackwardProblem(gradients, seeds, out, q, k, v, options, true), choices) {}

void AttentionBackwardPlan::run(const AttentionGradients& gradients, const AttentionSeeds& seeds, const Tensor& out,
                                const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options,
                                Workspace workspace, Stream stream) const {
  built().run(BackwardProblem(gradients, seeds, out, q, k, v, options), workspace, stream);
}

}  // namespace warploom
