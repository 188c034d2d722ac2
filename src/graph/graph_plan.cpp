#include <algorithm>
#include <utility>

#include "core/fail.hpp"
#include "graph/graph_operation.hpp"
#include "runtime/diagnostics.hpp"
#include "runtime/scratch.hpp"

namespace warploom {
namespace {

using graph::GraphCall;

/// Neighbouring calls with the same variant share launches.
void run_calls(const CompiledGraph& graph, std::span<GraphCall> calls, const std::optional<Workspace>& workspace,
               Stream stream) {
  const ProfilerRange range(graph.definition.name.c_str());
  if (calls[0].variant() == nullptr) {
    for (const GraphCall& call : calls) call.run_reference();
    return;
  }
  std::size_t needed = 0;
  for (const GraphCall& call : calls) needed += call.workspace_size();
  if (workspace && needed > 0 && !calls[0].device().is_target() &&
      (workspace->bytes < needed || workspace->data == nullptr ||
       reinterpret_cast<std::uintptr_t>(workspace->data) % 16 != 0)) {
    reject("{}: the workspace is {} bytes at {}; expected {} bytes at a multiple of 16", graph.definition.name,
           workspace->bytes, workspace->data, needed);
  }
  const ContextScope scope(*calls[0].variant()->gpu);
  const Scratch scratch(workspace ? 0 : needed, calls[0].device(), stream);
  auto* memory = static_cast<std::byte*>(workspace ? workspace->data : scratch.data());
  for (GraphCall& call : calls) call.set_workspace(std::exchange(memory, memory + call.workspace_size()));
  for (auto first = calls.begin(); first != calls.end();) {
    const auto end =
        std::find_if(first, calls.end(), [&](const GraphCall& call) { return call.variant() != first->variant(); });
    GraphCall::launch({std::exchange(first, end), end}, stream);
  }
}

/// With no `stream` it only plans.
GraphCall prepared(const CompiledGraph& graph, Bindings bindings, const Stream* stream, bool many = false) {
  GraphCall call(graph, bindings);
  call.prepare(stream == nullptr, many, many ? nullptr : graph::chosen_knobs(graph, bindings, call.device(), stream));
  return call;
}

}  // namespace

std::span<const Port> GraphPlan::inputs() const {
  return std::span(compiled_->ports).first(compiled_->definition.inputs.size());
}
std::span<const Port> GraphPlan::outputs() const { return std::span(compiled_->ports).subspan(inputs().size()); }

std::vector<Dims> GraphPlan::output_shapes(Bindings inputs) const {
  const GraphCall call(*compiled_, inputs);
  std::vector<Dims> shapes;
  shapes.reserve(outputs().size());
  for (auto port = std::ssize(this->inputs()); port < std::ssize(compiled_->ports); ++port)
    shapes.push_back(call.shape_of_port(static_cast<int>(port)));
  return shapes;
}

void GraphPlan::run(Bindings bindings, Stream stream) const {
  GraphCall call = prepared(*compiled_, bindings, &stream);
  run_calls(*compiled_, {&call, 1}, std::nullopt, stream);
}

void GraphPlan::run(Bindings bindings, Workspace workspace, Stream stream) const {
  GraphCall call = prepared(*compiled_, bindings, &stream);
  run_calls(*compiled_, {&call, 1}, workspace, stream);
}

std::size_t GraphPlan::workspace_size(Bindings bindings) const {
  return prepared(*compiled_, bindings, nullptr).workspace_size();
}

void GraphPlan::run_many(std::span<const Bindings> calls, Stream stream) const {
  std::vector<GraphCall> all;
  all.reserve(calls.size());
  for (const Bindings bindings : calls) {
    const Device device = all.emplace_back(prepared(*compiled_, bindings, &stream, true)).device();
    if (device != all[0].device())
      reject("{}: the calls are on {} and {}; expected one device", compiled_->definition.name,
             to_string(all[0].device()), to_string(device));
  }
  if (!all.empty()) run_calls(*compiled_, all, std::nullopt, stream);
}

void GraphPlan::rehearse(Device target, std::int64_t largest) const {
  constexpr std::int64_t kMost = 1 << 20;
  if (!target.is_target()) reject("rehearse: the device is {}; expected a target_gpu", to_string(target));
  if (largest < 1 || largest > kMost) reject("rehearse: the largest size is {}; expected 1 to {}", largest, kMost);
  const graph::Definition& definition = compiled_->definition;
  std::exception_ptr refusal;
  bool any_ran = false;
  const auto call = [&](const std::vector<std::int64_t>& symbols) {
    try {
      std::vector<Binding> bindings;
      for (const std::vector<graph::Named>* ports : {&definition.inputs, &definition.outputs}) {
        for (const auto& [name, value] : *ports) {
          const Tensor tensor(nullptr, value.dtype(), graph::evaluate(shape_of(value), symbols.data()), target);
          bindings.push_back(compiled_->ports[bindings.size()].is_scalar ? Binding(name, 1) : Binding(name, tensor));
        }
      }
      run(bindings);
      any_ran = true;
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::invalid_argument) throw;
      refusal = std::current_exception();  // Not all sizes suit every graph.
    }
  };
  // Each size in turn takes every value, while the others are least, or round.
  const std::size_t count = definition.symbols.size();
  if (count == 0) call({});
  for (std::size_t own = 0; own < count; ++own) {
    for (const std::int64_t others : count == 1 ? std::vector{1} : std::vector{1, 128}) {
      std::vector<std::int64_t> symbols(count, std::min(others, largest));
      for (symbols[own] = 1; symbols[own] <= largest; ++symbols[own]) call(symbols);
    }
  }
  if (!any_ran) std::rethrow_exception(refusal);
}

const Graph& GraphPlan::graph() const { return compiled_->source; }
const GraphOptions& GraphPlan::options() const { return compiled_->options; }
std::string GraphPlan::explain() const { return graph::explain(compiled_->row_major_schedule()); }
std::string GraphPlan::graphviz() const { return graph::graphviz(compiled_->row_major_schedule()); }
std::vector<KernelInfo> GraphPlan::kernels() const { return compiled_->kernels(); }

}  // namespace warploom
