#pragma once

#include "plan/engine.hpp"

namespace warploom {

/// An operation that is one kernel on every GPU, with no knobs and no workspace.
class SingleKernelOperation : public Operation {
 public:
  /// May depend on the signature alone.
  virtual KernelSource source() const = 0;
  virtual void launch(const Kernel& kernel, cuda::Stream stream) const = 0;

 protected:
  static Family family_named(const char* name);
};

/// For kernels whose warps each take every n-th of `tasks`; see device/warp_row.cuh.
LaunchShape warp_per_task(std::int64_t tasks, Device device, int shared_bytes = 0);

}  // namespace warploom
