#include "named/batch_norm.hpp"

#include "expr/option_fields.hpp"
#include "expr/origin.hpp"
#include "named/replacement.hpp"
#include "named/spatial.hpp"

namespace warploom {
namespace {

using namespace named;
using Gradients = std::vector<std::optional<Expr>>;
using Parameters = BasicBatchNormOptions<Expr>;

/// The pivot is the mean of this share of the batch.
constexpr int kSampledShare = 32;

std::vector<int> all_but(const Expr& x, int axis) {
  std::vector<int> blocks(x.rank(), 0);
  blocks[axis] = 1;
  return blocks;
}

Expr count_per_channel(const Expr& x, int axis) {
  Indices shape = shape_of(x);
  shape[axis] = 1;
  return index_value(product(shape), Expr::Type::real);
}

/// With no elements it is zero.
Expr channel_mean(const Expr& x, int axis) {
  return fold(widen(x), Fold::sum, all_but(x, axis)) / maximum(count_per_channel(x, axis), 1);
}

struct Moments {
  Expr mean, variance;
};

/// In one pass. Sums are taken about a sample's mean, whose distance from the whole's is bounded by the spread, so
/// little cancels however large the mean is.
Moments moments_of(const Expr& x, int axis) {
  const Expr pivot = channel_mean(narrow(x, 0, 0, blocks_in(shape_of(x)[0], kSampledShare)), axis),
             deviation = widen(x) - pivot;
  const Expr drift = channel_mean(deviation, axis);
  return {pivot + drift, maximum(channel_mean(deviation * deviation, axis) - drift * drift, 0)};
}

Expr per_channel(const Expr& x, int axis) { return reshape_to(x, {shape_of(x)[axis]}); }

/// From that of the standardised values, `unit`, with each channel's means of `g` and of `g * unit`.
Expr input_gradient(const Expr& g, const Expr& unit, const Expr& rstd, const Expr& mean_g, const Expr& mean_product) {
  return rstd * (g - mean_g - unit * mean_product);
}

/// The gradient takes in how the statistics depend on `x`.
Expr standardised(const Expr& x, const Expr& mean, const Expr& rstd, int axis) {
  return with_gradient((x - mean) * rstd, {x, mean, rstd}, [axis](const Expr& y, const Expr& g) {
    const std::vector<Expr>& in = y.node().operands;
    const Expr unit = (in[1] - in[2]) * in[3];
    return Gradients{std::nullopt, input_gradient(g, unit, in[3], channel_mean(g, axis), channel_mean(g * unit, axis))};
  });
}

/// Vectors of channels. An empty batch leaves the running values as they are.
void add_statistics(Values& results, const Moments& batch, const Expr& count, const Parameters& options,
                    const Expr& eps, const Expr& momentum) {
  results.insert({{"mean", batch.mean}, {"rstd", rsqrt(batch.variance + eps)}});
  const auto moved = [&](const Expr& old, const char* name, const Expr& own) {
    const Expr checked = with_shape(old, name, shape_of(own));
    return stop_gradient(retype(checked + where(count > 0, momentum, 0) * (own - checked), old.dtype()));
  };
  if (options.running_mean) results.emplace("new_mean", moved(*options.running_mean, "running_mean", batch.mean));
  if (options.running_variance)
    results.emplace("new_variance", moved(*options.running_variance, "running_variance",
                                          batch.variance * count / maximum(count - 1, 1)));
}

Values normalised(const Expr& x, const Parameters& options, int axis, const Expr& eps, const Expr& momentum) {
  if (x.rank() < 2 || !is_floating(x.dtype()))
    reject("batch_norm: x is {} {}; expected a floating type, a batch and channels", name_of(x.dtype()),
           to_string(shape_of(x)));
  const auto spread = [&](const Expr& values, const char* name) {
    return along_channels(widen(values), name, x, axis);
  };
  Values results;
  Expr unit = 0;
  if (!options.training) {
    if (!options.running_mean || !options.running_variance)
      reject("batch_norm: inference needs running_mean and running_variance");
    unit = (x - spread(*options.running_mean, "running_mean")) *
           rsqrt(spread(*options.running_variance, "running_variance") + eps);
  } else if (options.mean && options.rstd) {
    unit = standardised(x, spread(*options.mean, "mean"), spread(*options.rstd, "rstd"), axis);
  } else {
    const Moments batch = moments_of(x, axis);
    add_statistics(results, {per_channel(batch.mean, axis), per_channel(batch.variance, axis)},
                   count_per_channel(x, axis), options, eps, momentum);
    unit = standardised(x, batch.mean, rsqrt(batch.variance + eps), axis);
  }
  results.emplace("unit", unit);
  const Expr scaled = options.weight ? unit * spread(*options.weight, "weight") : unit;
  results.emplace("out", retype(finished(scaled, axis, options.bias, options.residual, options.activation), x.dtype()));
  return results;
}

Parameters parameters_of(const Given& given) {
  return {.weight = given.optional("weight"),
          .bias = given.optional("bias"),
          .running_mean = given.optional("running_mean"),
          .running_variance = given.optional("running_variance"),
          .training = given.request.flag,
          .residual = given.optional("residual"),
          .activation = activation_of(given.request),
          .mean = given.optional("saved_mean"),
          .rstd = given.optional("saved_rstd")};
}

Expr counts_of(const Expr& x) { return broadcast_to(count_per_channel(x, 1), {shape_of(x)[1]}); }

/// Across ranks, the gradient of `x` takes two calls. One gives sums, and the next is given their totals.
void add_shared_gradient(Values& results, const Given& given) {
  const Expr unit = results.at("unit"), out = results.at("out");
  const Expr g = gradient(out, unit, with_shape(given["output_grad"], "grad", shape_of(out)));
  const auto summed = [](const Expr& x) { return per_channel(fold(widen(x), Fold::sum, all_but(x, 1)), 1); };
  results.insert({{"sums_of_grad", summed(g)}, {"sums_of_products", summed(g * unit)}, {"counts", counts_of(unit)}});
  if (!given.optional("counts")) return;
  const auto spread = [&](const char* name) { return along_channels(given[name], name, unit, 1); };
  const Expr count = maximum(spread("counts"), 1);
  results.emplace("shared_grad_x", input_gradient(g, unit, spread("saved_rstd"), spread("sums_of_grad") / count,
                                                  spread("sums_of_products") / count));
}

}  // namespace

Call named::batch_norm_call(const char* operation, const BatchNormOptions& options) {
  Call call({.operation = operation,
             .variant = variant_of(options.activation),
             .flag = options.training,
             .spatial = SpatialRequest{}});
  return call.in("weight", options.weight)
      .in("bias", options.bias)
      .in("running_mean", options.running_mean)
      .in("running_variance", options.running_variance)
      .in("residual", options.residual)
      .in("eps", options.eps)
      .in("momentum", options.momentum);
}

Call named::batch_norm_call_again(const Tensor& x, const BatchNormOptions& options) {
  return batch_norm_call("batch_norm", options)
      .in("x", x)
      .in("saved_mean", options.mean)
      .in("saved_rstd", options.rstd);
}

void named::run_with_statistics(Call& call, const BatchNormOptions& options, Stream stream) {
  const Replacement mean(options.running_mean, stream), variance(options.running_variance, stream);
  call.out("mean", options.mean)
      .out("rstd", options.rstd)
      .out("new_mean", mean.next())
      .out("new_variance", variance.next())
      .run(stream);
  mean.commit();
  variance.commit();
}

Expr batch_norm(const Expr& x, const BasicBatchNormOptions<Expr>& options, bool channels_last) {
  if (options.mean || options.rstd) reject("batch_norm: a graph node has no mean or rstd");
  const Expr result = normalised(x, options, channels_last ? x.rank() - 1 : 1, options.eps, options.momentum).at("out");
  return Origin("batch_norm", {x}).with("", options).with("channels_last", channels_last).gives(result);
}

Values named::batch_norm_recipe(const Given& given) {
  const Expr x = given["x"];
  const int axis = spatial_of(given).sliding.channels_last ? x.rank() - 1 : 1;
  Values results = normalised(x, parameters_of(given), axis, given["eps"], given["momentum"]);
  if (axis == 1 && given.optional("output_grad")) add_shared_gradient(results, given);
  return results;
}

Values named::batch_moments_recipe(const Given& given) {
  const Expr x = given.floating("input");
  if (x.rank() < 2) reject("x has {} axes; expected a batch and channels", x.rank());
  const Moments own = moments_of(x, 1);
  return {{"means", per_channel(own.mean, 1)}, {"variances", per_channel(own.variance, 1)}, {"counts", counts_of(x)}};
}

Values named::combined_moments_recipe(const Given& given) {
  const auto total = [](const Expr& x) { return reduce(x, Reduction::sum, {0}); };
  const Expr count = total(given["counts"]), share = given["counts"] / maximum(count, 1);
  const Expr mean = total(share * given["means"]), distance = given["means"] - mean;
  Values results;
  add_statistics(results, {mean, total(share * (given["variances"] + distance * distance))}, count,
                 parameters_of(given), given["eps"], given["momentum"]);
  return results;
}

Values named::batch_norm_finalize_recipe(const Given& given) {
  const Parameters options = parameters_of(given);
  const Expr count = given["count"], mean = widen(given.floating("sum")) / maximum(count, 1);
  if (mean.rank() != 1 || options.residual || options.activation)
    reject("sum has {} axes; expected one, and no residual or activation", mean.rank());
  const auto vector = [&](const char* name) { return with_shape(given.floating(name), name, shape_of(mean)); };
  Values results;
  add_statistics(results, {mean, maximum(fma(-mean, mean, widen(vector("sum_of_squares")) / maximum(count, 1)), 0)},
                 count, options, given["eps"], given["momentum"]);
  const Expr scale = options.weight ? results.at("rstd") * vector("weight") : results.at("rstd");
  results.insert({{"scale", scale}, {"shift", (options.bias ? vector("bias") : 0) - mean * scale}});
  return results;
}

void batch_norm(const Tensor& out, const Tensor& x, const BatchNormOptions& options, Stream stream) {
  Call call = batch_norm_call("batch_norm", options).in("x", x).out("out", out);
  if (options.training) return run_with_statistics(call, options, stream);
  call.out("mean", options.mean).out("rstd", options.rstd).run(stream);
}

void batch_norm_backward(const LayerGradients& gradients, const Tensor& grad, const Tensor& x,
                         const BatchNormOptions& options, Stream stream) {
  Call call = batch_norm_call_again(x, options);
  run_backward(call, gradients, grad, stream);
}

void batch_norm_finalize(const Tensor& scale, const Tensor& shift, const Tensor& sum, const Tensor& sum_of_squares,
                         std::int64_t count, const BatchNormOptions& options, Stream stream) {
  if (count < 0) reject("batch_norm_finalize: count is {}; expected at least 0", count);
  Call call = batch_norm_call("batch_norm_finalize", options);
  call.in("sum", sum).in("sum_of_squares", sum_of_squares).in("count", static_cast<double>(count));
  run_with_statistics(call.out("scale", scale).out("shift", shift), options, stream);
}

}  // namespace warploom
