// Expressions that combine elements.
#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "core/fail.hpp"
#include "expr/internal.hpp"
#include "expr/option_fields.hpp"
#include "expr/origin.hpp"

namespace warploom {
namespace {

using Type = Expr::Type;

double identity_of(Fold mode, Type type) {
  switch (mode) {
    case Fold::product: return 1;
    case Fold::min: return type == Type::real ? HUGE_VAL : INT32_MAX;
    case Fold::max: return type == Type::real ? -HUGE_VAL : INT32_MIN;
    default: return 0;  // `max_number` is for magnitudes.
  }
}

Expr fold_gradient(Fold mode, const Expr& y, const Expr& g) {
  const Expr& x = y.node().operands[0];
  const auto again = [&](const Expr& values, Fold other) {
    return fold(values, other, y.node().blocks, y.node().unsplit);
  };
  if (mode == Fold::sum) return broadcast(g, x);
  if (mode == Fold::product) {
    const Expr zero = x == 0, nonzero = where(zero, 1, x), others_zero = again(zero, Fold::sum) > zero;
    return where(others_zero, 0, g * again(nonzero, Fold::product) / nonzero);
  }
  // Found again, since `y` may have been stored rounded.
  const Expr chosen = x == again(x, mode);
  return where(chosen, g / again(chosen, Fold::sum), 0);
}

/// A few slices along outer axes combine elementwise, which fuses with anything.
std::optional<Expr> unrolled_fold(const Expr& x, Fold mode, const std::vector<int>& blocks) {
  const auto axis = static_cast<int>(std::ranges::find(blocks, 0) - blocks.begin());
  if (mode != Fold::sum || std::ranges::count(blocks, 0) != 1 || axis == x.rank() - 1) return std::nullopt;
  const std::int64_t count = shape_of(x)[axis].constant().value_or(0);
  if (count < 2 || count > 8) return std::nullopt;
  Expr total = narrow(x, axis, 0, 1);
  for (int i = 1; i < count; ++i) total = total + narrow(x, axis, i, 1);
  return total;
}

}  // namespace

Expr combine(Fold mode, const Expr& a, const Expr& b) {
  switch (mode) {
    case Fold::sum: return a + b;
    case Fold::product: return a * b;
    case Fold::min: return minimum(a, b);
    case Fold::max: return maximum(a, b);
    default: return maximum_number(a, b);
  }
}

Expr fold(const Expr& x, Fold mode, const std::vector<int>& blocks, bool unsplit) {
  const Expr combined = combine(mode, x, x);
  const Expr operand = x.type() == combined.type() ? x : retype(x, combined.dtype());
  const Expr any = Expr::variable("any", combined.type());
  constexpr std::array kNames{"sum", "product", "min", "max", "amax"};
  Expr::Node node{.kind = NodeKind::reduction,
                  .type = combined.type(),
                  .dtype = combined.node().dtype,
                  .shape = shape_of(x),
                  .operands = {operand},
                  .name = kNames.at(static_cast<int>(mode)),
                  .operation = combine(mode, any, any).node().operation,
                  .operand_type = combined.type(),
                  .value = identity_of(mode, combined.type()),
                  .blocks = blocks,
                  .unsplit = unsplit};
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (node.shape[axis].constant() == 1) node.blocks[axis] = 1;
    node.shape[axis] = blocks[axis] == 0 ? 1 : blocks_in(node.shape[axis], blocks[axis]);
  }
  if (std::ranges::count(node.blocks, 1) == x.rank())
    return mode == Fold::max_number ? maximum_number(operand, 0) : operand;
  if (const auto unrolled = unrolled_fold(operand, mode, node.blocks)) return *unrolled;
  if (mode != Fold::max_number && std::ranges::max(blocks) <= 1) {
    node.rule = [mode](const Expr& y, const Expr& g) {
      return std::vector<std::optional<Expr>>{fold_gradient(mode, y, g)};
    };
  }
  return make_expr(std::move(node));
}

