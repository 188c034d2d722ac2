#include "warploom/attention.hpp"

#include <array>

#include "ops/attention/forward_launch.hpp"
#include "plan/built_plan.hpp"

namespace warploom {

using attention_ops::Problem;

const Family& Problem::family() const {
  static const std::array engines{&hopper_engine(), &portable_engine()};
  static const Family family{"attention", engines};
  return family;
}

void attention(const Tensor& out, const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options,
               Stream stream) {
  run_eagerly(Problem(out, q, k, v, options), stream);
}

AttentionPlan::AttentionPlan(const Tensor& out, const Tensor& q, const Tensor& k, const Tensor& v,
                             const AttentionOptions& options, const PlanOptions& choices)
    : Plan(Problem(out, q, k, v, options, true), choices) {}

void AttentionPlan::run(const Tensor& out, const Tensor& q, const Tensor& k, const Tensor& v,
                        const AttentionOptions& options, Workspace workspace, Stream stream) const {
  built().run(Problem(out, q, k, v, options), workspace, stream);
}

}  // namespace warploom
