// A bundle's parts are the templates' hash, the compiler's fingerprint, and then `kFields` for each kernel.
#include "runtime/bundle.hpp"

#include <charconv>
#include <map>
#include <mutex>
#include <set>

#include "core/fail.hpp"
#include "core/parallel.hpp"
#include "runtime/diagnostics.hpp"
#include "runtime/files.hpp"
#include "runtime/sealed.hpp"

namespace warploom {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kKind = "bundle";
constexpr std::size_t kHeaderParts = 2;
enum Field { kKey, kArchitecture, kName, kReport, kCubin, kFields };

class Bundles {
 public:
  static Bundles& all() {
    static auto& bundles = *new Bundles(environment("WARPLOOM_BUNDLE"));
    return bundles;
  }

  BundleInfo load(const fs::path& path) {
    const std::optional<BundleInfo> info = add(read_file(path, kMostSealedBytes), path.string());
    if (!info) reject("{} was compiled by another build of Warploom; compile it again", path.string());
    return *info;
  }

  std::optional<BundleInfo> add(std::string_view bytes, std::string_view subject) {
    const std::vector<std::string_view> parts = unseal_as(kKind, bytes, subject);
    if (parts.size() % kFields != kHeaderParts) reject("{} is damaged or cut short", subject);
    if (parts.front() != templates_hash()) return std::nullopt;

    const std::lock_guard lock(mutex_);
    if (compiler_.empty()) compiler_ = parts[1];
    std::set<int> architectures;
    for (auto own = parts.begin() + kHeaderParts; own != parts.end(); own += kFields) {
      int architecture = 0;
      std::from_chars(own[kArchitecture].begin(), own[kArchitecture].end(), architecture);
      architectures.insert(architecture);
      kernels_.emplace(own[kKey], binary_of(std::string(own[kName]), "bundle",
                                            {.cubin = std::string(own[kCubin]), .report = std::string(own[kReport])}));
    }
    return BundleInfo{
        static_cast<int>(parts.size() / kFields), {architectures.begin(), architectures.end()}, bytes.size()};
  }

  std::optional<KernelBinary> find(const std::string& key) {
    const std::lock_guard lock(mutex_);
    const auto found = kernels_.find(key);
    return found == kernels_.end() ? std::nullopt : std::optional(found->second);
  }

  std::string compiler() {
    const std::lock_guard lock(mutex_);
    return compiler_;
  }

 private:
  explicit Bundles(const fs::path& first) {
    if (!first.empty()) load(first);
  }

  std::mutex mutex_;
  std::map<std::string, KernelBinary> kernels_;
  std::string compiler_;
};

}  // namespace

std::optional<KernelBinary> find_in_bundles(const KernelRequest& request) { return Bundles::all().find(request.key()); }

std::string kernels_compiler() {
  const std::string bundled = Bundles::all().compiler();
  return bundled.empty() ? compiler_identity().fingerprint : bundled;
}

BundleInfo load_bundle(const fs::path& bundle) { return Bundles::all().load(bundle); }

std::optional<BundleInfo> add_bundle(std::string_view bytes, std::string_view subject) {
  return Bundles::all().add(bytes, subject);
}

Bundle make_bundle(const std::vector<KernelRequest>& all) {
  std::map<std::string, KernelRequest> distinct;
  for (const KernelRequest& request : all) distinct.emplace(request.key(), request);
  const std::vector<std::pair<std::string, KernelRequest>> requests(distinct.begin(), distinct.end());
  std::vector<std::array<std::string, kFields>> entries(requests.size());
  run_in_parallel(requests.size(), [&](std::size_t i) {
    const auto& [key, request] = requests[i];
    NamedKernel made = read_or_compile(request);
    entries[i] = {key, std::to_string(request.architecture), made.name, made.kernel.report,
                  std::move(made.kernel.cubin)};
  });

  std::vector<std::string_view> parts{templates_hash(), compiler_identity().fingerprint};
  for (const auto& entry : entries) parts.insert(parts.end(), entry.begin(), entry.end());
  const std::string bytes = seal_as(kKind, parts);
  std::set<int> architectures;
  for (const auto& [key, request] : requests) architectures.insert(request.architecture);
  return {bytes, {static_cast<int>(requests.size()), {architectures.begin(), architectures.end()}, bytes.size()}};
}

}  // namespace warploom
