#include "plan/store.hpp"

#include <sys/file.h>

#include <atomic>
#include <cmath>
#include <cstring>
#include <fstream>
#include <mutex>
#include <nlohmann/json.hpp>
#include <set>

#include "core/fail.hpp"
#include "plan/built_plan.hpp"
#include "runtime/bundle.hpp"
#include "runtime/diagnostics.hpp"
#include "runtime/disk_cache.hpp"
#include "runtime/files.hpp"

namespace warploom {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

constexpr std::string_view kFormat = "warploom tuning store";
constexpr int kVersion = 1, kDeepest = 8;
constexpr std::uintmax_t kMostBytes = 64 << 20;
/// Beyond this ratio of row counts the heuristic knows better.
constexpr double kFarthest = 4;

struct Entry {
  std::string gpu, software;
  Survey survey;
  std::vector<StoredChoice> choices;

  auto key() const { return std::tie(gpu, software, survey.operation, survey.sizes, survey.rows); }
};

std::string software() { return fmt::format("Warploom {}, NVRTC {:.8}", version(), kernels_compiler()); }

Json json_of(const Candidate& candidate) {
  Json json{{"plan", candidate.plan}, {"microseconds", std::round(candidate.microseconds * 100) / 100}};
  if (!candidate.library.empty()) json.update({{"library", candidate.library}, {"details", candidate.details}});
  return json;
}

Candidate candidate_from(const Json& json) {
  return {.plan = json.at("plan"),
          .microseconds = json.at("microseconds"),
          .library = json.value("library", ""),
          .details = json.value("details", Config{})};
}

Json json_of(const Entry& entry) {
  Json plans = Json::array();
  for (const Candidate& candidate : entry.survey.candidates) plans.push_back(json_of(candidate));
  return {{"gpu", entry.gpu},
          {"software", entry.software},
          {"operation", entry.survey.operation},
          {"sizes", entry.survey.sizes},
          {"rows", entry.survey.rows},
          {"untuned", json_of(entry.survey.untuned)},
          {"plans", plans}};
}

Entry entry_from(const Json& json) {
  Entry entry{json.at("gpu"),
              json.at("software"),
              {.operation = json.at("operation"),
               .rows = json.at("rows"),
               .sizes = json.at("sizes"),
               .untuned = candidate_from(json.at("untuned")),
               .from_store = true}};
  for (const Json& plan : json.at("plans")) {
    const Candidate& candidate = entry.survey.candidates.emplace_back(candidate_from(plan));
    entry.choices.push_back({interned(PlanOptions::parse(candidate.plan), candidate.library), candidate.library});
  }
  if (entry.choices.empty() || entry.survey.rows < 1) reject("an entry has no plans or no rows");
  return entry;
}

std::vector<Entry> read_entries(const fs::path& path) try {
  if (path.empty() || !fs::exists(path) || fs::file_size(path) == 0) return {};
  if (fs::file_size(path) > kMostBytes) reject("it has {} bytes; the limit is {}", fs::file_size(path), kMostBytes);
  const Json json = Json::parse(std::ifstream(path), [](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
    if (depth > kDeepest) reject("it is nested too deeply");
    return true;
  });
  if (!json.is_object() || json.value("format", "") != kFormat) reject("it is another kind of file");
  if (json.at("version") != kVersion)
    reject("its version is {}; this release reads {}", json.at("version").dump(), kVersion);
  std::vector<Entry> entries;
  for (const Json& entry : json.at("entries")) entries.push_back(entry_from(entry));
  return entries;
} catch (const std::exception& error) {
  reject("The tuning store {} cannot be read: {}", path.string(), error.what());
}

/// The process's copy. Readers hold on to the entries they have, so a change replaces them all.
struct Store {
  Store() : path(environment("WARPLOOM_TUNING_STORE")) {
    if (path.empty() && !DiskCache::standard().directory().empty())
      path = DiskCache::standard().directory() / "tuning.json";
    try {
      replace(read_entries(path));
    } catch (const Error& error) {
      fmt::print(stderr, "warploom: {}. Running untuned.\n", error.what());
      replace({});
    }
  }

  void replace(std::vector<Entry> all) {
    entries = std::make_shared<const std::vector<Entry>>(std::move(all));
    ++changes;
  }

  std::mutex mutex;
  fs::path path;
  std::shared_ptr<const std::vector<Entry>> entries;
  std::atomic<int> changes = 0;
};

Store& store() {
  static Store& only = *new Store;
  return only;
}

const fs::path& writable_path() {
  if (store().path.empty())
    reject("tune: there is no folder for the tuning store; set WARPLOOM_TUNING_STORE to a file");
  return store().path;
}

/// For each of the other sizes, the entries by their rows.
using Shapes = std::map<decltype(TuningSizes::others), std::map<std::int64_t, const Entry*>>;

Shapes shapes_of(const Operation& operation, const std::vector<Entry>& entries) {
  const std::string name = survey_for(operation).operation, own_software = software();
  const std::string gpu = gpu_info(operation.device()).name;
  Shapes shapes;
  for (const Entry& entry : entries) {
    Shapes::key_type sizes;
    if (entry.survey.operation != name || entry.gpu != gpu || entry.software != own_software ||
        entry.survey.sizes.size() != sizes.size())
      continue;
    std::ranges::copy(entry.survey.sizes, sizes.begin());
    shapes[sizes][entry.survey.rows] = &entry;
  }
  return shapes;
}

}  // namespace

