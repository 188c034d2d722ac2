#include "ops/attention/score_rule.hpp"

namespace warploom::attention_ops {
namespace {

bool leaves_factor_out(const Traits& traits) {
  return !traits.has_bias && !traits.has_alibi && (traits.has_softcap || traits.positive_scale);
}

}  // namespace

Expr score_body(const Traits& traits) {
  const auto variable = [](const char* name) { return Expr::variable(name); };
  Expr core = traits.has_softcap ? tanh(variable("dot") * variable("scale_over_softcap")) : variable("dot");
  if (leaves_factor_out(traits)) return core;

  const Expr factor = variable(traits.has_softcap ? "softcap" : "scale");
  if (!traits.has_alibi) return traits.has_bias ? fma(core, factor, variable("bias")) : core * factor;
  const Expr slope = -variable("slope"), distance = abs(variable("distance"));
  return fma(core, factor, traits.has_bias ? fma(slope, distance, variable("bias")) : slope * distance);
}

double score_unit(const Problem& problem) {
  if (!leaves_factor_out(problem.traits)) return 1;
  return problem.traits.has_softcap ? problem.softcap : problem.scale;
}

}  // namespace warploom::attention_ops
