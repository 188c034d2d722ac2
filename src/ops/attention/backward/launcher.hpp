// What the engines of attention's gradients share on the host.
#pragma once

#include "ops/attention/backward/problem.hpp"
#include "ops/attention/forward_launch.hpp"

namespace warploom::attention_ops {

/// One run over all the scores. See `device::PassArguments`.
struct Pass {
  TileShape tile;
  bool makes_first = true, makes_second = false;  ///< The gradient of Q or K; that of V.
  bool sums_queries = false;                      ///< It owns keys, and adds to the gradient of Q with atomics.

  /// Of the tiles of Q and K, and those of V and the output's gradient.
  int first_depth(const Traits& traits) const;
  int second_depth(const Traits& traits) const;
};

/// Prepares the queries, runs the passes, and finishes the gradients that they leave in parts.
class BackwardLauncher : public Launcher {
 public:
  std::vector<KernelSource> sources() const final;
  std::size_t workspace_size(const Operation& operation) const final;
  void launch(const Operation& operation, std::span<const Kernel> kernels, void* workspace,
              cuda::Stream stream) const final;

 protected:
  BackwardLauncher(const BackwardTraits& traits, GpuInfo gpu);

  /// Those that cover the gradients with at most `widest` channels in registers. The one that owns queries is last.
  void choose_passes(int widest, bool sums_queries);
  /// The config fields that both tiers have.
  KernelSource pass_source(std::string_view name, std::string_view file, const Pass& pass) const;

  virtual KernelSource source_of(std::size_t pass) const = 0;
  virtual void launch_pass(std::size_t pass, const BackwardProblem& problem, const device::PassArguments& arguments,
                           std::int64_t tiles, const Kernel& kernel, cuda::Stream stream) const = 0;

  BackwardTraits traits_;
  GpuInfo gpu_;
  std::vector<Pass> passes_;
  int heads_per_tile_ =
      0;  ///< The most query heads whose gradients a tile of keys adds up. Zero decides at each launch.

 private:
  class Call;
  /// Where `sources` puts these kernels, counted from the end of the passes.
  enum Helper { kPrepare, kSum, kQueue, kRound };
  static constexpr int kSumRun = 1024;

  KernelSource query_source(std::string_view name, std::string_view file) const;
  device::TermUse term_use(const Pass& pass) const;

  std::pair<Expr, Expr> derivative_;
};

/// The traits that the passes meet. With `multiplies_codes` they take the dot products and the flows from FP8.
BackwardTraits restaged(BackwardTraits traits, bool multiplies_codes);
/// Puts before `passes`, which are for those traits, the kernels that widen inputs and clear the gradients' amax.
std::unique_ptr<Launcher> with_restaging(std::unique_ptr<Launcher> passes, const BackwardTraits& traits,
                                         bool multiplies_codes);

}  // namespace warploom::attention_ops
