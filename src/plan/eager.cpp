#include <unordered_map>

#include "plan/built_plan.hpp"
#include "runtime/diagnostics.hpp"
#include "runtime/once_map.hpp"

namespace warploom {
namespace {

struct PlanKey {
  const Family* family;
  int gpu_index, size_class;
  Signature signature;

  friend bool operator==(const PlanKey&, const PlanKey&) = default;
  friend bool operator<(const PlanKey& a, const PlanKey& b) {
    return std::tuple(a.family, a.gpu_index, a.size_class, a.signature.bytes()) <
           std::tuple(b.family, b.gpu_index, b.size_class, b.signature.bytes());
  }
};

struct HashSignature {
  std::size_t operator()(const PlanKey& key) const { return std::hash<std::string_view>()(key.signature.bytes()); }
};

}  // namespace

const BuiltPlan& eager_plan(const Operation& operation) {
  static auto& shared_plans = *new OnceMap<PlanKey, BuiltPlan>;
  thread_local std::unordered_map<PlanKey, const BuiltPlan*, HashSignature> plans;
  const PlanKey key{&operation.family(), operation.device().gpu_index, operation.size_class(), operation.signature()};
  const BuiltPlan*& plan = plans[key];
  if (plan == nullptr) plan = &shared_plans.get(key, [&] { return BuiltPlan(operation, {}); });
  return *plan;
}

void run_eagerly(const Operation& operation, Stream stream) {
  if (operation.empty()) return;
  const ProfilerRange range(operation.family().name);
  if (!operation.device().is_gpu()) return operation.run_reference();
  eager_plan(operation).run_eagerly(operation, stream);
}

}  // namespace warploom
