// Where compiled kernels come from: bundles, the cache on disk, and NVRTC.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "warploom/export.hpp"

namespace warploom {

struct BundleInfo {
  int kernels = 0;
  std::vector<int> architectures;
  std::uint64_t bytes = 0;
};

/// Compiles, in parallel and with no GPU, each kernel that the runs behind `records` used, and each that `calls` needs
/// on a `target_gpu`. A run keeps a record in the file that WARPLOOM_RECORD names.
WARPLOOM_API BundleInfo compile_bundle(const std::filesystem::path& bundle,
                                       std::span<const std::filesystem::path> records,
                                       const std::function<void()>& calls = {});

/// Takes kernels from this bundle from now on, as from the one that WARPLOOM_BUNDLE names. Those need no NVRTC.
/// A bundle is code: load only one that you trust.
WARPLOOM_API BundleInfo load_bundle(const std::filesystem::path& bundle);

/// Makes a call fail if it needs a kernel that is neither loaded nor in a bundle, as WARPLOOM_STRICT=1 does.
WARPLOOM_API void forbid_compiling(bool forbidden = true);

struct CachedKernel {
  std::filesystem::path path;
  std::uint64_t bytes = 0;
  std::filesystem::file_time_type last_used{};
};

/// The most recently used first.
WARPLOOM_API std::vector<CachedKernel> cached_kernels();
/// Deletes the least recently used until at most this many bytes are left. The tuning store stays.
WARPLOOM_API void prune_cache(std::uint64_t most_bytes);

}  // namespace warploom
