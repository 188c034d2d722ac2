#pragma once

#include "ops/attention/problem.hpp"
#include "runtime/kernel_source.hpp"
#include "warploom/expr.hpp"

namespace warploom::attention_ops {

/// How a dot product becomes a score: `body` times a positive unit. Softmax multiplies by a constant anyway, so a
/// factor that can be left to it costs nothing.
///
/// `body` reads the members of `device::ScoreInputs` as variables.
Expr score_body(const Traits& traits);
double score_unit(const Problem& problem);

/// If not, the unit is one.
bool leaves_factor_out(const Traits& traits);

// Questions about a part of the body.
bool is_product(const Expr& x);
bool is_same_along_row(const Expr& x);

/// Adds the functor `MaskRule::keeps`, whose tensors follow `first_table` others.
KernelSource& add_mask_rule(KernelSource& source, RuleId mask_mod, int first_table);

}  // namespace warploom::attention_ops
