#pragma once

#include "ops/attention/problem.hpp"
#include "warploom/expr.hpp"

namespace warploom::attention_ops {

/// How a dot product becomes a score: `body` times a positive unit. Softmax multiplies by a constant anyway, so a
/// factor that can be left to it costs nothing.
///
/// `body` reads the variables dot, scale, softcap, scale_over_softcap, bias, slope and distance, which is the key's
/// position less that of the row's diagonal.
Expr score_body(const Traits& traits);
double score_unit(const Problem& problem);

}  // namespace warploom::attention_ops
