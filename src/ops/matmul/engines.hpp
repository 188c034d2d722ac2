#pragma once

#include "ops/matmul/problem.hpp"
#include "plan/engine.hpp"

namespace warploom::matmul_ops {

const Engine& hopper_engine();
const Engine& skinny_engine();
const Engine& portable_engine();
const Engine& cublaslt_engine();
/// The one kernel of its own that that engine may need.
KernelSource cublaslt_helper();

}  // namespace warploom::matmul_ops
