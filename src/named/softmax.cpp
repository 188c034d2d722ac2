#include "warploom/softmax.hpp"

#include <cmath>

#include "core/fail.hpp"
#include "expr/option_fields.hpp"
#include "expr/origin.hpp"
#include "named/recipes.hpp"

namespace warploom {
namespace {

/// Which scores take part, if not all.
std::optional<Expr> kept_by(const Expr& x, std::optional<Expr> mask, bool causal) {
  if (mask && mask->type() != Expr::Type::boolean) reject("mask is {}; expected bool", name_of(mask->dtype()));
  if (mask) mask = broadcast(*mask, x);
  if (!causal) return mask;
  const Expr row = index(x, -2), visible = index(x, -1) <= row + index_value(shape_of(x).back() - shape_of(x).end()[-2],
                                                                             Expr::Type::integer);
  return mask ? *mask && visible : visible;
}

/// The gradient of the scaled scores.
Expr score_gradient(const Expr& y, const Expr& grad, const std::optional<Expr>& kept, bool log) {
  if (!log) return y * (grad - fold_rows(widen(grad * y), Fold::sum));
  const Expr g = kept ? where(*kept, grad, 0) : grad;
  return g - exp(y) * fold_rows(g, Fold::sum);
}

Expr softmax_of(const Expr& scaled, const std::optional<Expr>& kept, bool log) {
  const Expr scores = kept ? where(*kept, scaled, -HUGE_VAL) : scaled,
             top = stop_gradient(fold_rows(scores, Fold::max));
  const Expr shifted = scores - where(top == -HUGE_VAL, 0, top), weights = exp(shifted),
             total = fold_rows(weights, Fold::sum);
  const Expr divisor = where(total == 0, 1, total),
             y = log ? shifted - warploom::log(divisor) : weights * reciprocal(divisor);
  std::vector<Expr> inputs{scaled};
  if (kept) inputs.push_back(*kept);
  return with_gradient(y, inputs, [log](const Expr& own, const Expr& g) {
    const std::vector<Expr>& in = own.node().operands;
    return std::vector<std::optional<Expr>>{
        std::nullopt, score_gradient(own, g, in.size() > 2 ? std::optional(in[2]) : std::nullopt, log)};
  });
}

named::Call call_for(const char* operation, const SoftmaxOptions& options) {
  return named::Call({.operation = operation,
                      .variant = options.causal ? 1 : 0,
                      .flag = options.log,
                      .batch_invariant = options.batch_invariant});
}

}  // namespace

named::Values named::softmax_recipe(const Given& given) {
  const Expr x = given.floating("x");
  return {{"out", softmax_of(x * given["scale"], kept_by(x, given.optional("mask"), given.request.variant != 0),
                             given.request.flag)}};
}

named::Values named::softmax_backward_recipe(const Given& given) {
  const Expr y = given.floating("y");
  const std::optional<Expr> kept = kept_by(y, given.optional("mask"), given.request.variant != 0);
  return {{"out", retype(score_gradient(y, given.floating_like("grad", y), kept, given.request.flag) * given["scale"],
                         y.dtype())}};
}

Expr softmax(const Expr& x, const BasicSoftmaxOptions<Expr>& options) {
  const Expr result = softmax_of(x * options.scale, kept_by(x, options.mask, options.causal), options.log);
  return Origin("softmax", {x}).with("", options).gives(result);
}

void softmax(const Tensor& out, const Tensor& x, const SoftmaxOptions& options, Stream stream) {
  call_for("softmax", options)
      .in("x", x)
      .in("scale", options.scale)
      .in("mask", options.mask)
      .out("out", out)
      .run(stream);
}

void softmax_backward(const Tensor& out, const Tensor& grad, const Tensor& y, const SoftmaxOptions& options,
                      Stream stream) {
  call_for("softmax_backward", options)
      .in("y", y)
      .in("grad", grad)
      .in("scale", options.scale)
      .in("mask", options.mask)
      .out("out", out)
      .run(stream);
}

}  // namespace warploom
