#pragma once

#include <memory>

#include "runtime/compiler.hpp"
#include "warploom/plan.hpp"

namespace warploom {

struct KernelBinary {
  KernelInfo info;  ///< Its name is the entry point's, and is unique to the binary.
  std::shared_ptr<const std::string> cubin;
};

/// Looks in memory, then on disk, then compiles. Threads compile different kernels at once, and one kernel once.
/// `text` defines the entry point WL_KERNEL_NAME, whose name will start with `stem`.
KernelBinary obtain_kernel(const std::string& stem, const std::string& text, int architecture);

}  // namespace warploom