std::span<const StoredChoice> stored_choices(const Operation& operation) {
  thread_local struct {
    int changes = 0;
    std::shared_ptr<const std::vector<Entry>> entries;
    std::map<std::tuple<const Family*, int, Signature>, Shapes> shapes;
  } seen;
  if (seen.changes != store().changes) {
    const std::lock_guard lock(store().mutex);
    seen = {store().changes, store().entries, {}};
  }
  if (seen.entries->empty()) return {};
  const std::optional<TuningSizes> sizes = operation.tuning_sizes();
  if (!sizes) return {};
  const std::tuple key(&operation.family(), operation.device().gpu_index, operation.signature());
  auto shapes = seen.shapes.find(key);
  if (shapes == seen.shapes.end()) shapes = seen.shapes.emplace(key, shapes_of(operation, *seen.entries)).first;
  const auto tuned = shapes->second.find(sizes->others);
  if (tuned == shapes->second.end()) return {};
  std::span<const StoredChoice> nearest;
  double least = kFarthest;
  for (const auto& [rows, entry] : tuned->second) {
    const double ratio =
        static_cast<double>(std::max(rows, sizes->rows)) / static_cast<double>(std::min(rows, sizes->rows));
    if (ratio > least) continue;
    least = ratio;
    nearest = entry->choices;
  }
  return nearest;
}

Survey survey_for(const Operation& operation) {
  const TuningSizes sizes = operation.tuning_sizes().value_or(TuningSizes{});
  return {fmt::format("{} ({})", operation.family().name, operation.describe_for_tuning()),
          sizes.rows,
          {sizes.others.begin(), sizes.others.end()}};
}

std::optional<Survey> stored_survey(const Operation& operation) {
  const Entry wanted{gpu_info(operation.device()).name, software(), survey_for(operation)};
  const std::lock_guard lock(store().mutex);
  store().replace(read_entries(writable_path()));
  for (const Entry& entry : *store().entries) {
    if (entry.key() == wanted.key()) return entry.survey;
  }
  return std::nullopt;
}

void store_survey(const Survey& survey, Device device) {
  Entry added{gpu_info(device).name, software(), survey};
  std::set<std::string> engines;
  std::erase_if(added.survey.candidates, [&](const Candidate& candidate) {
    return !candidate.rejection.empty() || !engines.insert(PlanOptions::parse(candidate.plan).engine).second;
  });

  const std::lock_guard lock(store().mutex);
  const fs::path path = fs::weakly_canonical(fs::absolute(writable_path()));
  std::error_code ignored;
  fs::create_directories(path.parent_path(), ignored);
  // The file itself is replaced, so the lock is on another. The system frees it if the process dies.
  const std::shared_ptr<std::FILE> guard(std::fopen((path.string() + ".lock").c_str(), "ae"), [](std::FILE* file) {
    if (file != nullptr) std::fclose(file);
  });
  if (!guard || flock(fileno(guard.get()), LOCK_EX) != 0)
    fail(ErrorKind::unavailable, "The tuning store {} cannot be locked: {}", path.string(), std::strerror(errno));

  std::vector<Entry> entries = read_entries(path);
  std::erase_if(entries, [&](const Entry& entry) { return entry.key() == added.key(); });
  entries.push_back(entry_from(json_of(added)));
  std::ranges::sort(entries, {}, &Entry::key);
  std::vector<std::string> lines;
  lines.reserve(entries.size());
  for (const Entry& entry : entries) lines.push_back(json_of(entry).dump());
  const fs::file_status before = fs::status(path, ignored);
  if (!publish_file(path, fmt::format("{{\"format\": \"{}\", \"version\": {}, \"entries\": [\n{}\n]}}\n", kFormat,
                                      kVersion, fmt::join(lines, ",\n"))))
    fail(ErrorKind::unavailable, "The tuning store {} cannot be written: {}", path.string(), std::strerror(errno));
  if (fs::exists(before)) fs::permissions(path, before.permissions(), ignored);
  store().replace(std::move(entries));
}

std::string tuning_store() {
  const std::lock_guard lock(store().mutex);
  return store().path;
}

void use_tuning_store(const std::string& path) {
  const std::lock_guard lock(store().mutex);
  store().replace(read_entries(path));
  store().path = path;
}

}  // namespace warploom
