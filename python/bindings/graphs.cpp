// Graphs, their plans, and the named operations that are graphs.
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <deque>

#include "bindings.hpp"
#include "call.hpp"
#include "formats.hpp"
#include "named/named.hpp"
#include "warploom/system.hpp"

namespace warploom::python {
namespace {

using Names = std::vector<std::string>;

/// Such a result is laid out like that input. The test is on formulas, so that tracing with symbolic sizes agrees.
bool is_like(const Port& output, const Port& input) {
  return output.dtype == input.dtype && output.size_formulas == input.size_formulas;
}

std::size_t first_tensor(const GraphPlan& plan) {
  const auto found = std::ranges::find(plan.inputs(), false, &Port::is_scalar);
  if (found == plan.inputs().end())
    reject("graph: it has no tensor among its inputs, and so no library to make results with");
  return found - plan.inputs().begin();
}

void add_results(Call& call, const GraphPlan& plan, std::vector<Binding>& bindings) {
  const std::vector<Dims> shapes = plan.output_shapes(bindings);
  const Port& first = plan.inputs()[first_tensor(plan)];
  for (std::size_t i = 0; i < shapes.size(); ++i) {
    const Port& port = plan.outputs()[i];
    bindings.emplace_back(port.name, call.result(shapes[i], port.dtype, is_like(port, first)));
  }
}

nb::object run_plan(const GraphPlan& plan, const nb::tuple& arguments, bool dispatched) {
  const Port& first = plan.inputs()[first_tensor(plan)];
  Call call("graph", arguments, dispatched, first.name.c_str(), first_tensor(plan));
  std::vector<Binding> bindings;
  bindings.reserve(plan.inputs().size() + plan.outputs().size());
  for (const Port& port : plan.inputs()) {
    if (port.is_scalar) {
      bindings.emplace_back(port.name, call.value<double>(port.name.c_str()));
    } else {
      bindings.emplace_back(port.name, &port == &first ? call.first() : call.tensor(port.name.c_str()));
    }
  }
  if (call.needs_dispatcher()) return nb::none();
  add_results(call, plan, bindings);
  return call.run([&] { plan.run(bindings, call.stream()); });
}

/// The two factors' formats, tf32, fast accumulation and top_k.
using ProductFields = std::tuple<FormatFields, FormatFields, bool, bool, int>;

using Sizes = std::vector<std::int64_t>;
/// The window, the stride, the padding before and after, the dilation, channels last, and groups.
using SpatialFields = std::tuple<Sizes, Sizes, Sizes, Sizes, Sizes, bool, int>;

/// A named operation with its options. Arguments follow `parameters`, and those that are None are left out.
class Recipe {
 public:
  /// A parameter that starts with '#' is a number.
  Recipe(std::string operation, Names parameters, Names wanted, const std::optional<std::string>& dtype, int variant,
         bool flag, bool batch_invariant, const std::optional<QuantizationFields>& how,
         const std::optional<ProductFields>& product, const std::optional<SpatialFields>& spatial)
      : operation_(std::move(operation)),
        parameters_(std::move(parameters)),
        wanted_names_(std::move(wanted)),
        request_{operation_, variant, flag, batch_invariant} {
    for (const std::string& name : wanted_names_)
      wanted_.push_back({name, dtype && name == "out" ? std::optional(dtype_named(*dtype)) : std::nullopt});
    if (how) request_.quantization = quantization_from(operation_.c_str(), *how);
    if (spatial) {
      const auto& [window, stride, before, after, dilation, channels_last, groups] = *spatial;
      request_.spatial = {
          Dims(window), {Dims(stride), Dims(before), Dims(after), Dims(dilation), channels_last}, groups};
    }
    if (product) {
      const auto& [left, right, tf32, fast_accumulation, top_k] = *product;
      request_.product = {format_from(operation_.c_str(), left),
                          format_from(operation_.c_str(), right),
                          {dtype ? std::optional(dtype_named(*dtype)) : std::nullopt, tf32, fast_accumulation},
                          top_k};
    } else if (dtype && (!is_floating(dtype_named(*dtype)) || wanted_names_.at(0) != "out")) {
      reject("{}: dtype is {}; expected a floating type of 16 bits or more, for a result that is not quantised",
             operation_, *dtype);
    }
  }
  Recipe(const Recipe&) = delete;
  Recipe& operator=(const Recipe&) = delete;
  ~Recipe() = default;

  nb::object run(const nb::tuple& arguments, bool dispatched) const {
    Call call(operation_.c_str(), arguments, dispatched, parameters_[0].c_str());
    std::vector<Binding> bindings = read(call);
    if (call.needs_dispatcher()) return nb::none();
    const GraphPlan& plan = named::prepare(request_, bindings, wanted_).plan;
    add_results(call, plan, bindings);
    return call.run([&] { plan.run(bindings, call.stream()); });
  }

  nb::object run_many(const std::vector<nb::tuple>& arguments) const {
    std::deque<Call> calls;
    std::map<const GraphPlan*, std::vector<std::vector<Binding>>> groups;
    for (const nb::tuple& own : arguments) {
      Call& call = calls.emplace_back(operation_.c_str(), own, false, parameters_[0].c_str());
      std::vector<Binding> bindings = read(call);
      if (call.needs_dispatcher() || !call.is_like(calls[0])) return nb::none();
      const GraphPlan& plan = named::prepare(request_, bindings, wanted_).plan;
      add_results(call, plan, groups[&plan].emplace_back(std::move(bindings)));
    }
    for (const auto& [plan, group] : groups) {
      const nb::gil_scoped_release unlocked;
      plan->run_many(std::vector<Bindings>(group.begin(), group.end()), calls[0].stream());
    }
    nb::list results;
    for (Call& call : calls) results.append(call.finish());
    return results;
  }

