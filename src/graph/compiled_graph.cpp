#include "graph/compiled_graph.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "core/parallel.hpp"
#include "runtime/diagnostics.hpp"
#include "runtime/hash.hpp"

namespace warploom {

using graph::Layout, graph::Variant;

namespace {

bool uses_float64(const graph::Definition& definition) {
  const std::vector<Expr> nodes = nodes_under(graph::values_of(definition.outputs));
  return std::ranges::any_of(nodes, [](const Expr& x) { return x.dtype() == f64; });
}

void compile_likely_forms(const Variant& variant) {
  std::vector<std::pair<const graph::FusedStage*, graph::Form>> jobs;
  for (const auto& stage : variant.stages) {
    if (!stage) continue;
    for (const graph::Form form : stage->tuner().likely_forms()) jobs.emplace_back(&*stage, form);
  }
  run_in_parallel(jobs.size(), [&](std::size_t job) { jobs[job].first->compiled(jobs[job].second); });
}

}  // namespace

Variant::Variant(const Definition& definition, std::vector<Layout> all, const GpuInfo& info, const Gpu* device,
                 const GraphOptions& options)
    : layouts(std::move(all)), gpu(device), schedule(fuse(definition, layouts, options.batch_invariant)) {
  std::vector<int> first_use(schedule.buffers.size(), -1), last_use = first_use;
  for (int number = 0; number < std::ssize(schedule.stages); ++number) {
    const Stage& stage = schedule.stages[number];
    std::optional<FusedStage>& fused = stages.emplace_back();
    if (const auto* program = std::get_if<Program>(&stage))
      fused.emplace(*program, schedule.buffers, info, device, options);
    for (const int buffer : buffers_read(stage)) last_use[buffer] = number;
    for (const int buffer : buffers_written(stage)) {
      last_use[buffer] = number;
      if (first_use[buffer] < 0) first_use[buffer] = number;
    }
  }
  regions.resize(schedule.buffers.size());
  std::vector<int> busy_until;
  for (int number = 0; number < std::ssize(schedule.stages); ++number) {
    for (const int buffer : buffers_written(schedule.stages[number])) {
      if (buffer < std::ssize(layouts) || first_use[buffer] != number) continue;
      regions[buffer] = static_cast<int>(std::ranges::find_if(busy_until, [&](int last) { return last < number; }) -
                                         busy_until.begin());
      region_count = std::max(region_count, regions[buffer] + 1);
      busy_until.resize(region_count);
      busy_until[regions[buffer]] = last_use[buffer];
    }
  }
  if (logging()) log_line("{} on {}:\n{}", definition.name, info.name, explain(schedule));
}

CompiledGraph::CompiledGraph(const Graph& graph, const GraphOptions& given)
    : source(graph), options(given), definition(graph, given) {
  const auto symbol_text = [&](const Index& symbol) {
    return fmt::format("s[{}][{}]", definition.symbols[symbol.number()].input,
                       definition.symbols[symbol.number()].axis);
  };
  for (const std::vector<graph::Named>* all : {&definition.inputs, &definition.outputs}) {
    for (const auto& [name, value] : *all) {
      Port& port = ports.emplace_back(
          Port{name, value.dtype(), value.shape(), all == &definition.inputs && graph::is_scalar(value)});
      for (const Index& size : shape_of(value)) port.size_formulas.push_back(size.text(symbol_text));
    }
  }
  const std::vector<Expr> nodes = nodes_under(graph::values_of(definition.outputs));
  is_tunable =
      options.config.empty() && std::ranges::none_of(nodes, [](const Expr& x) { return x.node().external != nullptr; });
  std::string text;
  for (const Expr& x : nodes)
    text += fmt::format("{} {} {} {};", x.node().operation != nullptr ? x.node().operation->text : x.node().name,
                        name_of(x.dtype()), x.rank(), x.node().value);
  std::ranges::copy(hash_hex(text), fingerprint.begin());
  if (options.lazy || (options.target == 0 && (gpu_count() == 0 || uses_float64(definition)))) return;
  // Opening a context would take memory on a GPU that may never be used. Its variant will find these kernels compiled.
  compile_likely_forms(add_variant(std::vector<Layout>(ports.size()),
                                   options.target != 0 ? typical_gpu(options.target) : gpu_info(gpu()), nullptr));
}

const Variant& CompiledGraph::add_variant(std::vector<Layout> layouts, const GpuInfo& info, const Gpu* gpu,
                                          const Config* knobs) const {
  if (uses_float64(definition)) reject("{}: float64 runs only on the CPU", definition.name);
  GraphOptions own = options;
  if (knobs != nullptr) own.config = *knobs;
  Variant& added = variants_.emplace_back(definition, std::move(layouts), info, gpu, own);
  added.knobs = knobs;
  added.next = newest_.load();
  newest_ = &added;
  return added;
}

const Variant& CompiledGraph::variant(const Gpu& gpu, std::span<const Layout> layouts, const Config* knobs) const {
  const auto find = [&] {
    const Variant* known = newest_.load();
    while (known != nullptr &&
           (known->gpu != &gpu || known->knobs != knobs || !std::ranges::equal(known->layouts, layouts)))
      known = known->next;
    return known;
  };
  if (const Variant* known = find()) return *known;
  const std::lock_guard lock(mutex_);
  const Variant* known = find();
  return known != nullptr ? *known : add_variant({layouts.begin(), layouts.end()}, gpu.info(), &gpu, knobs);
}

graph::Schedule CompiledGraph::row_major_schedule() const {
  return fuse(definition, std::vector<Layout>(ports.size()), options.batch_invariant);
}

std::vector<KernelInfo> CompiledGraph::kernels() const {
  const std::lock_guard lock(mutex_);
  std::vector<KernelInfo> all;
  for (const Variant& variant : variants_) {
    for (const auto& stage : variant.stages) {
      if (stage) stage->add_kernels(all);
    }
  }
  return all;
}

}  // namespace warploom
