#include "graph/graph_call.hpp"

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

#include "core/arithmetic.hpp"
#include "core/checker.hpp"
#include "graph/external.hpp"

namespace warploom::graph {
namespace {

/// Leaves room for a thread to step past the end.
constexpr std::int64_t kLarge = (std::int64_t{1} << 31) - (1 << 29);
constexpr std::size_t kRegionAlignment = 256;

}  // namespace

GraphCall::GraphCall(const CompiledGraph& graph, Bindings bindings) : graph_(graph), bindings_(graph.ports.size()) {
  const Definition& definition = graph.definition;
  const std::vector<Port>& ports = graph.ports;
  for (std::size_t i = 0; i < bindings.size(); ++i) {
    const Binding& binding = bindings[i];
    const std::size_t port = i < ports.size() && ports[i].name == binding.name
                                 ? i
                                 : std::ranges::find(ports, binding.name, &Port::name) - ports.begin();
    if (port == ports.size()) reject("{}: it has no input or output named '{}'", definition.name, binding.name);
    if (std::exchange(bindings_[port], &binding) != nullptr)
      reject("{}: {} is given twice", definition.name, binding.name);
    if (ports[port].is_scalar == binding.tensor.has_value()) {
      reject("{}: {} is {}", definition.name, binding.name,
             binding.tensor ? "a tensor; expected a number" : "a number; expected a tensor");
    }
  }
  const auto first =
      std::ranges::find_if(bindings_, [](const Binding* binding) { return binding != nullptr && binding->tensor; });
  if (first != bindings_.end()) device_ = (*first)->tensor->device();
  const Checker check(definition.name, device_);
  for (std::size_t port = 0; port < definition.inputs.size(); ++port) {
    if (bindings_[port] == nullptr) check.refuse("the input {} is missing", ports[port].name);
    const std::optional<Tensor>& tensor = bindings_[port]->tensor;
    if (tensor && tensor->rank() != ports[port].shape.size())
      check.expected(ports[port].name, *tensor, "shape {}", to_string(shape_of(definition.inputs[port].value)));
  }
  symbols_.reserve(32);
  for (const auto [input, axis] : definition.symbols) symbols_.push_back(bindings_[input]->tensor->size(axis));
  check_inputs();
}

Dims GraphCall::shape_of_port(int port) const {
  const Definition& definition = graph_.definition;
  const int inputs = static_cast<int>(definition.inputs.size());
  return evaluate(shape_of((port < inputs ? definition.inputs[port] : definition.outputs[port - inputs]).value),
                  symbols_.data());
}

void GraphCall::check_inputs() const {
  const Definition& definition = graph_.definition;
  const Checker check(definition.name, device_, true);
  for (int port = 0; port < std::ssize(definition.inputs); ++port) {
    const std::optional<Tensor>& tensor = bindings_[port]->tensor;
    if (tensor) check.input(graph_.ports[port].name, *tensor, {graph_.ports[port].dtype}, shape_of_port(port));
  }
  for (const Definition::Check& equal : definition.checks) {
    const std::int64_t first = equal.first.evaluate(symbols_.data()), second = equal.second.evaluate(symbols_.data());
    if (first != second)
      check.refuse("the inputs' sizes do not suit a {}: it has {} where it needs {}", equal.operation, first, second);
  }
}

bool GraphCall::check_overlaps(std::span<const Layout> layouts, bool planning) const {
  const int inputs = static_cast<int>(graph_.definition.inputs.size());
  const Checker check(graph_.definition.name, device_, planning);
  std::vector<std::pair<std::intptr_t, std::intptr_t>> ranges(bindings_.size());
  bool large = false;
  for (int port = 0; port < std::ssize(bindings_); ++port) {
    if (!bindings_[port]->tensor || bindings_[port]->tensor->element_count() == 0) continue;
    const Tensor& tensor = *bindings_[port]->tensor;
    const auto [begin, end] = ranges[port] = byte_range(tensor);
    large |= end - begin >= kLarge * size_of(tensor.dtype());
    for (int other = 0; port >= inputs && !planning && other < port; ++other) {
      if (end <= ranges[other].first || ranges[other].second <= begin) continue;
      const Tensor& theirs = *bindings_[other]->tensor;
      const bool same = other < inputs && ranges[other] == ranges[port] && theirs.shape() == tensor.shape() &&
                        theirs.strides() == tensor.strides();
      if (same && (variant_ != nullptr
                       ? may_overwrite(variant_->schedule, port, other)
                       : may_overwrite(fuse(graph_.definition, layouts, graph_.options.batch_invariant), port, other)))
        continue;
      check.outputs_apart({{graph_.ports[port].name.c_str(), &tensor}}, {{graph_.ports[other].name.c_str(), &theirs}});
    }
  }
  return large;
}

void GraphCall::prepare(bool planning, bool many, const Config* knobs) {
  const Checker check(graph_.definition.name, device_, planning);
  std::vector<Layout> layouts(bindings_.size());
  for (int port = 0; port < std::ssize(bindings_); ++port) {
    const Port& own = graph_.ports[port];
    if (bindings_[port] == nullptr) check.refuse("the output {} is missing", own.name);
    const std::optional<Tensor>& tensor = bindings_[port]->tensor;
    if (!tensor) continue;
    if (port < std::ssize(graph_.definition.inputs)) {
      check.input(own.name, *tensor, {own.dtype});
    } else {
      check.output(own.name, *tensor, own.dtype, shape_of_port(port));
    }
    layouts[port] = Layout(*tensor);
  }
  if (device_.is_gpu()) variant_ = &graph_.variant(Gpu::of(device_), layouts, knobs);
  bool large = check_overlaps(layouts, planning || device_.is_target());
  if (variant_ == nullptr) return;

  for (const Index& count : graph_.definition.element_counts) large |= count.evaluate(symbols_.data()) >= kLarge;
  symbols_.resize(variant_->schedule.symbols);
  for (std::size_t port = 0; port < bindings_.size(); ++port) {
    std::int64_t* own = &symbols_[variant_->schedule.buffers[port].symbol];
    if (const std::optional<Tensor>& tensor = bindings_[port]->tensor) {
      *own = reinterpret_cast<std::intptr_t>(tensor->data());
      for (int axis = 0; !layouts[port].dense && axis < tensor->rank(); ++axis)
        own[1 + axis] = tensor->size(axis) == 1 ? 0 : tensor->stride(axis);
    } else {
      const Expr::Node& scalar = graph_.definition.inputs[port].value.node();
      const double value = finish_value(scalar, bindings_[port]->number);
      *own = scalar.type == Expr::Type::real ? std::bit_cast<std::int32_t>(static_cast<float>(value))
                                             : static_cast<std::int32_t>(value);
    }
  }
  launches_.resize(variant_->stages.size());
  for (std::size_t stage = 0; stage < launches_.size(); ++stage) {
    if (variant_->stages[stage]) {
      launches_[stage] = variant_->stages[stage]->prepare(symbols_.data(), large, many);
    } else {
      const auto& call = std::get<ExternalCall>(variant_->schedule.stages[stage]);
      external_bytes_ =
          std::max(external_bytes_, call.node->external->workspace_size(views(call.results), views(call.operands)));
    }
  }
  plan_workspace();
}

/// External calls have the start. Each temporary's symbol gets its offset.
void GraphCall::plan_workspace() {
  const std::vector<Buffer>& buffers = variant_->schedule.buffers;
  workspace_size_ = round_up(external_bytes_, kRegionAlignment);
  if (variant_->region_count == 0) return;
  std::vector<std::size_t> sizes(variant_->region_count), starts(sizes.size());
  for (std::size_t i = bindings_.size(); i < buffers.size(); ++i) {
    const std::size_t count = Tensor(nullptr, u8, evaluate(buffers[i].shape, symbols_.data())).element_count();
    std::size_t& size = sizes[variant_->regions[i]];
    size = std::max(size, round_up(count * size_of(buffers[i].dtype), kRegionAlignment));
  }
  std::exclusive_scan(sizes.begin(), sizes.end(), starts.begin(), workspace_size_);
  workspace_size_ = starts.back() + sizes.back();
  for (std::size_t i = bindings_.size(); i < buffers.size(); ++i)
    symbols_[buffers[i].symbol] = static_cast<std::int64_t>(starts[variant_->regions[i]]);
}

void GraphCall::set_workspace(void* memory) {
  workspace_ = static_cast<std::byte*>(memory);
  const std::vector<Buffer>& buffers = variant_->schedule.buffers;
  for (std::size_t i = bindings_.size(); i < buffers.size(); ++i)
    symbols_[buffers[i].symbol] += reinterpret_cast<std::intptr_t>(memory);
}

Tensor GraphCall::view(const View& view) const {
  const Buffer& buffer = variant_->schedule.buffers[view.buffer];
  if (view.buffer < std::ssize(graph_.ports) && graph_.ports[view.buffer].is_scalar)
    return {&symbols_[buffer.symbol], buffer.dtype, {}};
  const std::int64_t address = symbols_[buffer.symbol] + view.offset.evaluate(symbols_.data()) * size_of(buffer.dtype);
  return {reinterpret_cast<void*>(address), buffer.dtype, evaluate(view.shape, symbols_.data()),
          evaluate(view.strides, symbols_.data()), device_};
}

std::vector<Tensor> GraphCall::views(const std::vector<View>& all) const {
  std::vector<Tensor> tensors;
  tensors.reserve(all.size());
  for (const View& one : all) tensors.push_back(view(one));
  return tensors;
}

void GraphCall::launch(std::span<GraphCall> calls, Stream stream) {
  const Variant& variant = *calls[0].variant_;
  std::vector<FusedStage::Launch> launches;
  for (std::size_t stage = 0; stage < variant.stages.size(); ++stage) {
    launches.clear();
    for (GraphCall& call : calls) {
      if (const auto* external = std::get_if<ExternalCall>(&variant.schedule.stages[stage])) {
        external->node->external->run(call.views(external->results), call.views(external->operands),
                                      {call.workspace_, call.external_bytes_}, stream);
      } else if (call.launches_[stage].compiled != nullptr) {
        launches.push_back(call.launches_[stage]);
      }
    }
    FusedStage::launch(launches, stream.handle);
  }
}

}  // namespace warploom::graph
