#pragma once

#include "expr/node.hpp"
#include "ops/attention/backward/arguments.cuh"
#include "ops/attention/problem.hpp"
#include "plan/engine.hpp"
#include "warploom/attention_backward.hpp"

namespace warploom::attention_ops {

struct BackwardTraits {
  Traits forward;
  std::uint16_t targets = 0;  ///< A bit for each tensor of the score rule whose gradient is wanted.
  bool stores_bias = false;   ///< Each element of the bias belongs to one score.
  bool deterministic = false, has_groups = false;
  bool aligned_inputs = false, mappable_inputs = false;
  bool chunked_gradients = false;  ///< As `chunked_output`, which here covers the output's gradient too.
  DType seed_type{}, gradient_type{}, code_type{};
  bool encodes = false, has_amax = false;  ///< For the gradients of q, k and v.
  bool has_rows = false;                   ///< There are queries and keys.
  bool mappable_codes = false;  ///< q, k, v and the output's gradient are FP8 with scales by head, for the copy engine.
  bool multiplies_codes = false;
};

/// A checked call of `attention_backward`. Its tensors gain axes as those of `Problem` do.
class BackwardProblem final : public Operation {
 public:
  BackwardProblem(const AttentionGradients& gradients, const AttentionSeeds& seeds, const Tensor& out, const Tensor& q,
                  const Tensor& k, const Tensor& v, const AttentionOptions& options, bool planning = false);

  const Family& family() const override;
  Device device() const override { return forward.device(); }
  Signature signature() const override { return Signature(traits); }
  /// `kShort` if a query sees so few keys that clearing and rounding its sums costs more than a second pass.
  int size_class(const GpuInfo& gpu) const override;
  std::string describe() const override;
  bool empty() const override { return false; }  // With no queries, the keys still get zeros.
  void run_reference() const override;
  std::optional<TuningSizes> tuning_sizes() const override;
  std::vector<Tensor> results() const override { return {q, k, v}; }

  Coded coded_seed() const { return {seed, seed_scales, forward.tiled_scales}; }

  Problem forward;
  Tensor seed;
  std::optional<Tensor> lse_seed;
  std::optional<Tensor> seed_scales;
  Tensor q, k, v;  ///< The gradients.
  std::optional<Tensor> scales, amax;
  /// The forward call's q, k and v, and the output's gradient, once those have been widened.
  std::vector<Coded> codes;
  std::optional<Tensor> sinks;
  std::array<std::optional<Tensor>, device::kTargets> targets;
  BackwardTraits traits;

 private:
  void check_targets(const Checker& check, const AttentionGradients& gradients, const AttentionOptions& options);
};

inline const BackwardProblem& as_backward(const Operation& operation) {
  return static_cast<const BackwardProblem&>(operation);
}

const Engine& hopper_backward_engine();
const Engine& portable_backward_engine();

/// What a score's gradient is multiplied by for one tensor of the rule, and where in that tensor's gradient it goes.
struct Term {
  int target;
  Expr derivative;
  std::vector<Expr> indices;
};

std::vector<Term> terms_of(const BackwardTraits& traits);

/// The derivative of a score by its dot product is the product of these two. The second reads only run-time scalars.
std::pair<Expr, Expr> dot_derivative(const Traits& traits);

}  // namespace warploom::attention_ops
