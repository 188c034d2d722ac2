// Kernels that were compiled ahead of time.
#pragma once

#include <optional>

#include "runtime/kernel_cache.hpp"

namespace warploom {

/// From any bundle that has been loaded.
std::optional<KernelBinary> find_in_bundles(const KernelRequest& request);

/// The fingerprint of the NVRTC that made the first bundle, or else of this machine's.
std::string kernels_compiler();

}  // namespace warploom
