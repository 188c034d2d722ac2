#include "runtime/disk_cache.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cstring>

#include "runtime/diagnostics.hpp"
#include "runtime/files.hpp"
#include "runtime/hash.hpp"

namespace warploom {
namespace {

namespace fs = std::filesystem;

// An entry is the magic, a checksum of the key and of all that follows, the sizes of the parts, and the parts.
constexpr std::string_view kMagic = "warploom kernel 1\n";
constexpr std::size_t kChecksumBytes = 32, kMaxEntryBytes = std::size_t{256} << 20;
using PartSizes = std::array<std::uint32_t, 3>;

bool is_private(const struct stat& status) { return status.st_uid == geteuid() && (status.st_mode & 022) == 0; }

std::string read_private_file(const fs::path& path) {
  const int file = open(path.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
  if (file < 0) return "";
  struct stat status {};
  std::string bytes;
  if (fstat(file, &status) == 0 && is_private(status) && static_cast<std::size_t>(status.st_size) <= kMaxEntryBytes) {
    bytes.resize(status.st_size);
    if (read(file, bytes.data(), bytes.size()) != status.st_size) bytes.clear();
  }
  close(file);
  return bytes;
}

fs::path standard_root() {
  if (fs::path chosen = environment("WARPLOOM_CACHE_DIR"); !chosen.empty()) return chosen;
  if (const fs::path base = environment("XDG_CACHE_HOME"); base.is_absolute()) return base / "warploom";
  const fs::path home = environment("HOME");
  return home.empty() ? home : home / ".cache" / "warploom";
}

}  // namespace

DiskCache::DiskCache(const fs::path& root) {
  if (root.empty()) return;
  std::error_code ignored;
  const fs::path directory = fs::absolute(root, ignored) / fmt::format("kernels-{}", geteuid());
  fs::create_directories(root, ignored);
  mkdir(directory.c_str(), 0700);
  struct stat status {};
  if (lstat(directory.c_str(), &status) == 0 && S_ISDIR(status.st_mode) && is_private(status)) {
    directory_ = directory;
  } else {
    log_line("the disk cache is off: {} is not a folder that only this user can write", directory.string());
  }
}

const DiskCache& DiskCache::standard() {
  static const DiskCache cache(standard_root());
  return cache;
}

std::optional<CompiledKernel> DiskCache::find(const std::string& key) const {
  if (directory_.empty()) return std::nullopt;
  const std::string bytes = read_private_file(directory_ / key);
  if (bytes.empty()) return std::nullopt;
  const std::size_t body_start = kMagic.size() + kChecksumBytes;
  PartSizes sizes{};
  if (bytes.size() >= body_start + sizeof sizes && bytes.starts_with(kMagic) &&
      bytes.compare(kMagic.size(), kChecksumBytes, hash_hex(key + bytes.substr(body_start))) == 0) {
    std::memcpy(sizes.data(), &bytes[body_start], sizeof sizes);
    const std::size_t cubin = body_start + sizeof sizes, ptx = cubin + sizes[0], report = ptx + sizes[1];
    if (report + sizes[2] == bytes.size()) {
      return CompiledKernel{bytes.substr(cubin, sizes[0]), bytes.substr(ptx, sizes[1]), bytes.substr(report)};
    }
  }
  log_line("the cache entry {} is damaged and will be replaced", key);
  return std::nullopt;
}

void DiskCache::store(const std::string& key, const CompiledKernel& kernel) const {
  if (directory_.empty()) return;
  const auto size = [](const std::string& part) { return static_cast<std::uint32_t>(part.size()); };
  const PartSizes sizes{size(kernel.cubin), size(kernel.ptx), size(kernel.report)};
  const std::string body = std::string(reinterpret_cast<const char*>(sizes.data()), sizeof sizes) + kernel.cubin +
                           kernel.ptx + kernel.report;
  if (!publish_file(directory_ / key, std::string(kMagic) + hash_hex(key + body) + body)) {
    log_line("could not write {} to the cache in {}", key, directory_.string());
  }
}

}  // namespace warploom
