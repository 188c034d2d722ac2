#pragma once

#include <memory>

#include "runtime/compiler.hpp"
#include "runtime/kernel_source.hpp"
#include "warploom/plan.hpp"

namespace warploom {

struct KernelBinary {
  KernelInfo info;  ///< Its name is the entry point's, and is unique to the binary.
  std::shared_ptr<const std::string> cubin;
};

/// Looks in memory, then on disk, then compiles. Threads compile different kernels at once, and one kernel once.
KernelBinary obtain_kernel(const KernelSource& source, int architecture);

}  // namespace warploom
