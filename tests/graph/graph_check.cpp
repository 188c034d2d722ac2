#include "graph/graph_check.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <deque>

namespace warploom::test {

testing::AssertionResult survives_saving(const Graph& graph) {
  const auto summary = [](const Graph& own) {
    const GraphPlan plan = lazily(own);
    std::string text = own.save() + own.key() + plan.explain();
    for (const Graph::Named& output : own.outputs()) text += output.value.to_string();
    for (const std::span<const Port> ports : {plan.inputs(), plan.outputs()}) {
      for (const Port& port : ports)
        text += fmt::format("{} {} {}", port.name, name_of(port.dtype), fmt::join(port.size_formulas, ","));
    }
    return text;
  };
  const std::string before = summary(graph), after = summary(Graph::load(graph.save()));
  return before == after ? testing::AssertionSuccess() : testing::AssertionFailure() << before << "\nbecame\n" << after;
}

int kernels_in(const GraphPlan& plan) { return static_cast<int>(std::ranges::count(plan.explain(), '\n')); }

testing::AssertionResult matches_reference(const GraphPlan& plan, const GraphInputs& inputs) {
  Random random(1);
  std::deque<Buffer> buffers;
  std::vector<Binding> on_gpu, on_cpu;
  const auto add = [&](const Port& port, const Dims& shape, const Buffer::Filler& filler, const Layout& layout) {
    Buffer& buffer = buffers.emplace_back(port.dtype, shape, filler, layout);
    on_gpu.emplace_back(port.name, buffer.on(Side::device));
    on_cpu.emplace_back(port.name, buffer.on(Side::host));
  };
  for (const Port& port : plan.inputs()) {
    if (port.is_scalar) {
      on_cpu.push_back(on_gpu.emplace_back(port.name, inputs.scalars.at(port.name)));
      continue;
    }
    const Feed& feed = inputs.tensors.at(port.name);
    const auto normal = [&](const Dims& /*index*/) {
      return port.dtype == boolean ? random.between(0, 3) : random.normal();
    };
    add(port, feed.shape, feed.filler ? feed.filler : normal, feed.layout);
  }
  const std::size_t first_output = buffers.size();
  const std::vector<Dims> shapes = plan.output_shapes(on_cpu);
  for (std::size_t i = 0; i < shapes.size(); ++i) {
    const auto layout = inputs.output_layouts.find(plan.outputs()[i].name);
    add(plan.outputs()[i], shapes[i], {},
        layout == inputs.output_layouts.end() ? Layout{.offset = 16} : layout->second);
  }
  plan.run(on_gpu);
  plan.run(on_cpu);

  for (std::size_t i = 0; i < shapes.size(); ++i) {
    const Port& port = plan.outputs()[i];
    Buffer& buffer = buffers[first_output + i];
    // The two may round a value to neighbouring numbers.
    const double step = port.dtype == bf16   ? 0x1p-7
                        : port.dtype == f16  ? 0x1p-10
                        : port.dtype == e4m3 ? 0x1p-3
                        : port.dtype == e5m2 ? 0x1p-2
                                             : 0;
    const std::int64_t width = shapes[i].size() == 0 ? 1 : std::max<std::int64_t>(shapes[i].end()[-1], 1);
    const double tolerance = inputs.tolerance == 0 || port.dtype < e4m3 ? 0 : inputs.tolerance + step;
    auto result = rows_match(buffer.values(Side::device), buffer.values(Side::host), width, tolerance, inputs.floor);
    if (result) result = buffer.guards_intact();
    if (!result) return result << "; in " << port.name << " " << to_string(shapes[i]) << " of\n" << plan.explain();
  }
  return testing::AssertionSuccess();
}

}  // namespace warploom::test
