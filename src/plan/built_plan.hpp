#pragma once

#include "plan/engine.hpp"
#include "warploom/plan.hpp"
#include "warploom/stream.hpp"

namespace warploom {

/// What a `Plan` points to, and what eager calls keep: an engine's launcher with its kernels.
class BuiltPlan {
 public:
  BuiltPlan(const Operation& operation, const PlanOptions& options);

  std::size_t workspace_size(const Operation& operation) const;
  /// Checks that the plan and the workspace fit `operation`, and runs it.
  void run(const Operation& operation, Workspace workspace, Stream stream) const;
  /// Runs an operation with the planned signature, taking scratch memory from the stream's allocator.
  void run_eagerly(const Operation& operation, Stream stream) const;

 private:
  friend class Plan;

  void configure(const Operation& operation, const GpuInfo& gpu, const PlanOptions& options);

  Signature signature_;
  Device device_;
  std::string description_;
  std::string_view engine_ = "reference";
  Config config_;
  std::unique_ptr<Launcher> launcher_;  // Null on the CPU.
  const Gpu* gpu_ = nullptr;            // Null on the CPU, and when compiled for a target.
  std::vector<Kernel> kernels_;
  std::vector<KernelInfo> kernel_infos_;
  std::vector<StageTime> stage_times_;
};

/// The plan for the signature of a GPU operation, which the first such call makes. Later calls take no lock.
const BuiltPlan& eager_plan(const Operation& operation);
void run_eagerly(const Operation& operation, Stream stream);

}  // namespace warploom
