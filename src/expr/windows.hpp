// Windows that slide over the last axes of [batch, channel, positions...]. Convolution, pooling and resampling are
// formulas over them.
#pragma once

#include "expr/internal.hpp"

namespace warploom {

/// Along one axis.
struct Slide {
  std::int64_t size = 1, stride = 1, dilation = 1, before = 0, after = 0;

  std::int64_t span() const { return (size - 1) * dilation + 1; }
};
using Slides = std::vector<Slide>;

/// [batch, channel, outputs..., tap], with `fill` in the padding. Taps are numbered in row-major order.
Expr windows(const Expr& x, const Slides& slides, double fill = 0);
/// Its adjoint: each element of `shape` gets the sum of the taps that fall on it.
Expr overlap_add(const Expr& taps, const Slides& slides, const Indices& shape);
/// Folds the last axis, whose size is fixed, and drops it. Only a sum has a gradient.
Expr over_taps(const Expr& x, Fold mode);
/// Zeros after the last axis, up to a multiple of its fixed size.
Expr padded_to_multiple(const Expr& x, std::int64_t multiple);

}  // namespace warploom
