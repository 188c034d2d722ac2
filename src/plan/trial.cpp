#include "plan/trial.hpp"

#include "runtime/kernel_views.hpp"

namespace warploom {

Trial::Trial(const Operation& operation, Stream stream, const BuiltPlan& trusted, std::size_t workspace_size)
    : operation_(operation),
      gpu_(Gpu::of(operation.device())),
      scope_(gpu_),
      stream_(stream.handle),
      results_(operation.results()),
      workspace_(u8, {static_cast<std::int64_t>(workspace_size)}, operation.device()),
      cache_filler_(u8, {std::int64_t{2} * gpu_.info().l2_bytes}, operation.device()),
      differs_(i32, {}, operation.device()) {
  for (const Tensor& result : results_) {
    originals_.emplace_back(result.dtype(), result.shape(), result.device());
    expected_.emplace_back(result.dtype(), result.shape(), result.device());
  }
  inspect_results(device::kSave, originals_);
  run_afresh(trusted);
  inspect_results(device::kSave, expected_);
}

bool Trial::is_right(const BuiltPlan& plan) const {
  run_afresh(plan);
  const int zero = 0;
  check(driver().synchronize_stream(stream_), "run a candidate");
  check(driver().copy(differs_.data(), &zero, sizeof zero), "clear a flag");
  check(driver().synchronize_context(), "clear a flag");
  inspect_results(device::kCompare, expected_);
  return differs_.values()[0] == 0;
}

double Trial::microseconds(const BuiltPlan& plan) const {
  // Reading leaves no dirty lines to be written back later, and gives the host time to queue the launch.
  inspect(device::kRead, cache_filler_, nullptr);
  const Workspace workspace{workspace_.data(), static_cast<std::size_t>(workspace_.element_count())};
  return timer_.microseconds(stream_, [&] { plan.run_eagerly(operation_, stream_, workspace); });
}

void Trial::run_afresh(const BuiltPlan& plan) const {
  inspect_results(operation_.reads_results() ? device::kRestore : device::kPoison, originals_);
  plan.run_eagerly(operation_, stream_, {workspace_.data(), static_cast<std::size_t>(workspace_.element_count())});
}

void Trial::inspect_results(device::Inspection inspection, const std::vector<Array>& copies) const {
  for (std::size_t i = 0; i < results_.size(); ++i) inspect(inspection, results_[i], copies[i].data());
}

void Trial::inspect(device::Inspection inspection, Tensor tensor, void* copy) const {
  const KernelSource source = KernelSource("inspect", "plan/inspect_kernel.cuh").type("Element", tensor.dtype());
  const Kernel kernel(obtain_kernel(source.name(), source.text(), gpu_.info().architecture), gpu_);
  while (tensor.rank() < 4) tensor = tensor.unsqueeze(0);
  // Engines add in different orders, and so may round to neighbouring numbers.
  const float tolerance = tensor.dtype() == i32 ? 0 : size_of(tensor.dtype()) == 1 ? 0.1F : 0.02F;
  kernel.launch({8 * gpu_.info().multiprocessors, 256},
                device::InspectArguments{inspection, by_head(tensor), tensor.size(1), tensor.size(2), tensor.size(3),
                                         tensor.element_count(), copy, tolerance, static_cast<int*>(differs_.data())},
                stream_);
}

}  // namespace warploom
