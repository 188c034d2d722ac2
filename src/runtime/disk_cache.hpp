#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "runtime/compiler.hpp"
#include "warploom/kernels.hpp"

namespace warploom {

/// Compiled kernels on disk, a checksummed file each. Nothing here throws: any trouble is a miss.
class DiskCache {
 public:
  /// Uses a folder for this user inside `root`. Kernels are code, so the cache is off if anyone else can write there.
  explicit DiskCache(const std::filesystem::path& root, std::uint64_t most_bytes = UINT64_MAX);

  /// WARPLOOM_CACHE_DIR, else `warploom` in the user's cache folder.
  static const DiskCache& standard();

  /// Empty if the cache is off.
  const std::filesystem::path& directory() const { return directory_; }
  std::optional<CompiledKernel> find(const std::string& key) const;
  void store(const std::string& key, const CompiledKernel& kernel) const;
  /// See `cached_kernels` and `prune_cache`.
  std::vector<CachedKernel> entries() const;
  void prune(std::uint64_t most_bytes) const;

 private:
  std::filesystem::path directory_;
  std::uint64_t most_bytes_;
};

}  // namespace warploom
