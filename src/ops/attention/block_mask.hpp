#pragma once

#include "ops/attention/problem.hpp"
#include "runtime/kernel.hpp"
#include "runtime/kernel_source.hpp"

namespace warploom::attention_ops {

/// The block mask that a call derives for itself, in its workspace, from its mask and its rule.
class DerivedBlocks {
 public:
  explicit DerivedBlocks(const Problem& problem);

  /// Adds the kernel, if calls with these traits may need it.
  static void add_source(std::vector<KernelSource>& sources, const Traits& traits);

  /// A multiple of 16.
  std::size_t bytes() const;
  /// Gives the blocks for kernels to follow: these, the caller's, or none. The kernel is the last of `kernels`.
  device::Strided prepare(std::span<const Kernel> kernels, void* memory, cuda::Stream stream) const;

 private:
  const Problem& problem_;
  Dims scores_{0, 0, 0, 0};  ///< With size one along the axes that change nothing.
};

}  // namespace warploom::attention_ops
