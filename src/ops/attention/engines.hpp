#pragma once

#include "ops/attention/problem.hpp"
#include "plan/engine.hpp"

namespace warploom::attention_ops {

const Engine& decode_engine();
/// Decode for a batch's short sequences, and a forward engine for the rest.
const Engine& mixed_engine();
const Engine& hopper_engine();
const Engine& portable_engine();

inline const Problem& as_problem(const Operation& operation) { return static_cast<const Problem&>(operation); }

/// Puts before a forward launcher the kernels that store new tokens and rotate queries, if the call has such steps.
std::unique_ptr<Launcher> with_token_steps(std::unique_ptr<Launcher> forward, const Traits& traits);

}  // namespace warploom::attention_ops