  std::vector<Expr> formulas(const std::vector<std::optional<Expr>>& arguments) const {
    named::Values inputs;
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      if (const std::optional<Expr>& argument = arguments[i]) inputs.emplace(name_at(i), *argument);
    }
    return named::formulas(request_, inputs, wanted_);
  }

  /// For each argument: None, or its type and a shape with the right sizes of one.
  Graph graph(const std::vector<std::optional<std::pair<std::string, std::vector<std::int64_t>>>>& arguments) const {
    std::vector<Binding> bindings;
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      const auto& argument = arguments[i];
      if (argument)
        bindings.push_back(
            is_number(i) ? Binding(name_at(i), 0)
                         : Binding(name_at(i), Tensor(nullptr, dtype_named(argument->first), Dims(argument->second))));
    }
    return named::prepare(request_, bindings, wanted_).graph;
  }

 private:
  bool is_number(std::size_t i) const { return parameters_.at(i)[0] == '#'; }
  const char* name_at(std::size_t i) const { return parameters_[i].c_str() + (is_number(i) ? 1 : 0); }

  std::vector<Binding> read(Call& call) const {
    std::vector<Binding> bindings;
    bindings.reserve(5);
    bindings.emplace_back(parameters_[0], call.first());
    for (std::size_t i = 1; i < parameters_.size(); ++i) {
      if (call.skip_none()) continue;
      if (is_number(i)) {
        bindings.emplace_back(name_at(i), call.value<double>(name_at(i)));
      } else {
        bindings.emplace_back(name_at(i), call.tensor(name_at(i)));
      }
    }
    return bindings;
  }

  std::string operation_;
  Names parameters_, wanted_names_;
  named::Request request_;
  std::vector<named::Wanted> wanted_;
};

std::map<std::string, Expr> outputs_of(const Graph& graph) {
  std::map<std::string, Expr> values;
  for (const auto& [name, value] : graph.outputs()) values.emplace(name, value);
  return values;
}

nb::bytes as_bytes(const std::string& text) { return nb::bytes(text.data(), text.size()); }

nb::bytes save_plan(const GraphPlan& plan, const std::optional<std::vector<int>>& architectures, std::int64_t largest) {
  std::optional<std::vector<Device>> targets;
  if (architectures) targets.emplace();
  for (const int architecture : architectures.value_or(std::vector<int>{}))
    targets->push_back(target_gpu(typical_gpu(architecture)));
  return as_bytes([&] {
    const nb::gil_scoped_release unlocked;
    return plan.save(targets, largest);
  }());
}

}  // namespace

void bind_graphs(nb::module_& module) {
  const auto unlocked = nb::call_guard<nb::gil_scoped_release>();
  nb::class_<Port>(module, "Port")
      .def_ro("name", &Port::name)
      .def_prop_ro("dtype", [](const Port& port) { return name_of(port.dtype); })
      .def_ro("is_scalar", &Port::is_scalar)
      .def_ro("size_formulas", &Port::size_formulas)
      .def("is_like", is_like);
  nb::class_<GraphPlan>(module, "GraphPlan")
      .def_prop_ro("inputs",
                   [](const GraphPlan& plan) { return std::vector(plan.inputs().begin(), plan.inputs().end()); })
      .def_prop_ro("outputs",
                   [](const GraphPlan& plan) { return std::vector(plan.outputs().begin(), plan.outputs().end()); })
      .def("run", run_plan)
      .def_prop_ro("graph", [](const GraphPlan& plan) { return plan.graph(); })
      .def_prop_ro("batch_invariant", [](const GraphPlan& plan) { return plan.options().batch_invariant; })
      .def("save", save_plan, nb::arg().none(), nb::arg())
      .def_static("load",
                  [](const nb::bytes& bytes) {
                    return GraphPlan::load({bytes.c_str(), bytes.size()});
                  })
      .def("explain", &GraphPlan::explain)
      .def("graphviz", &GraphPlan::graphviz);
  nb::class_<Graph>(module, "Graph")
      .def(nb::init<>())
      .def("input",
           [](Graph& graph, const std::string& name, std::string_view dtype, const std::vector<std::int64_t>& shape) {
             return graph.input(name, dtype_named(dtype), Dims(shape));
           })
      .def("scalar", [](Graph& graph, const std::string& name,
                        std::string_view type) { return graph.scalar(name, type_named(type)); })
      .def("output", &Graph::output)
      .def_prop_ro("outputs", outputs_of)
      .def(
          "compile",
          [](const Graph& graph, const std::string& name, bool batch_invariant, bool lazy, int target,
             const Config& config) {
            return graph.compile({name, batch_invariant, lazy, target, config});
          },
          unlocked)
      .def("save", [](const Graph& graph) { return as_bytes(graph.save()); })
      .def_static("load",
                  [](const nb::bytes& bytes) {
                    return Graph::load({bytes.c_str(), bytes.size()});
                  })
      .def("key", &Graph::key)
      .def("differentiable_outputs", &Graph::differentiable_outputs)
      .def("for_training", &Graph::for_training)
      .def("backward", &Graph::backward);
  nb::class_<Recipe>(module, "Recipe")
      .def(nb::init<std::string, Names, Names, const std::optional<std::string>&, int, bool, bool,
                    const std::optional<QuantizationFields>&, const std::optional<ProductFields>&,
                    const std::optional<SpatialFields>&>(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
           nb::arg().none(), nb::arg().none())
      .def("run", &Recipe::run)
      .def("run_many", &Recipe::run_many)
      .def("formulas", &Recipe::formulas)
      .def("graph", &Recipe::graph);
}

}  // namespace warploom::python
