// Factors that a kernel cannot read as they are get rewritten into the workspace first.
#pragma once

#include "ops/matmul/problem.hpp"
#include "runtime/kernel.hpp"
#include "runtime/kernel_source.hpp"

namespace warploom::matmul_ops {

/// `hopper_widening` is the Hopper kernel with its own widening of the weights.
enum class Tier { hopper, hopper_widening, warp };

class Staging {
 public:
  Staging(const Traits& given, Tier tier, int architecture);

  /// What the product kernel sees.
  const Traits& traits() const { return staged_; }
  /// The kernel gets codes for weights, and widens them itself.
  bool leaves_codes() const { return staged_.a.bits() > staged_.b.bits(); }
  bool rewrites(bool right) const { return steps_[right ? 1 : 0] != Step::none; }
  /// Tensor cores' sums are moved to float32 at each stage.
  bool promotes() const;
  std::int64_t depth(const Problem& problem) const;

  void add_sources(std::vector<KernelSource>& sources) const;
  std::size_t workspace_size(const Problem& problem) const;
  /// Makes `problem` refer to the rewritten factors. `kernels` are those of `add_sources`.
  void run(Problem& problem, std::span<const Kernel> kernels, std::byte* workspace, cuda::Stream stream) const;

 private:
  enum class Step { none, copy, widen };

  Tensor target_for(const Matrices& source, bool right, void* address) const;
  void rewrite(Matrices& matrices, bool right, const Kernel& kernel, std::byte*& workspace, cuda::Stream stream) const;

  Traits given_, staged_;
  std::array<Step, 2> steps_{};
  bool splits_floats_ = false;
};

/// The fields that kernels know a factor by.
KernelSource format_fields(const FactorTraits& traits);

}  // namespace warploom::matmul_ops
