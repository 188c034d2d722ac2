#pragma once

#include "plan/engine.hpp"
#include "warploom/plan.hpp"
#include "warploom/stream.hpp"
#include "warploom/tuning.hpp"

namespace warploom {

/// What a `Plan` points to, and what eager calls keep: an engine's launcher with its kernels.
class BuiltPlan {
 public:
  BuiltPlan(const Operation& operation, const PlanOptions& options);

  std::size_t workspace_size(const Operation& operation) const;
  /// Checks that the plan and the workspace fit `operation`, and runs it.
  void run(const Operation& operation, Workspace workspace, Stream stream) const;
  /// Runs an operation with the planned signature, taking any memory that it lacks from the stream's allocator.
  void run_eagerly(const Operation& operation, Stream stream, Workspace workspace = {}) const;

  const Launcher& launcher() const { return *launcher_; }
  /// None on the CPU.
  std::vector<KernelRequest> requests() const;
  /// Not timed.
  Candidate summary(const Operation& operation) const;

 private:
  friend class Plan;

  void configure(const Operation& operation, const GpuInfo& gpu, const PlanOptions& options);
  /// Gives whether the workspace is within the limit.
  bool configure(const Operation& operation, const GpuInfo& gpu, const Engine& engine, const Config& config,
                 std::size_t max_workspace);

  void launch(const Operation& operation, void* workspace, Stream stream) const;

  Signature signature_;
  PlanOptions options_;
  Device device_;
  std::string description_;
  std::string_view engine_ = "reference";
  Config config_;
  std::vector<Knob> knobs_;
  std::string library_;
  std::unique_ptr<Launcher> launcher_;  // Null on the CPU.
  const Gpu* gpu_ = nullptr;            // Null on the CPU, and when compiled for a target.
  int architecture_ = 0;
  std::vector<Kernel> kernels_;
  std::vector<SharedRequest> rehearsed_;  // In their place, on a `target_gpu`.
  std::vector<KernelInfo> kernel_infos_;
  std::vector<StageTime> stage_times_;
};

/// A GPU as engines are to see it.
GpuInfo within_limits(GpuInfo gpu, const PlanOptions& options);

/// The plan that a scope, the tuning store or the heuristic gives a GPU operation. The first such call makes it, and
/// later ones take no lock.
const BuiltPlan& eager_plan(const Operation& operation);

/// One copy of equal options with equal tags, which lasts as long as the process.
const PlanOptions* interned(const PlanOptions& options, std::string_view tag);

/// The workspace that `run_eagerly` would use.
std::size_t eager_workspace_size(const Operation& operation);

/// Takes scratch memory from the stream's allocator unless `workspace` is enough.
void run_eagerly(const Operation& operation, Stream stream, Workspace workspace = {});

/// If set, sees each of this thread's GPU operations before it runs.
extern thread_local const std::function<void(const Operation&, Stream)>* operation_observer;

}  // namespace warploom
