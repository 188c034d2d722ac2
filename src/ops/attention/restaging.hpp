// What runs before an engine's own kernels, so that they meet only inputs that they can read.
#pragma once

#include <functional>

#include "ops/attention/forward_launch.hpp"

namespace warploom::attention_ops {

/// Puts copies of inputs at the start of a workspace. Each step takes the next kernel; with none, it only lays them
/// out.
class Restager {
 public:
  Restager(void* workspace, std::span<const Kernel> kernels, cuda::Stream stream)
      : base_(reinterpret_cast<std::uintptr_t>(workspace)), kernels_(kernels), stream_(stream) {}

  static KernelSource clear_source();
  void clear(const Tensor& floats);

  static KernelSource widen_source(DType from, DType to);
  Tensor widen(const Coded& from, DType to);

  static std::vector<KernelSource> quantize_sources(const Traits& traits);
  /// Gives `problem` codes and scales in place of its inputs.
  void quantize(Problem& problem);

  std::size_t bytes() const { return bytes_; }

 private:
  void* take(std::size_t bytes);
  /// Row-major, but for rows that are padded to whole chunks.
  Tensor take_rows(const Dims& shape, DType type, Device device);
  const Kernel* next_kernel() { return kernels_.empty() ? nullptr : &kernels_[used_++]; }

  std::uintptr_t base_;
  std::span<const Kernel> kernels_;
  cuda::Stream stream_;
  std::size_t bytes_ = 0, used_ = 0;
};

/// `restage` gives the call that `inner` is to run, and takes the kernels of `sources` in order.
template <class Call>
class RestagedLauncher final : public Launcher {
 public:
  using Restage = std::function<Call(Call, Restager&)>;

  RestagedLauncher(std::unique_ptr<Launcher> inner, std::vector<KernelSource> sources, Restage restage)
      : inner_(std::move(inner)), sources_(std::move(sources)), restage_(std::move(restage)) {}

  std::vector<KernelSource> sources() const override {
    std::vector<KernelSource> all = inner_->sources();
    all.insert(all.end(), sources_.begin(), sources_.end());
    return all;
  }

  std::size_t workspace_size(const Operation& operation) const override {
    Restager restager(nullptr, {}, {});
    const Call call = restage_(static_cast<const Call&>(operation), restager);
    return restager.bytes() + (call.empty() ? 0 : inner_->workspace_size(call));
  }

  void launch(const Operation& operation, std::span<const Kernel> kernels, void* workspace,
              cuda::Stream stream) const override {
    Restager restager(workspace, kernels.last(sources_.size()), stream);
    const Call call = restage_(static_cast<const Call&>(operation), restager);
    if (call.empty()) return;
    inner_->launch(call, kernels.first(kernels.size() - sources_.size()),
                   static_cast<std::byte*>(workspace) + restager.bytes(), stream);
  }

 private:
  std::unique_ptr<Launcher> inner_;
  std::vector<KernelSource> sources_;
  Restage restage_;
};

/// The traits once q, k and v are in bfloat16, as `Restager::widen` leaves them.
Traits widened(Traits traits);

/// Which steps a forward engine wants.
struct ForwardSteps {
  bool widens = false, quantizes = false, aligns_bias = false;

  Traits after(Traits traits) const;
  /// `forward` is for the traits `after` these steps.
  std::unique_ptr<Launcher> before(std::unique_ptr<Launcher> forward, const Traits& traits) const;
};

}  // namespace warploom::attention_ops
