#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "warploom/export.hpp"

namespace warploom {

/// An engine's knobs, such as tile sizes, by name.
using Config = std::map<std::string, int, std::less<>>;

/// Choices that Warploom otherwise makes by itself.
struct WARPLOOM_API PlanOptions {
  std::string engine{};  ///< Empty: the first engine that accepts the call.
  Config config{};       ///< Knobs left out keep the engine's choice.
  /// Compile for this architecture (90 for an H100) and need no GPU. Such a plan fills the kernel cache and reports
  /// on its kernels, but does not run.
  int target = 0;
  // Limits. Zero multiprocessors or shared bytes is all that the GPU has.
  std::size_t max_workspace = SIZE_MAX;
  int max_shared_bytes = 0;
  int max_multiprocessors = 0;

  /// Reads "engine" or "engine:knob=value,knob=value".
  static PlanOptions parse(std::string_view text);
  /// Reads what `Plan::save` gave. The same plan, made with the result, needs no NVRTC. Another build of Warploom
  /// compiles its own kernels. They are code: load only what you trust.
  static PlanOptions load(std::string_view bytes);
};

/// A knob's value, and the values that it takes: `low`, `low + step`, ... up to `high`. Not all of them combine.
struct Knob {
  std::string name;
  int value, low, high, step;
};

struct KernelInfo {
  std::string name;
  std::string origin;  ///< "memory", "bundle", "disk" or "compiled".
  int registers = 0;
  int spilled_bytes = 0;          ///< Per thread, in local memory.
  bool serialised_wgmma = false;  ///< The compiler had to wait after each asynchronous product.
};

/// Host time of one step of making a plan.
struct StageTime {
  std::string stage;
  double microseconds = 0;
};

class BuiltPlan;
class Operation;

/// An operation with its engine chosen and its kernels loaded. Cheap to copy, and safe to run from many threads.
/// Each family derives from it to add `run`.
class WARPLOOM_API Plan {
 public:
  std::string_view engine() const;
  const Config& config() const;
  std::span<const Knob> knobs() const;
  std::span<const KernelInfo> kernels() const;
  std::span<const StageTime> stage_times() const;
  /// Scratch bytes needed at the sizes that the plan was made with.
  std::size_t workspace_size() const { return workspace_size_; }
  /// The engine and its knobs, in the form that `PlanOptions::parse` reads.
  std::string to_string() const;
  /// Those choices, and the kernels.
  std::string save() const;

 protected:
  Plan(const Operation& operation, const PlanOptions& options);
  const BuiltPlan& built() const { return *built_; }

 private:
  std::shared_ptr<const BuiltPlan> built_;
  std::size_t workspace_size_ = 0;
};

/// Scratch memory on the plan's device, aligned to 16 bytes. Its contents do not matter, and calls that may run at the
/// same time need one each.
struct Workspace {
  void* data = nullptr;
  std::size_t bytes = 0;
};

}  // namespace warploom
