#include "graph/cover.hpp"

#include <algorithm>

namespace warploom::graph {

namespace {

/// A chain of reshapes makes formulas grow exponentially.
constexpr int kMostTerms = 100;

}  // namespace

Covers::Covers(const Space& space, std::span<const Expr> nodes, const Surroundings& around)
    : reduces_rows_(space.reduces_rows) {
  Indices place(space.anchor.rank());
  for (const Coordinate which : {kBatch, kRow, kColumn}) {
    Indices sizes;
    for (const int axis : space.axes[which]) sizes.push_back(shape_of(space.anchor)[axis]);
    extents_[which] = product(sizes);
    const Indices own = delinearise(coordinate(which), sizes);
    for (std::size_t i = 0; i < own.size(); ++i) place[space.axes[which][i]] = own[i];
  }
  covers_[&space.anchor.node()] = {place};
  std::vector<Expr> inner;
  std::ranges::copy_if(nodes, std::back_inserter(inner), [&](const Expr& x) { return !around.buffer_of(x); });
  for (std::size_t known = 0; known != covers_.size(); std::ranges::reverse(inner)) {
    known = covers_.size();
    for (const Expr& x : inner) spread(x);
  }
}

void Covers::spread(const Expr& x) {
  const Expr::Node& node = x.node();
  for (const Expr& operand : node.operands) {
    const auto own = covers_.find(&node), other = covers_.find(&operand.node());
    const bool forward = own == covers_.end();
    if (forward == (other == covers_.end())) continue;
    Cover cover = (forward ? other : own)->second;
    if (node.kind == NodeKind::pointwise && product(node.shape) == product(shape_of(operand))) {
      if (forward) cover.place.insert(cover.place.begin(), x.rank() - operand.rank(), 0);
      cover.place = broadcast_place(forward ? node.shape : shape_of(operand), cover.place);
    } else if (node.target) {
      cover.place = at(forward ? *node.target : node.source, cover.place);
    } else if (const auto reduced = node.kind == NodeKind::reduction && forward && cover.grain == Grain{}
                                        ? after_reduction(node, cover.place)
                                        : std::nullopt) {
      cover = *reduced;
    } else {
      continue;
    }
    if (std::ranges::any_of(cover.place, [](const Index& index) { return index.terms() > kMostTerms; })) continue;
    covers_.emplace(forward ? &node : &operand.node(), std::move(cover));
  }
}

std::optional<Cover> Covers::after_reduction(const Expr::Node& node, const Indices& place) const {
  Cover cover{place};
  unsigned kept = 0, folded = 0;
  for (std::size_t axis = 0; axis < place.size(); ++axis) {
    const int block = node.blocks[axis];
    (block == 1 ? kept : folded) |= place[axis].coordinates();
    if (block == 1) continue;
    const bool across = place[axis] == Index::coordinate(kColumn), down = place[axis] == Index::coordinate(kRow);
    if (block == 0 ? !reduces_rows_ || (place[axis].coordinates() & ~kOnColumn) != 0 : !across && !down)
      return std::nullopt;
    (down ? cover.grain.rows : cover.grain.columns) = block;
    cover.place[axis] = node.shape[axis].constant() == 1 ? 0 : place[axis] / block;
  }
  const bool whole_rows = cover.grain.columns == 0;
  return (kept & (whole_rows ? kOnColumn : folded)) == 0 ? std::optional(cover) : std::nullopt;
}

std::optional<Cover> Covers::of(const Expr& x) const {
  if (const auto found = covers_.find(&x.node()); found != covers_.end()) return found->second;
  // An unrelated value can still ride along, if it has an element for each point or for each row.
  const Indices place{coordinate(kBatch), coordinate(kRow), coordinate(kColumn)};
  for (const int used : {3, 2}) {
    const auto extents = std::span(extents_).first(used);
    if (product(shape_of(x)) == product(extents) && (used == 3 || reduces_rows_)) {
      return Cover{delinearise(linearise(std::span(place).first(used), extents), shape_of(x)), {1, used == 3 ? 1 : 0}};
    }
  }
  return std::nullopt;
}

}  // namespace warploom::graph
