// The rotation that NVFP4 training gives to both operands of a weight gradient.
#include "core/fail.hpp"
#include "expr/origin.hpp"
#include "named/recipes.hpp"

namespace warploom {

namespace {

/// A node of its own to carry a check, which costs no copy.
Expr whole_view(const Expr& x) { return narrow(x, x.rank() - 1, 0, shape_of(x).back()); }

}  // namespace

Expr hadamard_rotate(const Expr& x) {
  constexpr int kPoints = 16;
  constexpr int kNegatedPoints = 0b1101'0111'1110'1000;  // Transformer Engine's signs, so that operands can be mixed.
  const int last = checked_axis("hadamard_rotate", x, -1);
  const Indices shape = shape_of(x);
  const auto groups = named::in_whole_groups(whole_view(is_floating(x.dtype()) ? x : widen(x)), kPoints,
                                             "rotated row, whose length must be a multiple of 16");
  if (!groups) reject("a rotated row has {} values; expected a multiple of 16", shape[last].number());
  const Index count = product(std::span(shape).first(last)) * blocks_in(shape[last], kPoints);
  // An entry of Hadamard's matrix is negative if its row and column share an odd number of bits.
  constexpr int kOddBitCounts = 0x6996;
  const Expr row = index_value(Index::coordinate(0), Expr::Type::integer, {kPoints, 1}), point = transpose(row);
  const Expr negated = (kOddBitCounts >> (row & point) ^ kNegatedPoints >> point) & 1;
  const Expr matrix = cast(where(negated == 0, 0.25, -0.25), groups->dtype());
  return Origin("hadamard_rotate", {x}).gives(reshape_to(linear(reshape_to(*groups, {count, kPoints}), matrix), shape));
}

}  // namespace warploom
