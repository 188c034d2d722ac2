// A graph on the CPU. It knows nothing of fusion.
#include <array>
#include <cmath>
#include <unordered_map>

#include "core/threads.hpp"
#include "graph/definition.hpp"
#include "graph/external.hpp"
#include "warploom/array.hpp"

namespace warploom::graph {
namespace {

using Place = std::array<std::int64_t, Dims::kMaxRank>;

/// Calls `visit(number, place)` for each element of `shape`.
template <class Visit>
void for_each_place(const Dims& shape, const Visit& visit) {
  const std::int64_t count = Tensor(nullptr, u8, shape).element_count();
#pragma omp parallel for num_threads(loop_threads()) if (count > 1 << 14)
  for (std::int64_t number = 0; number < count; ++number) {
    Place place{};
    std::int64_t rest = number;
    for (int axis = shape.size() - 1; axis >= 0 && rest != 0; rest /= shape[axis--]) place[axis] = rest % shape[axis];
    visit(number, place);
  }
}

/// Broadcasts `tensor` to `rank` axes.
std::byte* address_in(const Tensor& tensor, const Place& place, int rank) {
  std::int64_t offset = 0;
  for (int back = 1; back <= tensor.rank(); ++back)
    offset += tensor.size(-back) == 1 ? 0 : place[rank - back] * tensor.stride(-back);
  return static_cast<std::byte*>(tensor.data()) + offset * size_of(tensor.dtype());
}

double element(const Tensor& tensor, const Place& place, int rank) {
  return load_element(tensor.dtype(), address_in(tensor, place, rank));
}

void copy(const Tensor& to, const Tensor& from) {
  for_each_place(to.shape(), [&](std::int64_t /*number*/, const Place& place) {
    const double value = element(from, place, to.rank());
    std::byte* address = address_in(to, place, to.rank());
    store_element(to.dtype(), address, value);
    // A cast would have saturated, so this infinity is a copy. Its code follows the largest number's.
    if (to.dtype() == e5m2 && std::isinf(value)) *address = std::byte(static_cast<int>(*address) + 1);
  });
}

Array converted(const Tensor& from, DType dtype) {
  Array to(dtype, from.shape());
  copy(to, from);
  return to;
}

double fold_block(const Expr::Node& node, const Array& x, const Place& block) {
  Place begin{}, end{};
  for (int axis = 0; axis < x.rank(); ++axis) {
    begin[axis] = block[axis] * node.blocks[axis];
    end[axis] = node.blocks[axis] == 0 ? x.size(axis) : std::min(begin[axis] + node.blocks[axis], x.size(axis));
    if (begin[axis] == end[axis]) return node.value;
  }
  double total = node.value;
  Place place = begin;
  for (int axis = 0; axis >= 0;) {
    total = finish_value(node, node.operation->evaluate(total, element(x, place, x.rank()), 0));
    for (axis = x.rank() - 1; axis >= 0 && ++place[axis] == end[axis]; --axis) place[axis] = begin[axis];
  }
  return total;
}

double value_at(const Expr::Node& node, const std::vector<Array>& operands, Place place, const std::int64_t* symbols) {
  const int rank = static_cast<int>(node.shape.size());
  Place source{};
  for (std::size_t axis = 0; axis < node.source.size(); ++axis)
    source[axis] = node.source[axis].evaluate(symbols, place.data());
  switch (node.kind) {
    case NodeKind::index: return finish_value(node, static_cast<double>(source[0]));
    case NodeKind::view:
      for (const auto& [formula, limit] : node.bounds) {
        const std::int64_t at = formula.evaluate(symbols, place.data());
        if (at < 0 || at >= limit.evaluate(symbols)) return node.value;
      }
      return element(operands[0], source, operands[0].rank());
    case NodeKind::reduction: return fold_block(node, operands[0], place);
    case NodeKind::pointwise: {
      const auto operand = [&](std::size_t i) { return i < operands.size() ? element(operands[i], place, rank) : 0; };
      return finish_value(node, node.operation->evaluate(operand(0), operand(1), operand(2)));
    }
    case NodeKind::concatenation: {
      const Array* part = operands.data();
      for (; place[node.axis] >= part->size(node.axis); ++part) place[node.axis] -= part->size(node.axis);
      return element(*part, place, rank);
    }
    default: return node.value;
  }
}

std::vector<Array> call_external(std::span<const Expr> results, const std::vector<Array>& operands,
                                 const std::int64_t* symbols) {
  const Expr::Node& node = results[0].node();
  std::vector<Array> typed, written;
  typed.reserve(operands.size());
  for (std::size_t i = 0; i < operands.size(); ++i) typed.push_back(converted(operands[i], node.operands[i].dtype()));
  for (const Expr& result : results) written.emplace_back(result.dtype(), evaluate(shape_of(result), symbols));
  node.external->run(std::vector<Tensor>(written.begin(), written.end()),
                     std::vector<Tensor>(typed.begin(), typed.end()), {}, {});
  for (Array& result : written) result = converted(result, f64);
  return written;
}

Array compute(const Expr& x, const std::vector<Array>& operands, const std::int64_t* symbols) {
  const Expr::Node& node = x.node();
  const Dims shape = evaluate(node.shape, symbols);
  Array result(f64, shape);
  for_each_place(shape, [&](std::int64_t number, const Place& place) {
    static_cast<double*>(result.data())[number] = value_at(node, operands, place, symbols);
  });
  return result;
}

}  // namespace

void run_reference(const Definition& definition, std::span<const Binding* const> bindings,
                   const std::int64_t* symbols) {
  const std::vector<Expr> outputs = values_of(definition.outputs), nodes = nodes_under(outputs);
  std::unordered_map<const Expr::Node*, int> uses;
  for (const Expr& output : outputs) ++uses[&output.node()];
  for (const Expr& x : nodes) {
    for (const Expr& operand : x.node().operands) ++uses[&operand.node()];
  }
  std::unordered_map<const Expr::Node*, Array> values;
  for (std::size_t i = 0; i < definition.inputs.size(); ++i) {
    const Expr::Node& input = definition.inputs[i].value.node();
    if (!uses.contains(&input)) continue;
    const double number = finish_value(input, bindings[i]->number);
    values[&input] = converted(bindings[i]->tensor.value_or(Tensor(&number, f64, {})), f64);
  }
  for (const Expr& x : nodes) {
    if (x.node().kind == NodeKind::variable) continue;
    std::vector<Array> operands;
    for (const Expr& operand : x.node().operands) {
      operands.push_back(values.at(&operand.node()));
      if (--uses[&operand.node()] == 0) values.erase(&operand.node());
    }
    if (!x.node().external) {
      values[&x.node()] = compute(x, operands, symbols);
    } else if (!values.contains(&x.node())) {
      const std::vector<Expr> results = results_with(x, nodes);
      const std::vector<Array> arrays = call_external(results, operands, symbols);
      for (std::size_t i = 0; i < results.size(); ++i) values[&results[i].node()] = arrays[i];
    }
  }
  for (std::size_t i = 0; i < outputs.size(); ++i)
    copy(*bindings[definition.inputs.size() + i]->tensor, values.at(&outputs[i].node()));
}

}  // namespace warploom::graph
