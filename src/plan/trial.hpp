#pragma once

#include "plan/built_plan.hpp"
#include "plan/inspect_arguments.cuh"
#include "runtime/handles.hpp"
#include "warploom/array.hpp"

namespace warploom {

/// Runs plans on one call's tensors, to check and time them.
class Trial {
 public:
  /// `trusted` gives the results that the others must match.
  Trial(const Operation& operation, Stream stream, const BuiltPlan& trusted, std::size_t workspace_size);

  bool is_right(const BuiltPlan& plan) const;
  /// Of one run, with nothing of its own in the cache.
  double microseconds(const BuiltPlan& plan) const;
  /// Gives the results the values that they had before.
  void restore() const { inspect_results(device::kRestore, originals_); }

 private:
  void run_afresh(const BuiltPlan& plan) const;
  void inspect_results(device::Inspection inspection, const std::vector<Array>& copies) const;
  void inspect(device::Inspection inspection, Tensor tensor, void* copy) const;

  const Operation& operation_;
  const Gpu& gpu_;
  ContextScope scope_;
  cuda::Stream stream_;
  std::vector<Tensor> results_;
  std::vector<Array> originals_, expected_;
  Array workspace_, cache_filler_, differs_;
  GpuTimer timer_;
};

}  // namespace warploom
