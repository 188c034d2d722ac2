#include "graph/graph_operation.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "plan/built_plan.hpp"
#include "plan/store.hpp"

namespace warploom::graph {
namespace {

constexpr int kAutomatic = -1;

class GraphOperation final : public Operation {
 public:
  GraphOperation(const CompiledGraph& graph, Bindings bindings, Device device)
      : graph_(graph), bindings_(bindings), device_(device) {}

  const Family& family() const override;
  Device device() const override { return device_; }
  Signature signature() const override { return Signature(graph_.fingerprint); }
  std::string describe() const override {
    return fmt::format("{} {:.8}", graph_.definition.name, std::string_view(graph_.fingerprint.data(), 8));
  }
  bool empty() const override { return largest().element_count() == 0; }
  void run_reference() const override { call(nullptr).run_reference(); }

  std::optional<TuningSizes> tuning_sizes() const override {
    const Tensor tensor = largest();
    if (graph_.options.batch_invariant || tensor.rank() == 0 || empty()) return std::nullopt;
    if (std::ranges::any_of(bindings_, [](const Binding& one) { return one.tensor && one.tensor->rank() > 4; }))
      return std::nullopt;
    return TuningSizes{tensor.element_count() / tensor.size(-1), {tensor.size(-1), tensor.stride(-1) == 1 ? 1 : 0}};
  }

  std::vector<Tensor> results() const override {
    std::vector<Tensor> all;
    for (const Binding& binding : bindings_) {
      if (is_output(binding) && binding.tensor->element_count() > 0) all.push_back(*binding.tensor);
    }
    return all;
  }

  bool reads_results() const override {
    return std::ranges::any_of(results(), [&](const Tensor& result) {
      return std::ranges::any_of(bindings_, [&](const Binding& other) {
        return other.tensor && !is_output(other) && other.tensor->data() == result.data();
      });
    });
  }

  GraphCall call(const Config* knobs, bool planning = false) const {
    GraphCall made(graph_, bindings_);
    made.prepare(planning, false, knobs);
    return made;
  }

 private:
  bool is_output(const Binding& binding) const {
    return std::ranges::count(graph_.definition.outputs, binding.name, &Named::name) != 0;
  }

  Tensor largest() const {
    const auto count = [](const Binding& one) { return one.tensor ? one.tensor->element_count() : -1; };
    return *std::ranges::max_element(bindings_, {}, count)->tensor;
  }

  const CompiledGraph& graph_;
  Bindings bindings_;
  Device device_;
};

/// Its kernels are the graph's own, which compile when a call is prepared.
struct GraphLauncher final : Launcher {
  explicit GraphLauncher(const Config& chosen)
      : knobs(chosen.empty() ? nullptr : &interned({.config = chosen}, "graph")->config) {}

  std::vector<KernelSource> sources() const override { return {}; }

  std::size_t workspace_size(const Operation& operation) const override {
    return static_cast<const GraphOperation&>(operation).call(knobs, true).workspace_size();
  }

  void launch(const Operation& operation, std::span<const Kernel> /*kernels*/, void* workspace,
              cuda::Stream stream) const override {
    GraphCall call = static_cast<const GraphOperation&>(operation).call(knobs);
    call.set_workspace(workspace);
    GraphCall::launch({&call, 1}, stream);
  }

  const Config* knobs;
};

class FusedEngine final : public Engine {
 public:
  std::string_view name() const override { return "fused"; }
  std::optional<std::string> objection(const Operation& /*operation*/, const GpuInfo& /*gpu*/) const override {
    return std::nullopt;
  }

  std::unique_ptr<Launcher> configure(const Operation& /*operation*/, const GpuInfo& /*gpu*/,
                                      Knobs& knobs) const override {
    Config chosen;
    for (const auto& [name, values] : kTried) {
      if (const int value = knobs.choose(name, kAutomatic, kAutomatic, 64); value != kAutomatic) chosen[name] = value;
    }
    return std::make_unique<GraphLauncher>(chosen);
  }

  std::vector<Config> alternatives(const Operation& /*operation*/, const GpuInfo& /*gpu*/,
                                   std::span<const Knob> /*usual*/) const override {
    std::vector<Config> configs;
    for (const auto& [name, values] : kTried) {
      for (const int value : values) configs.push_back({{name, value}});
    }
    return configs;
  }

 private:
  static inline const std::map<std::string, std::vector<int>> kTried{
      {"vectors", {1, 2, 4, 8}}, {"resident_blocks", {1, 2}}, {"waves", {1, 2}},          {"recompute", {0, 1}},
      {"shared_first", {0, 1}},  {"thread_bits", {6, 8, 9}},  {"row_thread_bits", {7, 8}}};
};

const Family& GraphOperation::family() const {
  static const FusedEngine engine;
  static const std::array<const Engine*, 1> engines{&engine};
  static const Family only{"graph", engines};
  return only;
}

}  // namespace

const Config* chosen_knobs(const CompiledGraph& graph, Bindings bindings, Device device, const Stream* stream) {
  if (!device.is_gpu() || !graph.is_tunable) return nullptr;
  const GraphOperation operation(graph, bindings, device);
  if (stream != nullptr && operation_observer != nullptr && !device.is_target()) {
    operation.call(nullptr);  // Refuses a wrong call before the tuner touches its outputs.
    (*operation_observer)(operation, *stream);
  }
  const PlanOptions* scoped = PlanScope::options_for("graph");
  if (scoped != nullptr ? scoped->config.empty() : stored_choices(operation).empty()) return nullptr;
  return static_cast<const GraphLauncher&>(eager_plan(operation).launcher()).knobs;
}

}  // namespace warploom::graph
