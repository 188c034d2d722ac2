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
#include "runtime/record.hpp"
#include "runtime/sealed.hpp"
#include "warploom/kernels.hpp"

namespace warploom {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kKind = "warploom bundle ", kFirstLine = "warploom bundle 1\n";
constexpr std::size_t kMostBytes = std::size_t{1} << 30, kHeaderParts = 2;
enum Field { kKey, kArchitecture, kName, kReport, kCubin, kFields };

class Bundles {
 public:
  static Bundles& all() {
    static auto& bundles = *new Bundles(environment("WARPLOOM_BUNDLE"));
    return bundles;
  }

  /// Nothing is added unless all of it is whole.
  BundleInfo load(const fs::path& path) {
    const std::string bytes = read_file(path, kMostBytes);
    if (!bytes.starts_with(kKind)) reject("{} is not a bundle", path.string());
    if (bytes.size() >= kFirstLine.size() && !bytes.starts_with(kFirstLine))
      reject("{} is a bundle in a newer format, or damaged; this release reads format 1", path.string());
    const auto parts = unseal(kFirstLine, "", bytes);
    if (!parts || parts->size() % kFields != kHeaderParts) reject("{} is damaged or cut short", path.string());
    if (parts->front() != templates_hash())
      reject("{} was compiled by another build of Warploom; record the run and compile it again", path.string());

    const std::lock_guard lock(mutex_);
    if (compiler_.empty()) compiler_ = (*parts)[1];
    std::set<int> architectures;
    for (auto own = parts->begin() + kHeaderParts; own != parts->end(); own += kFields) {
      int architecture = 0;
      std::from_chars(own[kArchitecture].begin(), own[kArchitecture].end(), architecture);
      architectures.insert(architecture);
      kernels_.emplace(own[kKey], binary_of(std::string(own[kName]), "bundle",
                                            {.cubin = std::string(own[kCubin]), .report = std::string(own[kReport])}));
    }
    return {static_cast<int>(parts->size() / kFields), {architectures.begin(), architectures.end()}, bytes.size()};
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

BundleInfo compile_bundle(const fs::path& bundle, std::span<const fs::path> records) {
  std::map<std::string, KernelRequest> distinct;
  for (const fs::path& record : records) {
    std::error_code ignored;
    if (fs::equivalent(record, bundle, ignored)) reject("the bundle would overwrite the record {}", record.string());
    for (const KernelRequest& request : read_record(record)) distinct.emplace(request.key(), request);
  }
  if (distinct.empty()) reject("the records have no kernels; run a program on a GPU with WARPLOOM_RECORD set");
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
  const std::string bytes = seal(kFirstLine, "", parts);
  if (bytes.size() > kMostBytes) reject("the bundle would have {} bytes; the limit is {}", bytes.size(), kMostBytes);
  if (!publish_file(bundle, bytes)) reject("{} cannot be written", bundle.string());
  // A server seldom runs as the user who built it.
  fs::permissions(bundle, fs::perms::group_read | fs::perms::others_read, fs::perm_options::add);
  std::set<int> architectures;
  for (const auto& [key, request] : requests) architectures.insert(request.architecture);
  return {static_cast<int>(requests.size()), {architectures.begin(), architectures.end()}, bytes.size()};
}

}  // namespace warploom
