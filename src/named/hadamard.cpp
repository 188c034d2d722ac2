// The rotation that NVFP4 training gives to both operands of a weight gradient.
#include "core/fail.hpp"
#include "named/recipes.hpp"

namespace warploom {

Expr hadamard_rotate(const Expr& x) {
  constexpr int kPoints = 16;
  constexpr int kNegatedPoints = 0b1101'0111'1110'1000;  // Transformer Engine's signs, so that operands can be mixed.
  const int last = checked_axis("hadamard_rotate", x, -1);
  const Indices shape = shape_of(x);
  const auto scaled =
      named::in_whole_groups(widen(x) * 0.25, kPoints, "rotated row, whose length must be a multiple of 16");
  if (!scaled) reject("a rotated row has {} values; expected a multiple of 16", shape[last].number());
  const Index count = product(std::span(shape).first(last)) * blocks_in(shape[last], kPoints);
  const Expr terms = broadcast_to(reshape_to(*scaled, {count, 1, kPoints}), {count, kPoints, kPoints});
  // An entry of Hadamard's matrix is negative if its row and column share an odd number of bits.
  constexpr int kOddBitCounts = 0x6996;
  const Expr point = index(terms, 2),
             negated = (kOddBitCounts >> (index(terms, 1) & point) ^ kNegatedPoints >> point) & 1;
  return retype(reshape_to(fold(where(negated == 0, terms, -terms), Fold::sum, {1, 1, 0}), shape), x.dtype());
}

}  // namespace warploom
