#include "plan/built_plan.hpp"

#include <future>

#include "core/fail.hpp"
#include "runtime/diagnostics.hpp"
#include "runtime/scratch.hpp"

namespace warploom {
namespace {

std::vector<KernelBinary> obtain_kernels(const std::vector<KernelSource>& sources, int architecture) {
  std::vector<std::future<KernelBinary>> pending;
  pending.reserve(sources.size());
  for (const KernelSource& source : sources) {
    const auto policy = pending.empty() ? std::launch::deferred : std::launch::async;
    pending.push_back(std::async(policy, obtain_kernel, source.name(), source.text(), architecture));
  }
  std::vector<KernelBinary> binaries;
  binaries.reserve(sources.size());
  for (auto& binary : pending) binaries.push_back(binary.get());
  return binaries;
}

}  // namespace

BuiltPlan::BuiltPlan(const Operation& operation, const PlanOptions& options)
    : signature_(operation.signature()), device_(operation.device()), description_(operation.describe()) {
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
  const GpuInfo gpu = gpu_ != nullptr ? gpu_->info() : typical_gpu(options.target);
  finish_stage("open the GPU");
  configure(operation, gpu, options);
  finish_stage("choose an engine");
  const std::vector<KernelSource> sources = launcher_->sources();
  finish_stage("generate source");
  const std::vector<KernelBinary> binaries = obtain_kernels(sources, gpu.architecture);
  finish_stage("compile or find kernels");
  for (const KernelBinary& binary : binaries) {
    kernel_infos_.push_back(binary.info);
    if (gpu_ != nullptr) kernels_.emplace_back(binary, *gpu_);
  }
  finish_stage("load kernels");
}

void BuiltPlan::configure(const Operation& operation, const GpuInfo& gpu, const PlanOptions& options) {
  const Family& family = operation.family();
  std::vector<std::string> objections;
  for (const Engine* engine : family.engines) {
    const bool wanted =
        options.engine.empty() ? engine->suits(operation.size_class()) : options.engine == engine->name();
    if (const auto objection = wanted                   ? engine->objection(operation, gpu)
                               : options.engine.empty() ? "slower at these sizes"
                                                        : "not asked for") {
      objections.push_back(fmt::format("{}: {}", engine->name(), *objection));
      log_line("{} ({}): passing over {}", family.name, description_, objections.back());
      continue;
    }
    engine_ = engine->name();
    Knobs knobs(engine_, options.config);
    launcher_ = engine->configure(operation, gpu, knobs);
    config_ = knobs.finish();
    log_line("{} ({}) on {}: {}", family.name, description_, gpu.name, plan_text(engine_, config_));
    return;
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
  if (needed > 0 && (workspace.bytes < needed || workspace.data == nullptr ||
                     reinterpret_cast<std::uintptr_t>(workspace.data) % 16 != 0)) {
    reject("{}: the workspace is {} bytes at {}; expected {} bytes at a multiple of 16", family, workspace.bytes,
           workspace.data, needed);
  }
  const ProfilerRange range(family);
  if (!launcher_) return operation.run_reference();
  const ContextScope scope(*gpu_);
  launcher_->launch(operation, kernels_, workspace.data, stream.handle);
}

void BuiltPlan::run_eagerly(const Operation& operation, Stream stream) const {
  const ContextScope scope(*gpu_);
  const Scratch scratch(launcher_->workspace_size(operation), device_, stream);
  launcher_->launch(operation, kernels_, scratch.data(), stream.handle);
}

Plan::Plan(const Operation& operation, const PlanOptions& options)
    : built_(std::make_shared<const BuiltPlan>(operation, options)),
      workspace_size_(built_->workspace_size(operation)) {}

std::string_view Plan::engine() const { return built_->engine_; }
const Config& Plan::config() const { return built_->config_; }
std::span<const KernelInfo> Plan::kernels() const { return built_->kernel_infos_; }
std::span<const StageTime> Plan::stage_times() const { return built_->stage_times_; }
std::string Plan::to_string() const { return plan_text(engine(), config()); }

}  // namespace warploom
