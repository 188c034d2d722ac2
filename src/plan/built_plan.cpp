#include "plan/built_plan.hpp"

#include <algorithm>
#include <future>

#include "core/fail.hpp"
#include "runtime/diagnostics.hpp"
#include "runtime/scratch.hpp"

namespace warploom {
namespace {

std::vector<KernelBinary> obtain_kernels(const std::vector<KernelRequest>& sources) {
  std::vector<std::future<KernelBinary>> pending;
  pending.reserve(sources.size());
  for (const KernelRequest& source : sources) {
    const auto policy = pending.empty() ? std::launch::deferred : std::launch::async;
    pending.push_back(std::async(policy, obtain_kernel, source.stem, source.text, source.architecture));
  }
  std::vector<KernelBinary> binaries;
  binaries.reserve(sources.size());
  for (auto& binary : pending) binaries.push_back(binary.get());
  return binaries;
}

}  // namespace

BuiltPlan::BuiltPlan(const Operation& operation, const PlanOptions& options)
    : signature_(operation.signature()),
      options_(options),
      device_(operation.device()),
      description_(operation.describe()) {
  const char* family = operation.family().name;
  if (!device_.is_gpu() && options.target == 0) {
    if ((!options.engine.empty() && options.engine != engine_) || !options.config.empty()) {
      reject("{}: the engine is '{}', but CPU tensors run only 'reference', which has no knobs", family,
             options.engine);
    }
    return;
  }
  const ProfilerRange range("plan");
  Stopwatch stopwatch;
  const auto finish_stage = [&](const char* stage) { stage_times_.push_back({stage, stopwatch.lap()}); };
  if (options.target == 0) gpu_ = &Gpu::of(device_);
  const GpuInfo gpu = within_limits(gpu_ != nullptr ? gpu_->info() : typical_gpu(options.target), options);
  finish_stage("open the GPU");
  configure(operation, gpu, options);
  finish_stage("choose an engine");
  architecture_ = gpu.architecture;
  const std::vector<KernelRequest> sources = requests();
  finish_stage("generate source");
  if (gpu_ != nullptr && gpu_->is_target()) {
    for (const KernelRequest& source : sources) rehearsed_.push_back(std::make_shared<const KernelRequest>(source));
    return;
  }
  const std::vector<KernelBinary> binaries = obtain_kernels(sources);
  finish_stage("compile or find kernels");
  for (const KernelBinary& binary : binaries) {
    kernel_infos_.push_back(binary.info);
    if (gpu_ != nullptr) kernels_.emplace_back(binary, *gpu_);
  }
  finish_stage("load kernels");
}

std::vector<KernelRequest> BuiltPlan::requests() const {
  std::vector<KernelRequest> all;
  for (const KernelSource& source : launcher_ ? launcher_->sources() : std::vector<KernelSource>{})
    all.push_back({source.name(), source.text(), architecture_});
  return all;
}

void BuiltPlan::launch(const Operation& operation, void* workspace, Stream stream) const {
  if (gpu_->is_target()) {
    std::ranges::for_each(rehearsed_, note_rehearsed);
  } else {
    launcher_->launch(operation, kernels_, workspace, stream.handle);
  }
}

bool BuiltPlan::configure(const Operation& operation, const GpuInfo& gpu, const Engine& engine, const Config& config,
                          std::size_t max_workspace) {
  engine_ = engine.name();
  Knobs knobs(engine_, config);
  launcher_ = engine.configure(operation, gpu, knobs);
  config_ = knobs.finish();
  knobs_ = knobs.ranges();
  library_ = engine.library();
  return max_workspace == SIZE_MAX || workspace_size(operation) <= max_workspace;
}

void BuiltPlan::configure(const Operation& operation, const GpuInfo& gpu, const PlanOptions& options) {
  const Family& family = operation.family();
  std::vector<const Engine*> engines(family.engines.begin(), family.engines.end());
  std::stable_partition(engines.begin(), engines.end(),
                        [&](const Engine* engine) { return engine->suits(operation.size_class(gpu)); });
  const bool is_free = options.engine.empty() && options.config.empty();
  std::vector<std::string> objections;
  for (const Engine* engine : engines) {
    std::optional<std::string> objection = options.engine.empty() || options.engine == engine->name()
                                               ? engine->objection(operation, gpu)
                                               : "not asked for";
    try {
      const auto fits = [&](const Config& config) {
        return configure(operation, gpu, *engine, config, options.max_workspace);
      };
      if (!objection && !fits(options.config) &&
          (!options.config.empty() ||
           std::ranges::none_of(engine->alternatives(operation, gpu, std::vector(knobs_)), fits)))
        objection = fmt::format("needs {} bytes of workspace", workspace_size(operation));
    } catch (const Error& error) {
      // An engine's own choices fail only under a limit, which another engine may meet.
      if (!is_free || error.kind() != ErrorKind::invalid_argument) throw;
      objection = error.what();
    }
    if (!objection)
      return log_line("{} ({}) on {}: {}", family.name, description_, gpu.name, plan_text(engine_, config_));
    objections.push_back(fmt::format("{}: {}", engine->name(), *objection));
    log_line("{} ({}): passing over {}", family.name, description_, objections.back());
  }
  reject("{}: no engine{} runs this call on {} ({})", family.name,
         options.engine.empty() ? "" : fmt::format(" named '{}'", options.engine), gpu.name,
         fmt::join(objections, "; "));
}

std::size_t BuiltPlan::workspace_size(const Operation& operation) const {
  return launcher_ && !operation.empty() ? launcher_->workspace_size(operation) : 0;
}

void BuiltPlan::run(const Operation& operation, Workspace workspace, Stream stream) const {
  const char* family = operation.family().name;
  if (launcher_ && gpu_ == nullptr)
    reject("{}: this plan was compiled for a target; make it without one to run it", family);
  if (operation.empty()) return;
  // The reference has nothing to specialise, but a plan behaves the same on every device.
  if (operation.device() != device_ || operation.signature() != signature_) {
    reject("{}: the call is ({}) on {}; the plan was made for ({}) on {}", family, operation.describe(),
           to_string(operation.device()), description_, to_string(device_));
  }
  const std::size_t needed = workspace_size(operation);
  if (needed > 0 && !device_.is_target() &&
      (workspace.bytes < needed || workspace.data == nullptr ||
       reinterpret_cast<std::uintptr_t>(workspace.data) % 16 != 0)) {
    reject("{}: the workspace is {} bytes at {}; expected {} bytes at a multiple of 16", family, workspace.bytes,
           workspace.data, needed);
  }
  const ProfilerRange range(family);
  if (!launcher_) return operation.run_reference();
  const ContextScope scope(*gpu_);
  launch(operation, workspace.data, stream);
}

void BuiltPlan::run_eagerly(const Operation& operation, Stream stream, Workspace workspace) const {
  const ContextScope scope(*gpu_);
  const std::size_t needed = launcher_->workspace_size(operation);
  const Scratch scratch(needed <= workspace.bytes ? 0 : needed, device_, stream);
  launch(operation, needed <= workspace.bytes ? workspace.data : scratch.data(), stream);
}

Candidate BuiltPlan::summary(const Operation& operation) const {
  const ContextScope scope(*gpu_);
  return {.plan = plan_text(engine_, config_),
          .knobs = knobs_,
          .kernels = kernel_infos_,
          .workspace_size = workspace_size(operation),
          .library = library_,
          .details = launcher_->details(operation)};
}

GpuInfo within_limits(GpuInfo gpu, const PlanOptions& options) {
  if (options.max_multiprocessors < 0 || options.max_multiprocessors == 1 || options.max_shared_bytes < 0) {
    reject("max_multiprocessors is {} and max_shared_bytes is {}; expected at least 2 and 1, or zero for no limit",
           options.max_multiprocessors, options.max_shared_bytes);
  }
  if (options.max_multiprocessors > 0) gpu.multiprocessors = std::min(gpu.multiprocessors, options.max_multiprocessors);
  if (options.max_shared_bytes > 0)
    gpu.shared_bytes_per_block = std::min(gpu.shared_bytes_per_block, options.max_shared_bytes);
  return gpu;
}

Plan::Plan(const Operation& operation, const PlanOptions& options)
    : built_(std::make_shared<const BuiltPlan>(operation, options)),
      workspace_size_(built_->workspace_size(operation)) {}

std::string_view Plan::engine() const { return built_->engine_; }
const Config& Plan::config() const { return built_->config_; }
std::span<const Knob> Plan::knobs() const { return built_->knobs_; }
std::span<const KernelInfo> Plan::kernels() const { return built_->kernel_infos_; }
std::span<const StageTime> Plan::stage_times() const { return built_->stage_times_; }
std::string Plan::to_string() const { return plan_text(engine(), config()); }

}  // namespace warploom
