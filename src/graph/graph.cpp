// Building a graph, and the graphs of its gradients.
#include <algorithm>
#include <map>
#include <set>

#include "core/fail.hpp"
#include "expr/internal.hpp"
#include "expr/origin.hpp"
#include "graph/compiled_graph.hpp"

namespace warploom {
namespace {

using graph::Formulas, graph::Named;

const Expr& find(const std::vector<Named>& all, const std::string& name, const char* role) {
  const auto found = std::ranges::find(all, name, &Named::name);
  if (found == all.end()) reject("Graph: there is no {} named '{}'", role, name);
  return found->value;
}

/// The gradients of some outputs, written over the forward formulas.
struct Derivative {
  Derivative(const Formulas& forward, const std::vector<std::string>& wrt, const std::vector<std::string>& seeded,
             const std::string& prefix) {
    std::vector<Expr> outputs, inputs;
    for (const std::string& name : seeded) {
      const Expr& output = outputs.emplace_back(find(forward.outputs, name, "output"));
      seeds.push_back({prefix + name, tensor_variable(prefix + name, output.dtype(), shape_of(output))});
    }
    inputs.reserve(wrt.size());
    for (const std::string& name : wrt) inputs.push_back(find(forward.inputs, name, "input"));
    const auto found = gradients(outputs, graph::values_of(seeds), inputs);
    for (std::size_t i = 0; i < wrt.size(); ++i) {
      any |= found[i].has_value();
      results.push_back({prefix + wrt[i], found[i] ? *found[i] : broadcast(cast(0, inputs[i].dtype()), inputs[i])});
    }
  }

