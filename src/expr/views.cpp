// Expressions that move elements.
#include <algorithm>
#include <numeric>

#include "core/fail.hpp"
#include "expr/internal.hpp"
#include "expr/option_fields.hpp"
#include "expr/origin.hpp"

namespace warploom {
namespace {

using Gradients = std::vector<std::optional<Expr>>;

const Indices& operand_shape(const Expr& y) { return shape_of(y.node().operands[0]); }

Gradients narrow_gradient(const Expr& y, Expr g, int axis, std::int64_t step) {
  const Index length = shape_of(y)[axis], span = step == 1 ? length : greatest((length - 1) * std::abs(step) + 1, 0);
  const Index first = y.node().source[axis].at(Indices(y.rank()));
  if (step < 0) g = narrow(g, axis, length - 1, length, -1);
  if (const std::int64_t stride = std::abs(step); stride > 1) {
    Expr::Node spread = view_of(g, "slice", shape_of(g));
    spread.shape[axis] = span;
    spread.source = coordinates_for(g.rank());
    spread.source[axis] = spread.source[axis] / stride;
    // Only the first of each run is used.
    spread.rule = [=](const Expr& own, const Expr& next) -> Gradients {
      return {narrow(next, axis, 0, operand_shape(own)[axis], stride)};
    };
    Indices line(g.rank(), 1);
    line[axis] = span;
    g = where(index_value(Index::coordinate(axis) % stride, Expr::Type::integer, line) == 0,
              make_expr(std::move(spread)), 0);
  }
  const Index before = step > 0 ? first : first + 1 - span;
  return {pad_with_zeros(g, axis, before, operand_shape(y)[axis] - before - span)};
}

}  // namespace

Expr::Node view_of(const Expr& x, const char* name, Indices shape) {
  return {.kind = NodeKind::view,
          .type = x.type(),
          .dtype = x.node().dtype,
          .shape = std::move(shape),
          .operands = {x},
          .name = name};
}

int checked_axis(std::string_view operation, const Expr& x, int axis) {
  if (axis < -x.rank() || axis >= x.rank())
    reject("{}: the axis is {}; expected one of those of {}", operation, axis, to_string(shape_of(x)));
  return axis < 0 ? axis + x.rank() : axis;
}

Expr index_value(const Index& formula, Expr::Type type, Indices shape) {
  return make_expr({.kind = NodeKind::index,
                    .type = type,
                    .shape = std::move(shape),
                    .name = type == Expr::Type::real ? "size" : "index",
                    .source = {formula}});
}

Expr index(const Expr& x, int axis) {
  axis = checked_axis("index", x, axis);
  Indices line(x.rank(), 1);
  line[axis] = shape_of(x)[axis];
  return Origin("index", {x}).with("axis", axis).gives(index_value(Index::coordinate(axis), Expr::Type::integer, line));
}

Expr size(const Expr& x, int axis) {
  axis = checked_axis("size", x, axis);
  return Origin("size", {x}).with("axis", axis).gives(index_value(shape_of(x)[axis], Expr::Type::real));
}

Expr broadcast_to(const Expr& x, const Indices& shape) {
  const Indices& own = shape_of(x);
  if (own == shape) return x;
  Expr::Node node = view_of(x, "broadcast", shape);
  bool fits = own.size() <= shape.size();
  for (std::size_t back = 1; fits && back <= own.size(); ++back) {
    fits = own.end()[-back].constant() == 1 || equate(node, shape.end()[-back], own.end()[-back]);
  }
  if (!fits) reject("broadcast: the shape {} does not broadcast to {}", to_string(own), to_string(shape));
  node.source = broadcast_place(own, coordinates_for(shape.size()));
  node.rule = [](const Expr& /*y*/, const Expr& g) -> Gradients { return {g}; };
  return make_expr(std::move(node));
}

Expr broadcast(const Expr& x, const Expr& like) {
  return Origin("broadcast", {x, like}).gives(broadcast_to(x, shape_of(like)));
}

Expr permute(const Expr& x, const std::vector<int>& order) {
  std::vector<int> reverse(x.rank(), -1);
  Expr::Node node = view_of(x, "transpose", {});
  node.target.emplace();
  for (const int given : order) {
    const int axis = checked_axis("permute", x, given);
    reverse[axis] = static_cast<int>(node.shape.size());
    node.shape.push_back(shape_of(x)[axis]);
    node.target->push_back(Index::coordinate(axis));
  }
  if (order.size() != reverse.size() || std::ranges::count(reverse, -1) != 0) {
    reject("permute: the order is [{}]; expected each axis of {} once", fmt::join(order, ", "), to_string(shape_of(x)));
  }
  for (const int axis : reverse) node.source.push_back(Index::coordinate(axis));
  node.rule = [reverse](const Expr& /*y*/, const Expr& g) -> Gradients { return {permute(g, reverse)}; };
  return Origin("permute", {x}).with("order", order).gives(make_expr(std::move(node)));
}

Expr transpose(const Expr& x, int first, int second) {
  std::vector<int> order(x.rank());
  std::iota(order.begin(), order.end(), 0);
  std::swap(order[checked_axis("transpose", x, first)], order[checked_axis("transpose", x, second)]);
  return permute(x, order);
}

Expr reshape_to(const Expr& x, const Indices& shape) {
  const Indices& old = shape_of(x);
  if (old == shape) return x;
  // Axes that stay as they are keep their coordinates, which spares kernels a division.
  const auto most = std::min(std::ssize(old), std::ssize(shape));
  std::ptrdiff_t front = 0, back = 0;
  while (front < most && old[front] == shape[front]) ++front;
  while (front + back < most && old.end()[-back - 1] == shape.end()[-back - 1]) ++back;
  const auto middle = [&](const Indices& all) { return std::span(all.begin() + front, all.end() - back); };
  const auto translate = [&](const Indices& from, const Indices& to) {
    Indices place = coordinates_for(from.size());
    const Indices changed = delinearise(linearise(middle(place), middle(from)), middle(to));
    place.insert(place.erase(place.begin() + front, place.end() - back), changed.begin(), changed.end());
    return place;
  };
  Expr::Node node = view_of(x, "reshape", shape);
  if (!equate(node, product(middle(old)), product(middle(shape)))) {
    reject("reshape: the shapes {} and {} differ in their number of elements", to_string(old), to_string(shape));
  }
  node.source = translate(shape, old);
  node.target = translate(old, shape);
  node.rule = [](const Expr& y, const Expr& g) -> Gradients { return {reshape_to(g, operand_shape(y))}; };
  return make_expr(std::move(node));
}

Expr reshape(const Expr& x, const Dims& shape) {
  if (std::ranges::any_of(shape, [](std::int64_t size) { return size < dynamic; }))
    reject("reshape: the shape {} has a negative size", to_string(shape));
  const Indices& old = shape_of(x);
  const Dims known = x.shape();
  Indices sizes(shape.begin(), shape.end());
  auto unknown = std::ranges::count(shape, dynamic);
  int front = 0, back = 0;
  const auto carries = [&](int axis, int old_axis) {
    const bool inferred = shape[axis] == dynamic && unknown == 1;
    if (front + back >= std::min(x.rank(), shape.size()) || shape[axis] != known[old_axis] || inferred) return false;
    unknown -= shape[axis] == dynamic ? 1 : 0;
    sizes[axis] = old[old_axis];
    return true;
  };
  while (front < std::min(x.rank(), shape.size()) && carries(front, front)) ++front;
  while (front + back < std::min(x.rank(), shape.size()) && carries(shape.size() - 1 - back, x.rank() - 1 - back))
    ++back;
  if (unknown > 1)
    reject("reshape: the dynamic sizes of {} cannot all be told from {}", to_string(shape), to_string(old));
  if (const auto open = std::ranges::find(sizes, Index(dynamic)); open != sizes.end()) {
    *open = 1;
    *open = product({old.begin() + front, old.end() - back}) / product({sizes.begin() + front, sizes.end() - back});
  }
  return Origin("reshape", {x}).with("shape", shape).gives(reshape_to(x, sizes));
}

Expr narrow(const Expr& x, int axis, const Index& start, const Index& length, std::int64_t step) {
  Expr::Node node = view_of(x, "slice", shape_of(x));
  node.shape[axis] = length;
  node.source = coordinates_for(x.rank());
  node.source[axis] = node.source[axis] * step + start;
  node.rule = [=](const Expr& y, const Expr& g) { return narrow_gradient(y, g, axis, step); };
  return make_expr(std::move(node));
}

Expr slice(const Expr& x, int axis, const Range& range) {
  constexpr std::int64_t kFar = std::int64_t{1} << 60;
  axis = checked_axis("slice", x, axis);
  const std::int64_t step = std::clamp(range.step, -kFar, kFar);
  if (step == 0) reject("slice: the step is zero");
  if (step == 1 && range.start.value_or(0) == 0 && !range.stop) return x;
  Origin origin = Origin("slice", {x}).with("axis", axis).with("", range);
  const Index size = shape_of(x)[axis], lowest = step > 0 ? 0 : -1, highest = size + lowest;
  if (const std::int64_t only = range.start.value_or(0); !size.constant() && step == 1 &&
                                                         std::abs(std::clamp(only, -kFar, kFar)) < kFar &&
                                                         (only == -1 ? !range.stop : range.stop == only + 1)) {
    Expr::Node node = narrow(x, axis, only < 0 ? size + only : only, 1).node();
    equate(node, size, greatest(size, only < 0 ? -only : only + 1));
    return std::move(origin).gives(make_expr(std::move(node)));
  }
  const auto bound = [&](std::optional<std::int64_t> given, const Index& otherwise) {
    return !given                    ? otherwise
           : *given < 0              ? greatest(size + std::max(*given, -kFar), lowest)
           : *given == 0 && step > 0 ? lowest
                                     : least(*given, highest);
  };
  const Index start = bound(range.start, step > 0 ? lowest : highest),
              stop = bound(range.stop, step > 0 ? highest : lowest);
  const Index length = blocks_in(greatest(step > 0 ? stop - start : start - stop, 0), std::abs(step));
  return std::move(origin).gives(narrow(x, axis, start, length, step));
}

std::vector<Expr> split(const Expr& x, int parts, int axis) {
  constexpr int kMostParts = 10'000;
  axis = checked_axis("split", x, axis);
  if (parts > kMostParts) reject("split: there are {} parts; the limit is {}", parts, kMostParts);
  const Index size = shape_of(x)[axis], length = size / parts;
  std::vector<Expr> results;
  for (int part = 0; part < std::max(parts, 1); ++part) {
    Expr::Node node = narrow(x, axis, length * part, length).node();
    node.name = "split";
    if (parts < 1 || !equate(node, size, length * parts))
      reject("split: axis {} of {} does not have {} equal parts", axis, to_string(shape_of(x)), parts);
    results.push_back(make_expr(std::move(node)));
  }
  return Origin("split", {x}).with("parts", parts).with("axis", axis).gives_each(results);
}

Expr concatenate(const std::vector<Expr>& parts, int axis) {
  if (parts.empty()) reject("concatenate: there are no parts");
  axis = checked_axis("concatenate", parts[0], axis);
  Expr::Node node{.kind = NodeKind::concatenation,
                  .type = parts[0].type(),
                  .dtype = parts[0].node().dtype,
                  .shape = shape_of(parts[0]),
                  .operands = parts,
                  .name = "concatenate",
                  .axis = axis};
  for (const Expr& part : std::span(parts).subspan(1)) {
    bool fits = part.rank() == parts[0].rank();
    for (int own = 0; fits && own < part.rank(); ++own) {
      const auto size =
          own == axis ? node.shape[own] + shape_of(part)[own] : equate(node, node.shape[own], shape_of(part)[own]);
      fits = size.has_value();
      node.shape[own] = size.value_or(0);
    }
    if (!fits)
      reject("concatenate: the shapes {} and {} differ outside axis {}", to_string(shape_of(parts[0])),
             to_string(shape_of(part)), axis);
    if (part.node().dtype == node.dtype && part.type() == node.type) continue;
    const auto like = [](const Expr::Node& typed) { return make_expr({.type = typed.type, .dtype = typed.dtype}); };
    const Expr mixed = where(true, like(node), like(part.node()));
    node.type = mixed.type();
    node.dtype = mixed.node().dtype;
  }
  node.rule = [axis](const Expr& y, const Expr& g) {
    Gradients results;
    Index start;
    for (const Expr& part : y.node().operands) {
      results.emplace_back(narrow(g, axis, start, shape_of(part)[axis]));
      start = start + shape_of(part)[axis];
    }
    return results;
  };
  return Origin("concatenate", {parts.begin(), parts.end()}).with("axis", axis).gives(make_expr(std::move(node)));
}

Expr pad_with_zeros(const Expr& x, int axis, const Index& before, const Index& after) {
  std::vector<Expr> parts{x};
  const auto pad = [&](const Index& size, std::vector<Expr>::const_iterator place) {
    Indices shape = shape_of(x);
    shape[axis] = size;
    if (size.constant() != 0)
      parts.insert(place, broadcast_to(make_expr({.type = x.type(), .dtype = x.node().dtype}), shape));
  };
  pad(before, parts.begin());
  pad(after, parts.end());
  return parts.size() == 1 ? x : concatenate(parts, axis);
}

Expr expand_blocks(const Expr& x, const std::vector<int>& blocks, const Indices& shape) {
  Expr::Node node = view_of(x, "block scaling", shape);
  bool fits = x.rank() == std::ssize(shape);
  for (int axis = 0; fits && axis < x.rank(); ++axis) {
    fits = equate(node, blocks_in(shape[axis], blocks[axis]), shape_of(x)[axis]).has_value();
    node.source.push_back(Index::coordinate(axis) / blocks[axis]);
  }
  if (!fits)
    reject("block scaling: {} does not cover {} in blocks of [{}]", to_string(shape_of(x)), to_string(shape),
           fmt::join(blocks, ", "));
  return make_expr(std::move(node));
}

}  // namespace warploom
