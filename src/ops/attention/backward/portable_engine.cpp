#include "ops/attention/backward/launcher.hpp"

namespace warploom::attention_ops {
namespace {

class PortableBackwardLauncher final : public BackwardLauncher {
 public:
  PortableBackwardLauncher(const BackwardTraits& traits, const GpuInfo& gpu, Knobs& knobs)
      : BackwardLauncher(traits, gpu) {
    const Traits& forward = traits.forward;
    const bool wide_type = forward.element == f32;
    choose_passes(wide_type ? 128 : 256, false);
    for (Pass& pass : passes_) {
      const int sums =
          ((pass.makes_first ? pass.first_depth(forward) : 0) + (pass.makes_second ? pass.second_depth(forward) : 0)) /
          pass.tile.slices;
      pass.tile.rows = 64;
      pass.tile.keys = wide_type || sums > 128 ? 32 : 64;
      int& stages = stages_.emplace_back(2);
      // Two blocks on a multiprocessor hide each other's waits.
      const auto fits = [&](int blocks) { return blocks * shared_bytes(pass, stages) <= gpu.shared_bytes_per_block; };
      if (!fits(2)) pass.tile.keys = 32;
      while (!fits(1) && pass.tile.rows > 16)
        (pass.tile.keys > 16 ? pass.tile.keys : stages > 1 ? stages : pass.tile.rows) /= 2;
      knobs.require(fits(1), "its tiles exceed shared memory");
    }
  }

 private:
  int shared_bytes(const Pass& pass, int stages) const {
    const Traits& traits = traits_.forward;
    const int row = (pass.first_depth(traits) + pass.second_depth(traits)) * size_of(traits.element);
    return pass.tile.rows * row + stages * pass.tile.keys * (row + (traits.element == f32 ? 32 : 0));
  }

  KernelSource source_of(std::size_t pass) const override {
    return pass_source("attention_backward_portable", "ops/attention/backward/portable_kernel.cuh", passes_[pass])
        .constant("kWarps", passes_[pass].tile.rows / 16)
        .constant("kStages", stages_[pass])
        .constant("kHasSpareRegisters", false)
        .constant("kAlignedInputs", traits_.aligned_inputs)
        .constant("kSharedBytes", shared_bytes(passes_[pass], stages_[pass]));
  }

  void launch_pass(std::size_t pass, const BackwardProblem& /*problem*/, const device::PassArguments& arguments,
                   std::int64_t tiles, const Kernel& kernel, cuda::Stream stream) const override {
    kernel.launch({static_cast<int>(tiles), 2 * passes_[pass].tile.rows, shared_bytes(passes_[pass], stages_[pass])},
                  arguments, stream);
  }

  std::vector<int> stages_;
};

class PortableBackwardEngine final : public Engine {
 public:
  std::string_view name() const override { return "portable"; }

  std::optional<std::string> objection(const Operation& operation, const GpuInfo& gpu) const override {
    return portable_engine().objection(as_backward(operation).forward, gpu);
  }

  std::unique_ptr<Launcher> configure(const Operation& operation, const GpuInfo& gpu, Knobs& knobs) const override {
    const BackwardTraits& traits = as_backward(operation).traits;
    return with_restaging(std::make_unique<PortableBackwardLauncher>(restaged(traits, false), gpu, knobs), traits,
                          false);
  }
};

}  // namespace

const Engine& portable_backward_engine() {
  static const PortableBackwardEngine engine;
  return engine;
}

}  // namespace warploom::attention_ops