std::vector<int> last_blocks(const Expr& x, int rows, int columns) {
  std::vector<int> blocks(x.rank(), 1);
  blocks[checked_axis("a row operation", x, -1)] = columns;
  if (rows != 1) blocks[checked_axis("a block operation", x, -2)] = rows;
  return blocks;
}

Expr fold_rows(const Expr& x, Fold mode) { return fold(x, mode, last_blocks(x, 1, 0), true); }

Expr sum_to(const Expr& x, const Indices& shape) {
  const int extra = x.rank() - static_cast<int>(shape.size());
  std::vector<int> blocks(x.rank());
  for (int axis = extra; axis < x.rank(); ++axis) blocks[axis] = shape[axis - extra].constant() == 1 ? 0 : 1;
  if (std::ranges::count(blocks, 0) == 0) return x;
  const Expr summed = fold(x, Fold::sum, blocks);
  return reshape_to(summed, Indices(shape_of(summed).begin() + extra, shape_of(summed).end()));
}

Expr reduce(const Expr& x, Reduction mode, const std::vector<int>& axes, bool keep_axes) {
  std::vector<int> blocks(x.rank(), axes.empty() ? 0 : 1);
  for (const int axis : axes) {
    if (std::exchange(blocks[checked_axis("reduce", x, axis)], 0) == 0) reject("reduce: axis {} is given twice", axis);
  }
  Indices kept, folded;
  for (int axis = 0; axis < x.rank(); ++axis) (blocks[axis] == 0 ? folded : kept).push_back(shape_of(x)[axis]);
  const auto over = [&](const Expr& values, Fold how) { return fold(values, how, blocks); };
  const auto real = [&] { return x.type() == Type::real ? x : widen(x); };
  const Expr result = [&] {
    switch (mode) {
      case Reduction::sum: return over(x, Fold::sum);
      case Reduction::product: return over(x, Fold::product);
      case Reduction::min: return over(x, Fold::min);
      case Reduction::max: return over(x, Fold::max);
      case Reduction::amax: return maximum(over(abs(x), Fold::max), 0);
      case Reduction::mean: return over(real(), Fold::sum) / index_value(product(folded), Type::real);
      case Reduction::norm1: return over(abs(x), Fold::sum);
      case Reduction::norm2: {
        // The gradient at zero is taken to be zero.
        const Expr values = real(), squares = over(values * values, Fold::sum);
        return where(squares == 0, 0, sqrt(where(squares == 0, 1, squares)));
      }
      case Reduction::product_no_zeros: return over(where(x == 0, 1, x), Fold::product);
    }
    reject("reduce: there is no mode {}", static_cast<int>(mode));
  }();
  return Origin("reduce", {x})
      .with("mode", mode)
      .with("axes", axes)
      .with("keep_axes", keep_axes)
      .gives(keep_axes ? result : reshape_to(result, kept));
}

namespace {

/// Where each element's field starts in its byte.
Expr field_shift(int bits, const Index& columns) {
  return index_value(Index::coordinate(0) % (8 / bits) * bits, Type::integer, {columns});
}

}  // namespace

Expr pack_fields(const Expr& x, int bits) {
  const std::vector<int> blocks = last_blocks(x, 1, 8 / bits);
  return cast(fold(x << field_shift(bits, shape_of(x).back()), Fold::sum, blocks), u8);
}

Expr unpack_fields(const Expr& bytes, int bits, const Index& columns) {
  const std::vector<int> blocks = last_blocks(bytes, 1, 8 / bits);
  if (bytes.dtype() != u8) reject("unpacking: the bytes are {}; expected uint8", name_of(bytes.dtype()));
  Indices shape = shape_of(bytes);
  shape.back() = columns;
  return expand_blocks(bytes, blocks, shape) >> field_shift(bits, columns) & ((1 << bits) - 1);
}

Expr pack_bits(const Expr& x) { return Origin("pack_bits", {x}).gives(pack_fields(x && true, 1)); }
Expr unpack_bits(const Expr& bytes, const Expr& like) {
  const Index columns = shape_of(like)[checked_axis("unpack_bits", like, -1)];
  return Origin("unpack_bits", {bytes, like}).gives(unpack_fields(bytes, 1, columns) != 0);
}

}  // namespace warploom
