#include "graph/definition.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "core/fail.hpp"
#include "graph/epilogues.hpp"

namespace warploom::graph {
namespace {

constexpr std::size_t kMostNodes = 20'000;

std::vector<Expr> roots_of(const Formulas& formulas) {
  std::vector<Expr> roots = values_of(formulas.inputs);
  for (const Named& output : formulas.outputs) roots.push_back(output.value);
  return roots;
}

/// Replaces each symbol by what `symbol` gives for it.
void map_sizes(Formulas& formulas, const std::function<Index(const Index&)>& symbol, bool drop_custom) {
  const auto update = [&](Index& index) {
    index = index.map([&](const Index& leaf) { return leaf.kind() == Index::Kind::symbol ? symbol(leaf) : leaf; });
  };
  const std::vector<Expr> roots = rewrite(roots_of(formulas), [&](const Expr& /*original*/, Expr::Node node) {
    if (drop_custom && node.kind == NodeKind::custom) return node.operands[0];
    std::ranges::for_each(node.shape, update);
    std::ranges::for_each(node.source, update);
    if (node.target) std::ranges::for_each(*node.target, update);
    for (auto& [first, second] : node.bounds) update(first), update(second);
    for (auto& [first, second] : node.equal_sizes) update(first), update(second);
    std::erase_if(node.equal_sizes, [](const auto& sizes) { return sizes.first == sizes.second; });
    return make_expr(std::move(node));
  });
  auto root = roots.begin();
  for (Named& input : formulas.inputs) input.value = *root++;
  for (Named& output : formulas.outputs) output.value = *root++;
}

}  // namespace

std::vector<Expr> values_of(std::span<const Named> named) {
  std::vector<Expr> values;
  values.reserve(named.size());
  for (const Named& one : named) values.push_back(one.value);
  return values;
}

Formulas with_sizes_unified(const Graph& graph) {
  Formulas formulas{graph.inputs(), graph.outputs()};
  const std::vector<Expr> nodes = nodes_under(roots_of(formulas));
  if (nodes.size() > kMostNodes) reject("Graph: it has {} nodes; the limit is {}", nodes.size(), kMostNodes);
  std::map<std::int64_t, Index> solved;
  const std::function<Index(const Index&)> resolve = [&](const Index& leaf) {
    const auto found = solved.find(leaf.number());
    return found == solved.end() ? leaf : found->second = found->second.map(resolve);
  };
  for (const Expr& x : nodes) {
    for (const auto& sizes : x.node().equal_sizes) {
      Index kept = sizes.first.map(resolve), dropped = sizes.second.map(resolve);
      const auto is_symbol = [](const Index& index) { return index.kind() == Index::Kind::symbol; };
      // The earlier input keeps its symbol, so that an error blames the later one.
      if (is_symbol(kept) && (!is_symbol(dropped) || kept.number() > dropped.number())) std::swap(kept, dropped);
      if (is_symbol(dropped) && !kept.holds(dropped)) solved.emplace(dropped.number(), kept);
      if (kept.constant() && dropped.constant() && kept != dropped) {
        reject("Graph: {} needs one dynamic size to be both {} and {}", x.node().name, kept.number(), dropped.number());
      }
    }
  }
  map_sizes(formulas, resolve, false);
  return formulas;
}

Definition::Definition(const Graph& graph, const GraphOptions& options)
    : Formulas(with_sizes_unified(graph)), name(options.name) {
  std::map<std::int64_t, int> numbers;
  for (int input = 0; input < std::ssize(inputs); ++input) {
    for (int axis = 0; axis < inputs[input].value.rank(); ++axis) {
      const Index& size = shape_of(inputs[input].value)[axis];
      if (size.kind() == Index::Kind::symbol && numbers.try_emplace(size.number(), symbols.size()).second)
        symbols.push_back({input, axis});
    }
  }
  const auto numbered = [&](const Index& symbol) {
    if (!numbers.contains(symbol.number()))
      reject("{}: a size comes from a tensor that is not an input of this graph", name);
    return Index::symbol(numbers.at(symbol.number()));
  };
  map_sizes(*this, numbered, true);

  std::set<const Expr::Node*> declared;
  for (const Named& input : inputs) declared.insert(&input.value.node());
  std::set<std::array<std::uint64_t, 2>> seen;
  for (const Expr& x : nodes_under(roots_of(*this))) {
    if (x.node().kind == NodeKind::variable && !declared.contains(&x.node()))
      reject("{}: {} is not an input of this graph", name, x.node().name);
    if (x.node().kind == NodeKind::lookup) reject("{}: it has a lookup, which only attention's rules may", name);
    for (const auto& [first, second] : x.node().equal_sizes) {
      if (seen.insert({first.hash(), second.hash()}).second) checks.push_back({first, second, x.node().name});
    }
    const Index count = product(shape_of(x));
    if (seen.insert({count.hash(), 0}).second) element_counts.push_back(count);
  }
  const std::vector<Expr> fused = fuse_products(values_of(outputs), options.batch_invariant);
  for (std::size_t i = 0; i < outputs.size(); ++i) outputs[i].value = fused[i];
}

Dims evaluate(const Indices& shape, const std::int64_t* symbols) {
  std::array<std::int64_t, Dims::kMaxRank> sizes{};
  for (std::size_t axis = 0; axis < shape.size(); ++axis) sizes[axis] = shape[axis].evaluate(symbols);
  return Dims(std::span(sizes).first(shape.size()));
}

}  // namespace warploom::graph
