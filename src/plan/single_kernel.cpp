#include "plan/single_kernel.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"

namespace warploom {
namespace {

class SingleKernelLauncher final : public Launcher {
 public:
  explicit SingleKernelLauncher(KernelSource source) : source_(std::move(source)) {}

  std::vector<KernelSource> sources() const override { return {source_}; }
  std::size_t workspace_size(const Operation& /*operation*/) const override { return 0; }

  void launch(const Operation& operation, std::span<const Kernel> kernels, void* /*workspace*/,
              cuda::Stream stream) const override {
    static_cast<const SingleKernelOperation&>(operation).launch(kernels[0], stream);
  }

 private:
  KernelSource source_;
};

class SingleKernelEngine final : public Engine {
 public:
  std::string_view name() const override { return "portable"; }

  std::optional<std::string> objection(const Operation& /*operation*/, const GpuInfo& /*gpu*/) const override {
    return std::nullopt;
  }

  std::unique_ptr<Launcher> configure(const Operation& operation, const GpuInfo& /*gpu*/,
                                      Knobs& /*knobs*/) const override {
    return std::make_unique<SingleKernelLauncher>(static_cast<const SingleKernelOperation&>(operation).source());
  }
};

}  // namespace

Family SingleKernelOperation::family_named(const char* name) {
  static const SingleKernelEngine engine;
  static const std::array<const Engine*, 1> engines{&engine};
  return {name, engines};
}

LaunchShape warp_per_task(std::int64_t tasks, Device device, int shared_bytes) {
  constexpr int kWarps = 4;
  return {
      static_cast<int>(std::clamp<std::int64_t>(divide_up(tasks, kWarps), 1, 64 * gpu_info(device).multiprocessors)),
      32 * kWarps, shared_bytes};
}

}  // namespace warploom
