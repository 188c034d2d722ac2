// The plans of calls that make none of their own.
#include <unordered_map>

#include "core/fail.hpp"
#include "plan/built_plan.hpp"
#include "plan/store.hpp"
#include "runtime/diagnostics.hpp"
#include "runtime/once_map.hpp"

namespace warploom {
namespace {

struct PlanKey {
  const Family* family;
  int gpu_index, size_class;
  const PlanOptions* options;
  TuningSizes sizes;  ///< Only under a limit on the workspace, which depends on them.
  Signature signature;

  friend bool operator==(const PlanKey&, const PlanKey&) = default;
  friend bool operator<(const PlanKey& a, const PlanKey& b) {
    return std::tuple(a.family, a.gpu_index, a.size_class, a.options, a.sizes, a.signature.bytes()) <
           std::tuple(b.family, b.gpu_index, b.size_class, b.options, b.sizes, b.signature.bytes());
  }
};

struct HashSignature {
  std::size_t operator()(const PlanKey& key) const {
    return std::hash<std::string_view>()(key.signature.bytes()) + key.size_class;
  }
};

/// What `make` gave the first time. It may be null.
template <class Make>
const BuiltPlan* remembered(const PlanKey& key, const Make& make) {
  static auto& shared_plans = *new OnceMap<PlanKey, std::unique_ptr<BuiltPlan>>;
  thread_local std::unordered_map<PlanKey, const BuiltPlan*, HashSignature> plans;
  const auto found = plans.find(key);
  return found != plans.end() ? found->second : plans[key] = shared_plans.get(key, make).get();
}

/// A stored choice may have been made for another epilogue or release of a library, or been edited.
std::unique_ptr<BuiltPlan> build_if_valid(const Operation& operation, const StoredChoice& choice) try {
  auto plan = std::make_unique<BuiltPlan>(operation, *choice.options);
  if (plan->summary(operation).library == choice.library) return plan;
  return nullptr;
} catch (const Error& error) {
  if (error.kind() != ErrorKind::invalid_argument) throw;
  log_line("passing over a tuned plan: {}", error.what());
  return nullptr;
}

struct ScopeEntry {
  std::string family;
  const PlanOptions* options;
};

/// The innermost first. Python's generators can end one out of order, or on another thread.
thread_local std::vector<std::weak_ptr<const ScopeEntry>> scopes;

}  // namespace

thread_local const std::function<void(const Operation&, Stream)>* operation_observer = nullptr;

const PlanOptions* interned(const PlanOptions& options, std::string_view tag) {
  static auto& all = *new OnceMap<std::string, PlanOptions>;
  return &all.get(fmt::format("{} {} {} {} {}", options.max_workspace, options.max_shared_bytes,
                              options.max_multiprocessors, plan_text(options.engine, options.config), tag),
                  [&] { return options; });
}

PlanScope::PlanScope(std::string family, const PlanOptions& options) {
  within_limits({}, options);  // Refuses limits that make no sense.
  if (options.target != 0) reject("PlanScope: a target is given; calls run on their own GPU");
  if (family.empty() && (!options.engine.empty() || !options.config.empty()))
    reject("PlanScope: an engine or a knob is given; expected the family that has it too");
  const auto entry = std::make_shared<const ScopeEntry>(ScopeEntry{std::move(family), interned(options, "scope")});
  std::erase_if(scopes, [](const auto& scope) { return scope.expired(); });
  scopes.insert(scopes.begin(), entry);
  entry_ = entry;
}

const PlanOptions* PlanScope::options_for(std::string_view family) {
  for (const auto& scope : scopes) {
    if (const auto open = scope.lock(); open && (open->family.empty() || open->family == family)) return open->options;
  }
  return nullptr;
}

const BuiltPlan& eager_plan(const Operation& operation) {
  PlanKey key{&operation.family(), operation.device().gpu_index, 0, nullptr, {}, operation.signature()};
  const PlanOptions* scoped = PlanScope::options_for(key.family->name);
  const GpuInfo& gpu = gpu_info(operation.device());
  if (scoped == nullptr) {
    for (const StoredChoice& choice : stored_choices(operation)) {
      key.options = choice.options;
      if (const BuiltPlan* plan = remembered(key, [&] { return build_if_valid(operation, choice); })) return *plan;
    }
  } else if (scoped->max_workspace != SIZE_MAX) {
    key.sizes = operation.tuning_sizes().value_or(TuningSizes{});
  }
  key.options = scoped;
  key.size_class = scoped == nullptr ? operation.size_class(gpu) : operation.size_class(within_limits(gpu, *scoped));
  return *remembered(
      key, [&] { return std::make_unique<BuiltPlan>(operation, scoped != nullptr ? *scoped : PlanOptions{}); });
}

std::size_t eager_workspace_size(const Operation& operation) {
  return operation.empty() || !operation.device().is_gpu() ? 0 : eager_plan(operation).workspace_size(operation);
}

void run_eagerly(const Operation& operation, Stream stream, Workspace workspace) {
  if (operation.empty()) return;
  const ProfilerRange range(operation.family().name);
  if (!operation.device().is_gpu()) return operation.run_reference();
  if (operation_observer != nullptr && !operation.device().is_target()) (*operation_observer)(operation, stream);
  eager_plan(operation).run_eagerly(operation, stream, workspace);
}

}  // namespace warploom
