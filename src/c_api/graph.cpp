#include "c_api/boundary.hpp"
#include "saving/calls.hpp"

using namespace warploom;
using namespace warploom::c_api;

// NOLINTBEGIN(readability-identifier-naming)
struct wl_graph {
  Graph graph;
};
struct wl_graph_plan {
  GraphPlan plan;
};
// NOLINTEND(readability-identifier-naming)

namespace {

Expr::Type type_from(wl_type type) {
  if (type < WL_TYPE_BOOLEAN || type > WL_TYPE_REAL)
    reject("the type is {}; expected one from WL_TYPE_BOOLEAN to WL_TYPE_REAL", type);
  return static_cast<Expr::Type>(type);
}

std::vector<std::string> names_from(const char* const* list) {
  std::vector<std::string> names;
  for (; WL_AT(list) != nullptr; ++list) names.emplace_back(*list);
  return names;
}

std::string_view bytes_from(const void* data, std::size_t bytes) {
  return {static_cast<const char*>(not_null(data, "data")), bytes};
}

std::vector<Binding> bindings_from(const wl_option* list) {
  std::vector<Binding> bindings;
  bindings.reserve(8);
  for (; list != nullptr && list->name != nullptr; ++list) {
    if (list->kind == WL_TENSOR) {
      bindings.emplace_back(list->name, tensor_from(static_cast<const wl_tensor*>(list->pointer), list->name));
    } else if (list->kind >= WL_FLAG && list->kind <= WL_REAL) {
      bindings.emplace_back(list->name, list->kind == WL_REAL ? list->real : static_cast<double>(list->integer));
    } else {
      reject("the binding {:.60} is neither a tensor nor a number", list->name);
    }
  }
  return bindings;
}

}  // namespace

wl_status wl_constant(double value, wl_type type, wl_expr** expr) {
  return guarded([&] { WL_GIVE(expr, constant_of(value, type_from(type))); });
}

wl_status wl_variable(const char* name, wl_type type, wl_expr** expr) {
  return guarded([&] { WL_GIVE(expr, Expr::variable(WL_STRING(name), type_from(type))); });
}

wl_status wl_apply_many(const char* function, wl_expr* const* operands, size_t count, const wl_option* options,
                        wl_expr** results, size_t result_count) {
  return guarded([&] {
    Operands given;
    for (std::size_t i = 0; i < count; ++i) {
      const wl_expr* operand = (&WL_AT(operands))[i];
      given.push_back(operand == nullptr ? std::nullopt : std::optional(operand->value));
    }
    std::fill_n(&WL_AT(results), result_count, nullptr);
    const Operands made = call_by_name(WL_STRING(function), given, options_from(options));
    if (made.size() != result_count) reject("{}: it gives {} results, not {}", function, made.size(), result_count);
    for (std::size_t i = 0; i < made.size(); ++i) results[i] = made[i] ? new wl_expr{*made[i]} : nullptr;
  });
}

wl_status wl_expr_layout(const wl_expr* expr, wl_tensor* layout) {
  return guarded([&] { WL_AT(layout) = layout_of(WL_AT(expr).value.dtype(), WL_AT(expr).value.shape()); });
}

void wl_expr_destroy(wl_expr* expr) { delete expr; }

wl_status wl_lookup(const wl_tensor* table, wl_expr* const* indices, size_t count, wl_expr** expr) {
  return guarded([&] {
    std::vector<Expr> all;
    for (std::size_t i = 0; i < count; ++i) all.push_back(not_null((&WL_AT(indices))[i], "an index")->value);
    WL_GIVE(expr, lookup(WL_VIEW(table), all));
  });
}

wl_status wl_rule_create(const wl_expr* formula, wl_rule** rule) {
  return guarded([&] {
    const auto same = [&](const auto&...) { return formula->value; };
    if (WL_AT(formula).value.type() == Expr::Type::boolean) {
      WL_GIVE(rule, MaskMod(same));
    } else {
      WL_GIVE(rule, ScoreMod(same));
    }
  });
}

wl_status wl_rule_rebind(wl_rule* rule, const wl_tensor* tensors, size_t count) {
  return guarded([&] {
    std::vector<Tensor> all;
    for (std::size_t i = 0; i < count; ++i) all.push_back(tensor_from(&WL_AT(tensors) + i, "tensors"));
    std::visit([&](Rule& own) { own.rebind(all); }, WL_AT(rule).value);
  });
}

void wl_rule_destroy(wl_rule* rule) { delete rule; }

wl_status wl_graph_create(wl_graph** graph) {
  return guarded([&] { WL_GIVE(graph, Graph()); });
}

wl_status wl_graph_input(wl_graph* graph, const char* name, wl_dtype dtype, int32_t rank, const int64_t* shape,
                         wl_expr** expr) {
  return guarded([&] {
    WL_GIVE(expr,
            WL_AT(graph).graph.input(WL_STRING(name), dtype_from(dtype, "the input"), dims_from(rank, shape, "shape")));
  });
}

wl_status wl_graph_scalar(wl_graph* graph, const char* name, wl_type type, wl_expr** expr) {
  return guarded([&] { WL_GIVE(expr, WL_AT(graph).graph.scalar(WL_STRING(name), type_from(type))); });
}

