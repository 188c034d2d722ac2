// Expressions that the library builds on but does not offer.
#pragma once

#include "expr/node.hpp"
#include "warploom/tensor_expr.hpp"

namespace warploom {

/// The same value, unrounded, with another `dtype`.
Expr retype(const Expr& x, DType dtype);
/// The same value with the `dtype` of statistics: float32 or wider.
Expr widen(const Expr& x);
/// The same value, which a graph computes once and stores. For a costly one that many elements use.
Expr kept_in_memory(const Expr& x);
/// The larger, or the one that is not NaN.
Expr maximum_number(const Expr& x, const Expr& z);
/// The 32 bits of a float as an integer, and back.
Expr float_bits(const Expr& x);
Expr float_from_bits(const Expr& x);

/// `value`, whose gradient goes to `inputs` by `rule`. To the rule, `value` is operand 0 and `inputs` follow.
/// A backward graph drops the rule and derives `value` itself, unless the rule `is_sole`.
Expr with_gradient(const Expr& value, const std::vector<Expr>& inputs, GradientRule rule, bool is_sole = false);
/// The gradient for each of `wrt` that has one.
std::vector<std::optional<Expr>> gradients(std::span<const Expr> outputs, std::span<const Expr> seeds,
                                           std::span<const Expr> wrt);

int checked_axis(std::string_view operation, const Expr& x, int axis);
Expr index_value(const Index& formula, Expr::Type type, Indices shape = {});
Expr broadcast_to(const Expr& x, const Indices& shape);
/// Sums over the axes along which a tensor of `shape` would broadcast to `x`.
Expr sum_to(const Expr& x, const Indices& shape);
Expr reshape_to(const Expr& x, const Indices& shape);
Expr narrow(const Expr& x, int axis, const Index& start, const Index& length, std::int64_t step = 1);
/// A view that has yet to get its `source`.
Expr::Node view_of(const Expr& x, const char* name, Indices shape);
Expr pad_with_zeros(const Expr& x, int axis, const Index& before, const Index& after);
/// Each element fills a block of a tensor of `shape`. Blocks at the edges may be partial.
Expr expand_blocks(const Expr& x, const std::vector<int>& blocks, const Indices& shape);

enum class Fold { sum, product, min, max, max_number };
Expr combine(Fold mode, const Expr& a, const Expr& b);
/// Keeps the rank. `blocks` has 1 for an axis that stays. The others are all 0, for whole axes; or they are among the
/// last two, and are powers of two up to 128.
Expr fold(const Expr& x, Fold mode, const std::vector<int>& blocks, bool unsplit = false);
/// Over the last axis, in one kernel with what uses the result.
Expr fold_rows(const Expr& x, Fold mode);
/// `blocks` for the last two axes of `x`.
std::vector<int> last_blocks(const Expr& x, int rows, int columns);

/// Fields of 1, 2 or 4 bits in uint8, lowest first.
Expr pack_fields(const Expr& x, int bits);
Expr unpack_fields(const Expr& bytes, int bits, const Index& columns);

}  // namespace warploom
