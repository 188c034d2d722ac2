#include "graph/spaces.hpp"

#include <algorithm>
#include <bit>
#include <numeric>

#include "expr/internal.hpp"

namespace warploom::graph {
namespace {

using Axes = std::vector<int>;

constexpr std::size_t kMostLoads = 8, kMostAnchors = 3;
constexpr int kMostRepeats = 64, kMostViews = 16, kMostOperations = 200;
/// A cluster holds a row of this many elements. With this many rows, one cluster to a row fills the card.
constexpr std::int64_t kLongRow = 1 << 18, kEnoughRows = 16;

Axes logical_order(const Expr& x) {
  Axes axes(x.rank());
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

Axes without_ones(const Expr& x, Axes axes) {
  std::erase_if(axes, [&](int axis) { return shape_of(x)[axis].constant() == 1; });
  return axes;
}

/// The axes that a reduction keeps, and those that it folds.
std::pair<Axes, Axes> sort_axes(const Expr::Node& reduction, const Axes& order) {
  std::pair<Axes, Axes> sorted;
  for (const int axis : order) (reduction.blocks[axis] == 1 ? sorted.first : sorted.second).push_back(axis);
  return sorted;
}

bool folds_whole_axes(const Expr::Node& node) { return std::ranges::count(node.blocks, 0) != 0; }

Index size_over(const Expr& x, const Axes& axes) {
  Index size = 1;
  for (const int axis : axes) size = size * shape_of(x)[axis];
  return size;
}

int most_coordinates(const Expr::Node& view) {
  int most = 1;
  for (const Indices& formulas : {view.source, view.target.value_or(Indices{})}) {
    for (const Index& formula : formulas) most = std::max(most, std::popcount(formula.coordinates()));
  }
  return most;
}

/// The columns are the innermost axes, and the rows any run of the others.
void add_map_spaces(std::vector<Space>& spaces, const Expr& anchor, const Axes& order) {
  spaces.push_back({anchor, {{{}, {}, order}}, false});
  for (auto columns = order.begin() + (order.empty() ? 0 : 1); columns != order.end(); ++columns) {
    for (auto end = columns; end != order.begin(); --end) {
      for (auto begin = order.begin(); begin != end; ++begin) {
        Axes batch(order.begin(), begin);
        batch.insert(batch.end(), end, columns);
        spaces.push_back({anchor, {{batch, {begin, end}, {columns, order.end()}}}, false});
      }
    }
  }
}

Space space_for_share(const Expr::Node& partial, const Axes& order) {
  const auto [kept, folded] = sort_axes(partial, order);
  const auto inner = std::ranges::mismatch(kept.rbegin(), kept.rend(), order.rbegin(), order.rend()).in1.base();
  if (inner == kept.end()) return {partial.operands[0], {{kept, {}, folded}}, false};
  return {partial.operands[0], {{{kept.begin(), inner}, folded, {inner, kept.end()}}}, false};
}

}  // namespace

void MemoryOrders::set(const Expr& input, const Layout& layout) {
  orders_.insert_or_assign(
      &input.node(),
      std::pair(input, without_ones(input, {layout.order.begin(), layout.order.begin() + input.rank()})));
}

const Axes& MemoryOrders::of(const Expr& x) {
  if (const auto found = orders_.find(&x.node()); found != orders_.end()) return found->second.second;
  const Expr::Node& node = x.node();
  Axes order = logical_order(x);
  const auto like = std::ranges::find_if(node.operands, [&](const Expr& operand) {
    return node.kind != NodeKind::pointwise || product(shape_of(operand)) == product(node.shape);
  });
  if (like != node.operands.end() && node.kind != NodeKind::partial && node.kind != NodeKind::external) {
    for (const int axis : of(*like)) {
      const unsigned own =
          node.kind == NodeKind::view ? node.source[axis].coordinates() : 1U << (axis + x.rank() - like->rank());
      std::ranges::stable_sort(order, {}, [&](int other) { return (own >> other & 1) != 0 ? other : -1; });
    }
  }
  return orders_.emplace(&node, std::pair(x, without_ones(x, order))).first->second.second;
}

std::vector<Expr> split_reductions(std::span<const Expr> outputs, MemoryOrders& orders, bool batch_invariant,
                                   const std::function<Index()>& new_symbol) {
  return rewrite(outputs, [&](const Expr& x, Expr::Node node) {
    if (node.operands.empty()) return x;
    if (node.kind != NodeKind::reduction || node.unsplit || !folds_whole_axes(node)) return make_expr(std::move(node));
    const Expr& operand = node.operands[0];
    const Axes& order = orders.of(operand);
    const auto [kept, folded] = sort_axes(node, order);
    const Index results = size_over(operand, kept);
    const std::optional<std::int64_t> length = size_over(operand, folded).constant();
    const bool few_and_long = kept.empty()
                                  ? length.value_or(kLongRow) >= 1 << 14
                                  : results.constant().value_or(kEnoughRows) < kEnoughRows && length > kLongRow;
    if (folded.empty() ||
        (folded.back() == order.back() && (!few_and_long || (batch_invariant && x.rank() > std::ssize(folded)))))
      return make_expr(std::move(node));

    Expr::Node finish = node;
    node.kind = NodeKind::partial;
    node.shape = {new_symbol(), results};
    finish.operands = {make_expr(std::move(node))};
    finish.shape = {1, results};
    finish.blocks = {0, 1};
    return reshape_to(make_expr(std::move(finish)), shape_of(x));
  });
}

std::set<const Expr::Node*> choose_cuts(std::span<const Expr> outputs) {
  struct Weight {
    std::set<std::uint64_t> loads;
    int views = 0, operations = 0;  ///< On the longest path.
    int repeats = 1;                ///< How often a coordinate may occur in the formula for an offset.
  };
  std::map<const Expr::Node*, Weight> weights;
  std::set<const Expr::Node*> cuts;
  const auto identity = [](const Expr& x) { return reinterpret_cast<std::uintptr_t>(&x.node()); };
  const auto cut = [&](const Expr& x) {
    if (x.node().kind != NodeKind::variable) cuts.insert(&x.node());
    weights[&x.node()] = {{identity(x)}};
  };
  const auto weigh = [&](const Expr& x) {
    Weight total;
    const bool moves = x.node().kind == NodeKind::view || x.node().kind == NodeKind::concatenation;
    for (const Expr& operand : x.node().operands) {
      const Weight& part = weights[&operand.node()];
      for (const std::uint64_t load : part.loads)
        total.loads.insert(moves ? load * 0x9e3779b97f4a7c15 + identity(x) + 1 + (&operand - x.node().operands.data())
                                 : load);
      total.views = std::max(total.views, part.views + (moves ? 1 : 0));
      total.repeats = std::max(total.repeats, part.repeats * most_coordinates(x.node()));
      total.operations = std::max(total.operations, part.operations + 1);
    }
    // An index is no load, but it too is computed again for each place at which it is taken.
    if (x.node().kind == NodeKind::index && x.rank() > 0) total.loads.insert(0);
    return total;
  };
  const std::vector<Expr> nodes = nodes_under(outputs);
  // A formula that places cuts of its own gets more room between them.
  const bool has_cuts = std::ranges::any_of(nodes, [](const Expr& x) { return x.node().kept; });
  // So does one over windows, whose neighbouring loads find each other's lines in L1.
  const bool has_windows = std::ranges::any_of(nodes, [](const Expr& x) { return x.node().name == "window"; });
  const std::size_t most_loads = (has_windows ? 4 : has_cuts ? 3 : 1) * kMostLoads;
  for (const Expr& x : nodes) {
    const Expr::Node& node = x.node();
    const bool kept_anyway = node.kept || node.kind == NodeKind::partial || node.kind == NodeKind::external ||
                             (node.kind == NodeKind::variable && node.dtype);
    Weight weight = weigh(x);
    while (node.kind == NodeKind::pointwise && weight.loads.size() > most_loads) {
      cut(*std::ranges::max_element(node.operands, {},
                                    [&](const Expr& operand) { return weights[&operand.node()].loads.size(); }));
      weight = weigh(x);
    }
    weights[&node] = weight;
    if (kept_anyway || weight.loads.size() > most_loads || weight.repeats > kMostRepeats || weight.views > kMostViews ||
        weight.operations > kMostOperations)
      cut(x);
  }
  return cuts;
}

std::vector<Space> candidate_spaces(std::span<const Sink> sinks, std::span<const Expr> nodes, MemoryOrders& orders,
                                    const Surroundings& around) {
  std::vector<Space> spaces;
  const auto is_share = [](const Sink& sink) {
    return sink.value.node().kind == NodeKind::partial && sink.stored == &sink.value.node();
  };
  const auto is_written = [&](const Expr& x) {
    return std::ranges::any_of(sinks, [&](const Sink& sink) { return sink.stored == &x.node(); });
  };
  std::vector<const Expr::Node*> reductions;
  for (auto x = nodes.rbegin(); x != nodes.rend(); ++x) {
    const Expr::Node& node = x->node();
    if (node.kind != NodeKind::reduction || (around.is_leaf(*x) && !is_written(*x))) continue;
    const Expr& anchor = node.operands[0];
    const auto alike = [&](const Expr::Node* other) {
      return other->blocks == node.blocks && shape_of(other->operands[0]) == shape_of(anchor);
    };
    if (!is_written(*x) && (reductions.size() >= kMostAnchors || std::ranges::any_of(reductions, alike))) continue;
    reductions.push_back(&node);
    const auto [kept, folded] = sort_axes(node, orders.of(anchor));
    if (!folds_whole_axes(node)) {
      add_map_spaces(spaces, anchor, orders.of(anchor));
      add_map_spaces(spaces, anchor, without_ones(anchor, logical_order(anchor)));
      continue;
    }
    // Only a share that keeps some of the rows' axes needs a batch.
    for (auto rows = kept.begin();; ++rows) {
      spaces.push_back({anchor, {{{kept.begin(), rows}, {rows, kept.end()}, folded}}, true});
      if (rows == kept.end() || std::ranges::none_of(sinks, is_share)) break;
    }
  }
  for (const Sink& sink : sinks) {
    if (!is_share(sink) && &sink != &sinks.front() && &sink != &sinks.back()) continue;
    const Expr& anchor = is_share(sink) ? sink.value.node().operands[0] : sink.value;
    if (is_share(sink)) spaces.push_back(space_for_share(sink.value.node(), orders.of(anchor)));
    add_map_spaces(spaces, anchor, orders.of(anchor));
  }
  return spaces;
}

}  // namespace warploom::graph
