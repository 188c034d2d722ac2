#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "runtime/compiler.hpp"

namespace warploom {

/// Compiled kernels on disk, a checksummed file each. Nothing here throws: any trouble is a miss.
class DiskCache {
 public:
  /// Uses a folder for this user inside `root`. Kernels are code, so the cache is off if anyone else can write there.
  explicit DiskCache(const std::filesystem::path& root);

  /// WARPLOOM_CACHE_DIR, else `warploom` in the user's cache folder.
  static const DiskCache& standard();

  /// Empty if the cache is off.
  const std::filesystem::path& directory() const { return directory_; }
  std::optional<CompiledKernel> find(const std::string& key) const;
  void store(const std::string& key, const CompiledKernel& kernel) const;

 private:
  std::filesystem::path directory_;
};

}  // namespace warploom
