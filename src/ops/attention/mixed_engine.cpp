#include <algorithm>

#include "ops/attention/engines.hpp"

namespace warploom::attention_ops {
namespace {

/// Both halves are always launched, and each finds its own sequences on the device.
class MixedLauncher final : public Launcher {
 public:
  MixedLauncher(std::unique_ptr<Launcher> forward, std::unique_ptr<Launcher> decode)
      : forward_(std::move(forward)), decode_(std::move(decode)), forward_kernels_(forward_->sources().size()) {}

  std::vector<KernelSource> sources() const override {
    std::vector<KernelSource> sources = forward_->sources();
    std::ranges::copy(decode_->sources(), std::back_inserter(sources));
    return sources;
  }

  /// One half has finished with the workspace before the other begins.
  std::size_t workspace_size(const Operation& operation) const override {
    const Problem problem = divided(operation);
    return std::max(forward_->workspace_size(problem), decode_->workspace_size(problem));
  }

  void launch(const Operation& operation, std::span<const Kernel> kernels, void* workspace,
              cuda::Stream stream) const override {
    const Problem problem = divided(operation);
    forward_->launch(problem, kernels.first(forward_kernels_), workspace, stream);
    decode_->launch(problem, kernels.subspan(forward_kernels_), workspace, stream);
  }

 private:
  static Problem divided(const Operation& operation) {
    Problem problem = as_problem(operation);
    problem.decode_up_to = kFewQueries;
    return problem;
  }

  std::unique_ptr<Launcher> forward_, decode_;
  std::size_t forward_kernels_;
};

class MixedEngine final : public Engine {
 public:
  std::string_view name() const override { return "mixed"; }
  bool suits(int size_class) const override { return size_class == kMixed; }

  std::optional<std::string> objection(const Operation& operation, const GpuInfo& gpu) const override {
    if (!as_problem(operation).traits.ragged) return "needs lengths on the device";
    if (as_problem(operation).traits.quantized_type != boolean) return "does not quantise";
    return decode_engine().objection(operation, gpu);
  }

  std::unique_ptr<Launcher> configure(const Operation& operation, const GpuInfo& gpu, Knobs& knobs) const override {
    const Engine& forward = hopper_engine().objection(operation, gpu) ? portable_engine() : hopper_engine();
    auto first = forward.configure(operation, gpu, knobs);
    return std::make_unique<MixedLauncher>(std::move(first), decode_engine().configure(operation, gpu, knobs));
  }
};

}  // namespace

const Engine& mixed_engine() {
  static const MixedEngine engine;
  return engine;
}

}  // namespace warploom::attention_ops
