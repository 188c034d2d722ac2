#include "ops/attention/score_rule.hpp"

#include "expr/internal.hpp"
#include "expr/program.hpp"

namespace warploom::attention_ops {
namespace {

Expr built_in_body(const Traits& traits) {
  const auto variable = [](const char* name) { return Expr::variable(name); };
  Expr core = traits.has_softcap ? tanh(variable("dot") * variable("scale_over_softcap")) : variable("dot");
  if (leaves_factor_out(traits)) return core;

  const Expr factor = variable(traits.has_softcap ? "softcap" : "scale");
  if (!traits.has_alibi) return traits.has_bias ? fma(core, factor, variable("bias")) : core * factor;
  const Expr slope = -variable("slope"), distance = abs(variable("distance"));
  return fma(core, factor, traits.has_bias ? fma(slope, distance, variable("bias")) : slope * distance);
}

bool is_like(const Expr& x, const Expr& sample) { return x.node().operation == sample.node().operation; }
bool is_uniform(const Expr& x) { return is_same_along_row(x) && !reads(x, {"query"}); }

/// Converting an integer costs as much as the rest of a typical rule, and kernels have key - query as a float.
Expr as_real(const Expr& x) {
  if (x.type() == Expr::Type::real) return x;
  if (x.node().kind == NodeKind::constant) return x.node().value;
  const auto name = [&](int operand) { return is_like(x, Expr(1) - 1) ? x.node().operands[operand].node().name : ""; };
  if (name(0) == "key" && name(1) == "query") return Expr::variable("lead");
  return name(0) == "query" && name(1) == "key" ? -Expr::variable("lead") : retype(x, f32);
}

Expr part(const Expr& x, int place) { return x.node().operands[place]; }

/// With the factors that a whole tile shares gathered on the right.
Expr product_of(const Expr& a, const Expr& b) {
  if (is_uniform(a) && !is_uniform(b)) return product_of(b, a);
  return is_uniform(b) && is_product(a) && is_uniform(part(a, 1)) ? part(a, 0) * (part(a, 1) * b) : a * b;
}

/// A rule runs once for each score, so it is worth the different rounding.
Expr simplified(Expr::Node node) {
  if (node.kind != NodeKind::pointwise || node.operand_type != Expr::Type::real || node.operands.size() != 2)
    return make_expr(std::move(node));
  for (Expr& operand : node.operands) operand = as_real(operand);
  Expr x = make_expr(std::move(node));
  const Expr a = part(x, 0), b = part(x, 1);
  if (is_product(x)) return product_of(a, b);
  if (is_like(x, Expr(2.0) / 2.0) && is_uniform(b))
    return product_of(a, b.node().kind == NodeKind::constant ? Expr(1 / b.node().value) : 1 / b);
  const bool adds = is_like(x, Expr(1) + 1);
  if (!adds && !is_like(x, Expr(1) - 1)) return x;
  if (is_product(a)) return fma(part(a, 0), part(a, 1), adds ? b : -b);
  return is_product(b) ? fma(adds ? part(b, 0) : -part(b, 0), part(b, 1), a) : x;
}

}  // namespace

bool is_product(const Expr& x) { return is_like(x, Expr(2.0) * 2.0); }
bool is_same_along_row(const Expr& x) { return !reads(x, {"dot", "bias", "distance", "key", "lead"}); }

bool leaves_factor_out(const Traits& traits) {
  return !traits.has_bias && !traits.has_alibi && !traits.score_mod && (traits.has_softcap || traits.positive_scale);
}

Expr score_body(const Traits& traits) {
  Expr score = built_in_body(traits);
  if (!traits.score_mod) return score;
  return rewrite({&traits.score_mod->body, 1}, [&](const Expr& /*original*/, Expr::Node node) {
    return node.kind == NodeKind::variable && node.name == "score" ? score : simplified(std::move(node));
  })[0];
}

double score_unit(const Problem& problem) {
  if (!leaves_factor_out(problem.traits)) return 1;
  return problem.traits.has_softcap ? problem.softcap : problem.scale;
}

KernelSource& add_mask_rule(KernelSource& source, RuleId mask_mod, int first_table) {
  // Precise in every kernel, so that all decide alike.
  KernelSource rule;
  rule.type("Math", "PreciseMath")
      .function(ExprProgram(mask_mod ? mask_mod->body : Expr(true)).device_function("keeps", first_table));
  return source.constant("kHasMaskRule", static_cast<bool>(mask_mod)).nested("MaskRule", rule);
}

}  // namespace warploom::attention_ops
