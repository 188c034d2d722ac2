#include "warploom/activation.hpp"

#include "core/fail.hpp"
#include "expr/option_fields.hpp"
#include "expr/origin.hpp"
#include "named/recipes.hpp"

namespace warploom {
namespace {

Expr function_of(Activation kind, const Expr& x) {
  switch (kind) {
    case Activation::gelu: return gelu(x);
    case Activation::gelu_tanh: return gelu_tanh(x);
    case Activation::silu: return silu(x);
    case Activation::relu: return relu(x);
  }
  reject("there is no activation {}", static_cast<int>(kind));
}

Expr biased(const named::Given& given) {
  const Expr x = given.floating("x");
  return given.optional("bias") ? retype(x + given.floating_like("bias", x), x.dtype()) : x;
}

named::Call call_for(const char* operation, Activation kind, const ActivationOptions& options) {
  return named::Call({.operation = operation, .variant = static_cast<int>(kind), .flag = options.gated});
}

}  // namespace

Expr activate(const Expr& x, Activation kind, bool gated) {
  if (!gated) return function_of(kind, x);
  const auto product = [kind](const std::vector<Expr>& halves) { return function_of(kind, halves[0]) * halves[1]; };
  // Derived through the slices, each half's gradient would be padded with zeros and the two added.
  const Expr result = with_gradient(product(split(x, 2)), {x}, [product](const Expr& y, const Expr& g) {
    const std::vector<Expr> halves = split(y.node().operands[1], 2);
    const Expr again = product(halves);
    const auto parts = gradients({&again, 1}, {&g, 1}, halves);
    return std::vector<std::optional<Expr>>{std::nullopt, concatenate({*parts[0], *parts[1]}, -1)};
  });
  return Origin("activate", {x}).with("kind", kind).with("gated", gated).gives(result);
}

named::Values named::activation_recipe(const Given& given) {
  return {{"out", activate(biased(given), static_cast<Activation>(given.request.variant), given.request.flag)}};
}

named::Values named::activation_backward_recipe(const Given& given) {
  const Expr x = biased(given), y = activate(x, static_cast<Activation>(given.request.variant), given.request.flag);
  return {{"out", gradient(y, x, given.floating_like("grad", y))}};
}

void activate(const Destination& out, const Tensor& x, Activation kind, const ActivationOptions& options,
              Stream stream) {
  call_for("activate", kind, options).in("x", x).in("bias", options.bias).out(out).run(stream);
}

void activate_backward(const Destination& out, const Tensor& grad, const Tensor& x, Activation kind,
                       const ActivationOptions& options, Stream stream) {
  call_for("activate_backward", kind, options)
      .in("x", x)
      .in("grad", grad)
      .in("bias", options.bias)
      .out(out)
      .run(stream);
}

}  // namespace warploom
