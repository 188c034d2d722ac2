#include "expr/origin.hpp"

#include "expr/node.hpp"

namespace warploom {

std::vector<std::optional<Expr>> Origin::gives_all(std::vector<std::optional<Expr>> results) && {
  const auto follow = [&](const Expr& x) { depth = std::max(depth, x.origin_ ? x.origin_->depth + 1 : 1); };
  for (const std::optional<Expr>& operand : operands) {
    if (operand) follow(*operand);
  }
  for (const Option& option : options) {
    if (const auto* x = std::get_if<Expr>(&option.value)) follow(*x);
  }
  // Destroying a chain recurses. Only calls that leave no node can make one this long, which then cannot be saved.
  const auto shared = depth > kMaxDepth ? std::make_shared<const Origin>("", Operands{})
                                        : std::make_shared<const Origin>(std::move(*this));
  for (int place = 0; std::optional<Expr> & result : results) {
    if (result) result->origin_ = shared, result->place_ = place;
    ++place;
  }
  return results;
}

std::vector<Expr> Origin::gives_each(const std::vector<Expr>& results) && {
  std::vector<Expr> each;
  for (const std::optional<Expr>& result : std::move(*this).gives_all({results.begin(), results.end()}))
    each.push_back(*result);
  return each;
}

}  // namespace warploom