wl_status wl_graph_output(wl_graph* graph, const char* name, const wl_expr* value) {
  return guarded([&] { WL_AT(graph).graph.output(WL_STRING(name), WL_AT(value).value); });
}

wl_status wl_graph_for_training(const wl_graph* graph, const char* const* wrt, wl_graph** training) {
  return guarded([&] { WL_GIVE(training, WL_AT(graph).graph.for_training(names_from(wrt))); });
}

wl_status wl_graph_backward(const wl_graph* graph, const char* const* wrt, const char* const* seeded,
                            wl_graph** backward) {
  return guarded([&] { WL_GIVE(backward, WL_AT(graph).graph.backward(names_from(wrt), names_from(seeded))); });
}

wl_status wl_graph_key(const wl_graph* graph, wl_bytes** key) {
  return guarded([&] { WL_GIVE(key, WL_AT(graph).graph.key()); });
}

wl_status wl_graph_save(const wl_graph* graph, wl_bytes** bytes) {
  return guarded([&] { WL_GIVE(bytes, WL_AT(graph).graph.save()); });
}

wl_status wl_graph_load(const void* data, size_t bytes, wl_graph** graph) {
  return guarded([&] { WL_GIVE(graph, Graph::load(bytes_from(data, bytes))); });
}

void wl_graph_destroy(wl_graph* graph) { delete graph; }

wl_status wl_graph_compile(const wl_graph* graph, const wl_option* options, wl_graph_plan** plan) {
  return guarded([&] { WL_GIVE(plan, WL_AT(graph).graph.compile(Given("compile", options).last<GraphOptions>())); });
}

wl_status wl_graph_plan_ports(const wl_graph_plan* plan, size_t* inputs, size_t* outputs) {
  return guarded([&] {
    if (inputs != nullptr) *inputs = WL_AT(plan).plan.inputs().size();
    if (outputs != nullptr) *outputs = WL_AT(plan).plan.outputs().size();
  });
}

wl_status wl_graph_plan_port(const wl_graph_plan* plan, size_t number, const char** name, bool* is_scalar,
                             wl_tensor* layout) {
  return guarded([&] {
    const std::span inputs = WL_AT(plan).plan.inputs(), outputs = plan->plan.outputs();
    if (number >= inputs.size() + outputs.size())
      reject("there is no port {}; the plan has {}", number, inputs.size() + outputs.size());
    const Port& port = number < inputs.size() ? inputs[number] : outputs[number - inputs.size()];
    if (name != nullptr) *name = port.name.c_str();
    if (is_scalar != nullptr) *is_scalar = port.is_scalar;
    if (layout != nullptr) *layout = layout_of(port.dtype, port.shape);
  });
}

wl_status wl_graph_plan_output(const wl_graph_plan* plan, const wl_option* inputs, const char* name,
                               wl_tensor* layout) {
  return guarded([&] {
    const std::span outputs = WL_AT(plan).plan.outputs();
    const auto port = std::ranges::find(outputs, WL_STRING(name), &Port::name);
    if (port == outputs.end()) reject("the plan has no output named '{:.60}'", name);
    const std::vector<Binding> bindings = bindings_from(inputs);
    const auto first = std::ranges::find_if(bindings, [](const Binding& own) { return own.tensor.has_value(); });
    WL_AT(layout) = layout_of(port->dtype, plan->plan.output_shapes(bindings)[port - outputs.begin()],
                              first == bindings.end() ? cpu : first->tensor->device());
  });
}

wl_status wl_graph_plan_workspace_size(const wl_graph_plan* plan, const wl_option* bindings, size_t* bytes) {
  return guarded([&] {
    const std::vector<Binding> all = bindings_from(bindings);
    WL_AT(bytes) = WL_AT(plan).plan.workspace_size(all);
  });
}

wl_status wl_graph_plan_run(const wl_graph_plan* plan, const wl_option* bindings, const wl_workspace* workspace,
                            wl_stream stream) {
  return guarded([&] {
    const std::vector<Binding> all = bindings_from(bindings);
    if (workspace == nullptr) return WL_AT(plan).plan.run(all, stream_from(stream));
    WL_AT(plan).plan.run(all, {workspace->data, workspace->bytes}, stream_from(stream));
  });
}

wl_status wl_graph_plan_explain(const wl_graph_plan* plan, wl_bytes** text) {
  return guarded([&] { WL_GIVE(text, WL_AT(plan).plan.explain()); });
}

wl_status wl_graph_plan_save(const wl_graph_plan* plan, const int32_t* targets, size_t count, int64_t largest,
                             wl_bytes** bytes) {
  return guarded([&] {
    std::optional<std::vector<Device>> devices;
    if (targets != nullptr) devices.emplace();
    for (std::size_t i = 0; devices && i < count; ++i) devices->push_back({targets[i]});
    WL_GIVE(bytes, WL_AT(plan).plan.save(devices, largest));
  });
}

wl_status wl_graph_plan_load(const void* data, size_t bytes, wl_graph_plan** plan) {
  return guarded([&] { WL_GIVE(plan, GraphPlan::load(bytes_from(data, bytes))); });
}

void wl_graph_plan_destroy(wl_graph_plan* plan) { delete plan; }

wl_status wl_apply(const char* function, wl_expr* const* operands, size_t count, const wl_option* options,
                   wl_expr** result) {
  return wl_apply_many(function, operands, count, options, result, 1);
}
