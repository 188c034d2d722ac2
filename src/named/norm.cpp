#include "warploom/norm.hpp"

#include "expr/origin.hpp"
#include "named/recipes.hpp"

namespace warploom {
namespace {

using Gradients = std::vector<std::optional<Expr>>;

Expr row_mean(const Expr& x) { return fold_rows(x, Fold::sum) / size(x, -1); }

struct Normalised {
  Expr value, mean, rstd;
};

/// The gradient of `x`, and the terms that sum to those of the factor and the bias.
Gradients norm_gradients(const Expr& grad, const Expr& x, const Expr& factor, const Expr& mean, const Expr& rstd,
                         bool centered) {
  const Expr g = widen(grad), unit = (centered ? x - mean : x) * rstd, scaled = g * factor;
  const Expr projected = fma(unit, -row_mean(scaled * unit), scaled);
  return {rstd * (centered ? projected - row_mean(scaled) : projected), g * unit, g};
}

Normalised normalise(const Expr& x, const Expr& factor, const std::optional<Expr>& bias, const Expr& eps,
                     bool centered) {
  Expr mean = centered ? row_mean(widen(x)) : 0.0, deviation = centered ? x - mean : widen(x);
  Expr variance = row_mean(deviation * deviation);
  // The spread of float32 values can be as small as the rounding error of their mean, which this takes out.
  if (centered && size_of(x.dtype()) > 2) {
    const Expr drift = row_mean(deviation);
    mean = mean + drift;
    deviation = deviation - drift;
    variance = maximum(variance - drift * drift, 0);
  }
  const Expr rstd = rsqrt(variance + eps), unit = deviation * rstd,
             value = bias ? fma(unit, factor, *bias) : unit * factor;
  const auto rule = [centered](const Expr& y, const Expr& g) {
    const std::vector<Expr>& in = y.node().operands;
    Gradients gradients = norm_gradients(g, in[1], in[2], in[4], in[5], centered);
    gradients.insert(gradients.begin(), std::nullopt);
    return gradients;
  };
  return {with_gradient(retype(value, x.dtype()), {x, factor, bias.value_or(0), mean, rstd}, rule), mean, rstd};
}

Expr factor_of(const named::Given& given, const Expr& x) {
  if (!given.optional("weight")) return 1;
  const Expr weight = given.floating_like("weight", x);
  return given.request.flag ? 1 + weight : weight;
}

void run_norm(const char* operation, double eps, const Destination& out, const Tensor& x,
              const std::optional<Tensor>& weight, const std::optional<Tensor>& bias, const NormOptions& options,
              Stream stream) {
  named::Call call({.operation = operation, .flag = options.zero_centered, .batch_invariant = options.batch_invariant});
  call.in("x", x)
      .in("weight", weight)
      .in("bias", bias)
      .in("eps", options.eps.value_or(eps))
      .in("residual", options.residual);
  if (options.clamp) call.in("low", options.clamp->first).in("high", options.clamp->second);
  call.out(out)
      .out("sum", options.sum)
      .out("mean", options.mean)
      .out("rstd", options.rstd)
      .out("clamp_mask", options.clamp_mask)
      .run(stream);
}

}  // namespace

named::Values named::norm_recipe(const Given& given) {
  Values results;
  Expr x = given.floating("x");
  const DType dtype = x.dtype();
  if (given.optional("residual")) {
    const Expr residual = given.floating_like("residual", x);
    x = results.emplace("sum", cast(x + residual, residual.dtype())).first->second;
  }
  const bool centered = given.request.operation == "layer_norm";
  const auto bias = given.optional("bias") ? std::optional(given.floating_like("bias", x)) : std::nullopt;
  Normalised y = normalise(x, factor_of(given, x), bias, given["eps"], centered);
  if (given.optional("low")) {
    const Expr mask = pack_bits(y.value > given["low"] && y.value < given["high"]);
    results.emplace("clamp_mask", mask);
    y.value =
        with_gradient(clamp(y.value, given["low"], given["high"]), {y.value, mask}, [](const Expr& own, const Expr& g) {
          return Gradients{std::nullopt, where(unpack_bits(own.node().operands[2], g), g, 0)};
        });
  }
  results.insert({{"out", retype(y.value, dtype)}, {"rstd", y.rstd}});
  if (centered) results.emplace("mean", y.mean);
  return results;
}

named::Values named::norm_backward_recipe(const Given& given) {
  const Expr x = given.floating("x"), like = given.optional("weight").value_or(x);
  Expr grad = given.floating_like("grad", x);
  if (const auto mask = given.optional("clamp_mask")) grad = where(unpack_bits(*mask, x), grad, 0);
  Indices rows = shape_of(x);
  rows[checked_axis("norm", x, -1)] = 1;
  const auto statistic = [&](const char* name) { return broadcast_to(given.floating(name), rows); };
  const bool centered = given.optional("mean").has_value();
  const Gradients parts =
      norm_gradients(grad, x, factor_of(given, x), centered ? statistic("mean") : 0, statistic("rstd"), centered);
  const Indices shape = given.optional("weight") ? shape_of(like) : Indices{shape_of(x).back()};
  return {{"out",
           retype(given.optional("sum_grad") ? *parts[0] + given.floating_like("sum_grad", x) : *parts[0], x.dtype())},
          {"weight_grad", retype(sum_to(*parts[1], shape), like.dtype())},
          {"bias_grad", retype(sum_to(*parts[2], shape), like.dtype())}};
}

Expr layer_norm(const Expr& x, const std::optional<Expr>& weight, const std::optional<Expr>& bias, const Expr& eps) {
  return Origin("layer_norm", {x, weight, bias, eps}).gives(normalise(x, weight.value_or(1), bias, eps, true).value);
}

Expr rms_norm(const Expr& x, const std::optional<Expr>& weight, const Expr& eps) {
  return Origin("rms_norm", {x, weight, eps}).gives(normalise(x, weight.value_or(1), {}, eps, false).value);
}

void layer_norm(const Destination& out, const Tensor& x, const std::optional<Tensor>& weight,
                const std::optional<Tensor>& bias, const NormOptions& options, Stream stream) {
  run_norm("layer_norm", 1e-5, out, x, weight, bias, options, stream);
}

void rms_norm(const Destination& out, const Tensor& x, const std::optional<Tensor>& weight,
              const std::optional<Tensor>& bias, const NormOptions& options, Stream stream) {
  run_norm("rms_norm", 1e-6, out, x, weight, bias, options, stream);
}

void norm_backward(const NormGradients& out, const Tensor& grad, const NormState& state,
                   const std::optional<Tensor>& sum_grad, Stream stream) {
  named::Call({.operation = "norm_backward", .flag = state.zero_centered, .batch_invariant = state.batch_invariant})
      .in("x", state.x)
      .in("grad", grad)
      .in("weight", state.weight)
      .in("mean", state.mean)
      .in("rstd", state.rstd)
      .in("clamp_mask", state.clamp_mask)
      .in("sum_grad", sum_grad)
      .out("out", out.x)
      .out("weight_grad", out.weight)
      .out("bias_grad", out.bias)
      .run(stream);
}

}  // namespace warploom
