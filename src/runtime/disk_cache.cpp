#include "runtime/disk_cache.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>

#include "core/fail.hpp"
#include "runtime/diagnostics.hpp"
#include "runtime/files.hpp"
#include "runtime/sealed.hpp"

namespace warploom {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kFirstLine = "warploom kernel 2\n";
constexpr std::size_t kMaxEntryBytes = std::size_t{256} << 20;

/// A kernel's name ends in a hash. A writer that was killed leaves that with an extension.
bool is_entry(const fs::path& path) {
  const std::string stem = path.stem();
  return stem.size() > 33 && stem.find_last_not_of("0123456789abcdef") == stem.size() - 33 &&
         stem[stem.size() - 33] == '_';
}

std::uint64_t standard_limit() {
  const std::string text = environment("WARPLOOM_CACHE_MIB");
  std::uint32_t mebibytes = 2048;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), mebibytes);
  if (!text.empty() && (error != std::errc() || end != text.data() + text.size()))
    reject("WARPLOOM_CACHE_MIB is '{}'; expected a whole number of mebibytes", text);
  return std::uint64_t{mebibytes} << 20;
}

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

DiskCache::DiskCache(const fs::path& root, std::uint64_t most_bytes) : most_bytes_(most_bytes) {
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
  static const DiskCache cache(standard_root(), standard_limit());
  return cache;
}

std::optional<CompiledKernel> DiskCache::find(const std::string& key) const {
  if (directory_.empty()) return std::nullopt;
  const std::string bytes = read_private_file(directory_ / key);
  if (bytes.empty()) return std::nullopt;
  if (const auto parts = unseal(kFirstLine, key, bytes); parts && parts->size() == 3) {
    std::error_code ignored;
    fs::last_write_time(directory_ / key, fs::file_time_type::clock::now(), ignored);
    return CompiledKernel{std::string((*parts)[0]), std::string((*parts)[1]), std::string((*parts)[2])};
  }
  log_line("the cache entry {} is damaged and will be replaced", key);
  return std::nullopt;
}

void DiskCache::store(const std::string& key, const CompiledKernel& kernel) const {
  if (directory_.empty()) return;
  const std::array<std::string_view, 3> parts{kernel.cubin, kernel.ptx, kernel.report};
  if (!publish_file(directory_ / key, seal(kFirstLine, key, parts)))
    log_line("could not write {} to the cache in {}", key, directory_.string());
  prune(most_bytes_);
}

std::vector<CachedKernel> DiskCache::entries() const {
  std::vector<CachedKernel> all;
  // Other processes add and delete entries meanwhile.
  std::error_code failed, gone;
  for (fs::directory_iterator file(directory_, failed); file != fs::directory_iterator(); file.increment(failed)) {
    const std::uint64_t bytes = file->file_size(gone);
    if (!gone && is_entry(*file)) all.push_back({*file, bytes, file->last_write_time(gone)});
  }
  std::ranges::sort(all, std::greater(), &CachedKernel::last_used);
  return all;
}

void DiskCache::prune(std::uint64_t most_bytes) const {
  std::error_code ignored;
  for (std::uint64_t total = 0; const CachedKernel& entry : entries()) {
    total += entry.bytes;
    if (total > most_bytes) fs::remove(entry.path, ignored);
  }
}

std::vector<CachedKernel> cached_kernels() { return DiskCache::standard().entries(); }
void prune_cache(std::uint64_t most_bytes) { DiskCache::standard().prune(most_bytes); }

}  // namespace warploom