  std::vector<Named> seeds, results;
  bool any = false;
};

/// The nodes whose values an output holds. Reading it back rounds them, as it would in any framework.
std::map<const Expr::Node*, const Named*> held_by(const std::vector<Named>& outputs) {
  std::map<const Expr::Node*, const Named*> held;
  for (const Named& output : outputs) {
    const DType stored = output.value.dtype();
    const bool unrounded = stored >= f32 || output.value.type() != Expr::Type::real;
    for (const Expr::Node* node = &output.value.node(); !node->operands.empty(); node = &node->operands[0].node()) {
      if (node->dtype == stored ? is_floating(stored) || node->exact || unrounded : stored >= f32)
        held.emplace(node, &output);
      const bool copies = node->kind == NodeKind::custom || is_conversion(*node);
      if (!copies || !is_floating(stored) || (node->rounds && node->dtype != stored) ||
          node->operands[0].type() != node->type)
        break;
    }
  }
  return held;
}

/// The call that derives one graph from another.
Origin derivation(std::string_view name, const Graph& graph, const std::vector<std::string>& wrt) {
  Operands operands;
  Option::Texts outputs;
  for (const Named& input : graph.inputs()) operands.emplace_back(input.value);
  for (const Named& output : graph.outputs()) operands.emplace_back(output.value), outputs.push_back(output.name);
  return Origin(name, operands).with("outputs", outputs).with("wrt", wrt);
}

}  // namespace

Graph::Graph(std::span<const Expr> inputs) {
  for (const Expr& input : inputs) {
    if (input.node().kind != NodeKind::variable) reject("Graph: an input is a formula; expected a variable");
    check_unused(input.node().name);
    inputs_.push_back({input.node().name, input});
  }
}

void Graph::remember(Origin origin, bool with_inputs) {
  std::vector<Expr> values = graph::values_of(outputs_);
  if (with_inputs) std::ranges::copy(graph::values_of(inputs_), std::back_inserter(values));
  values = std::move(origin).gives_each(values);
  for (std::size_t i = 0; i < values.size(); ++i)
    (i < outputs_.size() ? outputs_[i] : inputs_[i - outputs_.size()]).value = values[i];
}

void Graph::check_unused(const std::string& name) const {
  Expr::variable(name);
  for (const std::vector<Named>* all : {&inputs_, &outputs_}) {
    if (std::ranges::count(*all, name, &Named::name) != 0) reject("Graph: the name '{}' is taken", name);
  }
}

Expr Graph::input(const std::string& name, DType dtype, const Dims& shape) {
  check_unused(name);
  Indices sizes;
  Dims fixed = shape;
  for (int axis = 0; axis < shape.size(); ++axis) {
    sizes.push_back(shape[axis] == dynamic ? Index::fresh_symbol() : shape[axis]);
    if (shape[axis] == dynamic) fixed[axis] = 1;
  }
  return inputs_.emplace_back(Named{name, tensor_variable(name, Tensor(nullptr, dtype, fixed).dtype(), sizes)}).value;
}

Expr Graph::scalar(const std::string& name, Expr::Type type) {
  check_unused(name);
  return inputs_.emplace_back(Named{name, Expr::variable(name, type)}).value;
}

void Graph::output(const std::string& name, const Expr& value) {
  check_unused(name);
  outputs_.push_back({name, value});
}

GraphPlan Graph::compile(const GraphOptions& options) const {
  return GraphPlan(std::make_shared<const CompiledGraph>(*this, options));
}

std::vector<std::string> Graph::differentiable_outputs(const std::vector<std::string>& wrt) const {
  std::vector<std::string> names;
  for (const Named& output : outputs_) {
    if (is_floating(output.value.dtype()) && Derivative({inputs_, outputs_}, wrt, {output.name}, "seed_").any)
      names.push_back(output.name);
  }
  return names;
}

Graph Graph::for_training(const std::vector<std::string>& wrt) const {
  const std::vector<Expr> forward = nodes_under(graph::values_of(outputs_));
  std::set<const Expr::Node*> costly;
  for (const Expr& x : forward) {
    if (x.node().kind == NodeKind::reduction || x.node().kind == NodeKind::external) costly.insert(&x.node());
  }
  const auto held = held_by(outputs_);
  const Derivative derivative({inputs_, outputs_}, wrt, differentiable_outputs(wrt), "seed_");
  Graph training = *this;
  const auto known = [&](const Expr& x) { return held.contains(&x.node()) || costly.contains(&x.node()); };
  for (const Expr& x : nodes_under(graph::values_of(derivative.results), known)) {
    if (!costly.contains(&x.node()) || held.contains(&x.node())) continue;
    std::string name = fmt::format("saved_{}", training.outputs_.size());
    while (std::ranges::count(inputs_, name, &Named::name) + std::ranges::count(outputs_, name, &Named::name) != 0)
      name += '_';
    training.output(name, x.type() == Expr::Type::real && !x.node().exact ? widen(x) : x);
  }
  training.remember(derivation("for_training", *this, wrt), false);
  return training;
}

Graph Graph::backward(const std::vector<std::string>& wrt, const std::vector<std::string>& seeded,
                      const std::string& prefix) const {
  const Formulas forward = graph::with_sizes_unified(*this);
  const Derivative derivative(forward, wrt, seeded, prefix);
  const auto held = held_by(forward.outputs);
  std::vector<Named> offered = forward.inputs;
  for (const Named& output : forward.outputs)
    offered.push_back({output.name, tensor_variable(output.name, output.value.dtype(), shape_of(output.value))});
  const std::vector<Expr> results = rewrite(graph::values_of(derivative.results), [&](const Expr& x, Expr::Node node) {
    if (node.kind == NodeKind::variable) return x;
    if (const auto found = held.find(&x.node()); found != held.end())
      return retype(find(offered, found->second->name, "output"), x.dtype());
    return node.kind == NodeKind::custom && !node.sole_rule ? node.operands[0] : make_expr(std::move(node));
  });

  std::set<const Expr::Node*> used;
  for (const Expr& x : nodes_under(results)) used.insert(&x.node());
  Graph backward;
  std::set<std::uint64_t> sizes;
  const auto take = [&](const Named& input) {
    backward.check_unused(input.name);
    backward.inputs_.push_back(input);
    for (const Index& size : shape_of(input.value)) sizes.insert(size.hash());
  };
  std::ranges::for_each(derivative.seeds, take);
  for (const Named& input : offered) {
    if (used.contains(&input.value.node())) take(input);
  }
  // An input may be needed for a size alone.
  const auto unknown = [&](const Index& size) {
    return size.kind() == Index::Kind::symbol && !sizes.contains(size.hash());
  };
  for (const Named& input : forward.inputs) {
    if (std::ranges::any_of(shape_of(input.value), unknown)) take(input);
  }
  for (std::size_t i = 0; i < results.size(); ++i) backward.output(derivative.results[i].name, results[i]);
  backward.remember(derivation("backward", *this, wrt).with("seeded", seeded).with("prefix", prefix), true);
  return backward;
}

}  // namespace warploom
