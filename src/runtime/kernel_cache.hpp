#pragma once

#include <memory>

#include "runtime/compiler.hpp"
#include "runtime/kernel_request.hpp"
#include "warploom/plan.hpp"

namespace warploom {

struct KernelBinary {
  KernelInfo info;  ///< Its name is the entry point's, and is unique to the binary.
  std::shared_ptr<const std::string> cubin;
};

KernelBinary binary_of(const std::string& name, const std::string& origin, CompiledKernel kernel);

struct NamedKernel {
  std::string name;
  CompiledKernel kernel;
  bool was_on_disk = false;
};

NamedKernel read_or_compile(const KernelRequest& request);

/// Looks in memory, in bundles and on disk, and then compiles. Threads compile different kernels at once, and one
/// kernel once. `text` defines the entry point WL_KERNEL_NAME, whose name will start with `stem`.
KernelBinary obtain_kernel(const std::string& stem, const std::string& text, int architecture);

}  // namespace warploom
