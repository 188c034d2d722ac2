// Gradients are summed from 16-bit values, so 8-bit inputs are widened first.
#include "ops/attention/restaging.hpp"

#include "ops/attention/backward/launcher.hpp"

namespace warploom::attention_ops {

BackwardTraits restaged(BackwardTraits traits, bool multiplies_codes) {
  if (!is_code(traits.forward.element)) return traits;
  traits.forward = widened(traits.forward);
  traits.aligned_inputs = true;
  traits.mappable_inputs = traits.has_rows;
  traits.multiplies_codes = multiplies_codes;
  return traits;
}

std::unique_ptr<Launcher> with_restaging(std::unique_ptr<Launcher> passes, const BackwardTraits& traits,
                                         bool multiplies_codes) {
  std::vector<KernelSource> sources;
  if (traits.has_amax) sources.push_back(Restager::clear_source());
  const bool widens = is_code(traits.forward.element);
  if (widens) {
    sources.insert(sources.end(), multiplies_codes ? 2 : 3, Restager::widen_source(traits.forward.element, bf16));
    sources.push_back(Restager::widen_source(traits.seed_type, bf16));
  }
  if (sources.empty()) return passes;

  const auto restage = [=](BackwardProblem problem, Restager& restager) {
    if (problem.amax) restager.clear(*problem.amax);
    if (!widens) return problem;
    Problem& forward = problem.forward;
    problem.codes = {forward.input(0), forward.input(1), forward.input(2), problem.coded_seed()};
    const auto wide = [&](int which) { return restager.widen(problem.codes[which], bf16); };
    // V enters only the flows.
    forward.replace_inputs({wide(0), wide(1), multiplies_codes ? forward.v : wide(2)});
    problem.seed = wide(3);
    problem.traits = restaged(problem.traits, multiplies_codes);
    forward.traits = problem.traits.forward;
    return problem;
  };
  return std::make_unique<RestagedLauncher<BackwardProblem>>(std::move(passes), std::move(sources), restage);
}

}  // namespace warploom::attention_ops
