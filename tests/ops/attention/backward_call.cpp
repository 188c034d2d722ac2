#include "ops/attention/backward_call.hpp"

#include <cmath>

namespace warploom::test {

BackwardCall::BackwardCall(const Scenario& scenario) : AttentionCall(scenario) {
  Random random(scenario.seed + 1);
  const Buffer::Filler normal = [&](const Dims& /*index*/) { return random.normal(); };
  const Tensor q = tensor("q");
  const Dims statistics = attention_shapes(q, tensor("v")).statistics;
  // The gradient of a padding row may be anything.
  const std::vector<double> queries = result("q");
  const auto seed = [&](const Dims& at) {
    std::int64_t row = 0;
    for (int axis = 0; axis + 1 < q.rank(); ++axis) row = row * q.size(axis) + at[axis];
    return std::isnan(queries[row * q.size(-1)]) ? NAN : random.normal() * code_spread(q.dtype());
  };
  if (scenario.has_codes()) add_scales("seed_scales", scenario.scales[0], q.dtype(), random);
  if (size_of(scenario.out_type()) == 1)
    buffers.emplace("result_scales",
                    Buffer(f32, {3}, [](const Dims& at) { return 0.02 + 0.005 * static_cast<double>(at[0]); }));
  if (scenario.amax) gradients_.emplace("amax", Buffer(f32, {4}, {}, {.offset = 3}));
  buffers.emplace("seed", Buffer(q.dtype() == e4m3 ? e5m2 : q.dtype(), tensor("out").shape(), seed,
                                 {.padding = scenario.output_layout.padding}));
  if (scenario.statistics) buffers.emplace("lse_seed", Buffer(f32, statistics, normal));
  buffers.try_emplace("lse", f32, statistics);
  for (const char* name : {"q", "k", "v", "bias", "alibi_slopes", "sinks"}) {
    if (buffers.contains(name))
      gradients_.emplace(name, Buffer(name[1] == 0 ? scenario.out_type() : tensor(name).dtype(), tensor(name).shape(),
                                      {}, name[1] == 0 ? scenario.output_layout : Layout{.offset = 3}));
  }
  const AttentionOptions all = options(Side::device);
  for (int i = 0; all.score_mod && i < std::ssize(all.score_mod->tensors()); ++i) {
    const Tensor& table = all.score_mod->tensors()[i];
    if (is_floating(table.dtype()))
      gradients_.emplace(std::to_string(i), Buffer(table.dtype(), table.shape(), {}, {.offset = 3}));
  }
}

void BackwardCall::run_backward(Side side, const std::string& engine) {
  const auto gradient = [&](const std::string& name) {
    return gradients_.contains(name) ? std::optional(gradients_.at(name).on(side)) : std::nullopt;
  };
  const AttentionOptions all = options(side);
  AttentionGradients gradients{*gradient("q"),   *gradient("k"),           *gradient("v"),
                               gradient("bias"), gradient("alibi_slopes"), gradient("sinks")};
  for (int i = 0; all.score_mod && i < std::ssize(all.score_mod->tensors()); ++i)
    gradients.looked_up.push_back(gradient(std::to_string(i)));
  const auto if_there = [&](const char* name) {
    return buffers.contains(name) ? std::optional(tensor(name, side)) : std::nullopt;
  };
  gradients.scales = if_there("result_scales");
  gradients.amax = gradient("amax");
  AttentionSeeds seeds(tensor("seed", side), if_there("lse_seed"));
  seeds.out_scales = if_there("seed_scales");
  const Tensor out = tensor("out", side), q = tensor("q", side), k = tensor("k", side), v = tensor("v", side);
  if (engine.empty()) return attention_backward(gradients, seeds, out, q, k, v, all);
  // A problem this small would take two passes unasked. Other scenarios cover those.
  const bool has_one_pass = engine == "hopper" && !all.deterministic && !all.batch_invariant && !gradients.bias &&
                            !gradients.alibi_slopes &&
                            std::ranges::none_of(gradients.looked_up, &std::optional<Tensor>::has_value) &&
                            std::max(q.size(-1), v.size(-1)) <= 128;
  const AttentionBackwardPlan plan(gradients, seeds, out, q, k, v, all,
                                   PlanOptions::parse(has_one_pass ? "hopper:one_pass=1" : engine));
  Buffer workspace(u8, {static_cast<std::int64_t>(plan.workspace_size())});
  plan.run(gradients, seeds, out, q, k, v, all, {workspace.on(side).data(), plan.workspace_size()});
  synchronize(gpu());
}

void BackwardCall::run(const std::string& engine) {
  AttentionCall::run(engine);
  run_backward(Side::device, engine);
}

testing::AssertionResult BackwardCall::gradients_match() {
  if (testing::AssertionResult forward = matches_reference(); !forward) return forward;
  // Both sides start from the same rounded output.
  const std::vector<double> out = result();
  auto next = out.begin();
  buffers.insert_or_assign(
      "out", Buffer(scenario.out_type(), tensor("out").shape(), [&](const Dims& /*index*/) { return *next++; }));
  run_backward(Side::exact, "");
  // No weight is rounded to 8 bits here, but codes times their scales are rounded to bfloat16.
  const double of_sums = scenario.has_codes()     ? 0x1p-5
                         : scenario.dtype == bf16 ? 0x1p-7
                         : scenario.dtype == f16  ? 0x1p-10
                                                  : 2e-5;
  for (auto& [name, buffer] : gradients_) {
    std::vector<double> got = buffer.values(Side::device);
    const std::vector<double> want = buffer.values(Side::exact);
    const Tensor view = buffer.on(Side::device);
    const std::int64_t width = view.rank() == 0 ? 1 : view.size(-1);
    // A row's gradient cancels to zero if it has one key, but only to within rounding on a GPU.
    for (std::size_t i = 0; i < got.size(); ++i) got[i] = want[i] == 0 && std::abs(got[i]) < 1e-4 ? 0 : got[i];
    const bool is_code = size_of(view.dtype()) == 1;
    const double tolerance = of_sums + (view.dtype() == e5m2 ? 0x1p-3 : is_code ? 0x1p-4 : 0);
    testing::AssertionResult result =
        rows_match(got, want, name == "amax" ? 1 : std::max<std::int64_t>(width, 1), tolerance,
                   name == "amax" ? 0
                   : is_code      ? 50
                                  : 1);
    if (result) result = buffer.guards_intact();
    if (!result) return result << " (in the gradient of " << name << ")";
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult has_right_gradients(const Scenario& scenario, const std::string& engine) {
  BackwardCall call(scenario);
  call.run(engine);
  return call.gradients_match() << " with " << engine << ", q " << to_string(call.tensor("q")) << ", v "
                                << to_string(call.tensor("v")) << ", seed " << scenario.seed;
}

}  // namespace warploom::test
