// Kernels that were compiled ahead of time.
#pragma once

#include <optional>

#include "runtime/kernel_cache.hpp"
#include "warploom/kernels.hpp"

namespace warploom {

struct Bundle {
  std::string bytes;
  BundleInfo info;
};

/// Compiles them in parallel. Repeats count once.
Bundle make_bundle(const std::vector<KernelRequest>& all);
/// Nothing is added unless all of it is whole. Gives nothing if another build of Warploom made it.
std::optional<BundleInfo> add_bundle(std::string_view bytes, std::string_view subject);

/// From any bundle that has been loaded.
std::optional<KernelBinary> find_in_bundles(const KernelRequest& request);

/// The fingerprint of the NVRTC that made the first bundle, or else of this machine's.
std::string kernels_compiler();

}  // namespace warploom
