// Expressions that move or combine the elements of tensors. A negative axis counts from the last.
#pragma once

#include "warploom/expr.hpp"

namespace warploom {

/// Each element's position along `axis`, as an integer that broadcasts to `x`.
WARPLOOM_API Expr index(const Expr& x, int axis);
/// The size of an axis, as a real scalar.
WARPLOOM_API Expr size(const Expr& x, int axis);
/// `x` repeated to the shape of `like`, whose elements are not read.
WARPLOOM_API Expr broadcast(const Expr& x, const Expr& like);

/// Axis i of the result is axis `order[i]` of `x`.
WARPLOOM_API Expr permute(const Expr& x, const std::vector<int>& order);
WARPLOOM_API Expr transpose(const Expr& x, int first = -2, int second = -1);
/// Keeps the row-major order of the elements. One size may be `dynamic`, and is then inferred. So may more, if the
/// others are leading or trailing axes that are dynamic in `x` and stay as they are.
WARPLOOM_API Expr reshape(const Expr& x, const Dims& shape);

/// `start:stop:step` as Python reads it. A range of one position has to exist along a dynamic axis, and so broadcasts.
struct Range {
  std::optional<std::int64_t> start{}, stop{};
  std::int64_t step = 1;
};
WARPLOOM_API Expr slice(const Expr& x, int axis, const Range& range);
/// Equal parts.
WARPLOOM_API std::vector<Expr> split(const Expr& x, int parts, int axis = -1);
WARPLOOM_API Expr concatenate(const std::vector<Expr>& parts, int axis);

enum class Reduction { sum, product, min, max, amax, mean, norm1, norm2, product_no_zeros };

/// No `axes` means all of them. The order of operations is fixed, so results repeat bit for bit.
/// Over no elements, `min` and `max` give their type's far end and `mean` gives NaN.
WARPLOOM_API Expr reduce(const Expr& x, Reduction mode, const std::vector<int>& axes = {}, bool keep_axes = false);

/// Booleans as uint8, eight to a byte along the last axis, lowest bit first.
WARPLOOM_API Expr pack_bits(const Expr& x);
/// The reverse. The last axis gets the size of that of `like`.
WARPLOOM_API Expr unpack_bits(const Expr& bytes, const Expr& like);

}  // namespace warploom
