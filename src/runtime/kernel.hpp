#pragma once

#include "runtime/gpu.hpp"
#include "runtime/kernel_cache.hpp"

namespace warploom {

struct LaunchShape {
  int blocks = 1;
  int threads = 32;
  int shared_bytes = 0;
  int cluster_size = 1;
};

/// A kernel loaded on one GPU. It takes a single struct, by value.
///
/// From Hopper on, it may start while the previous kernel in the stream is finishing. Every kernel therefore calls
/// `wait_for_previous_kernel` before it touches global memory.
class Kernel {
 public:
  Kernel(const KernelBinary& binary, const Gpu& gpu);

  /// The GPU's context must be current.
  template <class Arguments>
  void launch(const LaunchShape& shape, const Arguments& arguments, cuda::Stream stream) const {
    launch_untyped(shape, &arguments, stream);
  }

 private:
  void launch_untyped(const LaunchShape& shape, const void* arguments, cuda::Stream stream) const;

  cuda::Function function_;
  bool overlaps_previous_;
};

}  // namespace warploom
