// Eager products. Each is a small graph, whose fusion makes the epilogue.
#include "core/fail.hpp"
#include "named/recipes.hpp"

namespace warploom {
namespace {

using named::Given;

Factor<Expr> factor_named(const Given& given, const std::string& name, const FactorFormat& format) {
  Factor<Expr> factor(given[name], format, given.optional(name + "_scales"), given.optional(name + "_zeros"));
  factor.tensor_scale = given.optional(name + "_tensor_scale");
  return factor;
}

Routing<Expr> routing_of(const Given& given) {
  return {given["ends"], given.optional("gather"), given.optional("scatter"), given.request.product->top_k};
}

named::Request request_for(const char* operation, const MatmulOptions& options, const Tensor* out) {
  named::Request request{.operation = operation,
                         .batch_invariant = options.batch_invariant,
                         .product = named::ProductRequest{.options = options.product}};
  if (out != nullptr) request.product->options.dtype = out->dtype();
  return request;
}

named::Call& with_routing(named::Call& call, const Routing<Tensor>& routing) {
  return call.in("ends", routing.ends).in("gather", routing.gather).in("scatter", routing.scatter);
}

void run_linear(const Destination& out, const Factor<Tensor>& x, const Factor<Tensor>& weight,
                const Routing<Tensor>* routing, const LinearOptions& options, Stream stream) {
  named::Request request = request_for(routing != nullptr ? "grouped_linear" : "linear",
                                       {options.product, options.batch_invariant}, out.plain);
  request.variant = options.activation ? 1 + static_cast<int>(*options.activation) : 0;
  request.flag = options.gated;
  request.product->x = x.format;
  request.product->weight = weight.format;
  if (routing != nullptr) request.product->top_k = routing->top_k;
  named::Call call(request);
  call.in("x", x.data).in("x_scales", x.scales).in("x_zeros", x.zeros).in("x_tensor_scale", x.tensor_scale);
  call.in("weight", weight.data)
      .in("weight_scales", weight.scales)
      .in("weight_zeros", weight.zeros)
      .in("weight_tensor_scale", weight.tensor_scale);
  if (routing != nullptr) with_routing(call, *routing);
  call.in("bias", options.bias)
      .in("residual", options.residual)
      .out(out)
      .out("preactivation", options.preactivation)
      .run(stream);
}

}  // namespace

named::Values named::linear_recipe(const Given& given) {
  const Request& request = given.request;
  const Factor<Expr> x = factor_named(given, "x", request.product->x),
                     weight = factor_named(given, "weight", request.product->weight);
  Expr out = request.operation == "linear" ? linear(x, weight, request.product->options)
                                           : grouped_linear(x, weight, routing_of(given), request.product->options);
  const auto add = [&](const char* name) {
    if (!given.optional(name)) return;
    const Expr sum = out + (out.dtype() == i32 ? given[name] : given.floating_like(name, out));
    if (sum.rank() != out.rank()) reject("{} has {} axes; expected at most {}", name, sum.rank(), out.rank());
    out = out.dtype() == i32 ? sum : retype(sum, out.dtype());
  };
  add("bias");
  const Expr preactivation = out;
  if (request.flag && request.variant == 0) reject("it is gated, but has no activation");
  if (request.variant != 0) out = activate(out, static_cast<Activation>(request.variant - 1), request.flag);
  add("residual");
  // A scale that comes from the values takes another kernel, which reads them.
  return {{"out", request.quantization && !given.optional("given_scale") ? cast(out, out.dtype()) : out},
          {"preactivation", preactivation}};
}

named::Values named::sum_of_parts_recipe(const Given& given) {
  Expr parts = widen(given["parts"]);
  if (const auto scales = given.optional("scales"); scales && parts.rank() == 3)
    parts = parts * with_shape(*scales, "scales", {shape_of(parts)[0], shape_of(parts)[1], 1});
  Expr out = reduce(parts, Reduction::sum, {0});
  for (const char* name : {"bias", "residual"}) {
    if (given.optional(name)) out = out + given.floating_like(name, out);
  }
  return {{"out", out}};
}

named::Values named::matmul_recipe(const Given& given) {
  const ProductOptions& options = given.request.product->options;
  return {{"out", given.request.operation == "matmul" ? matmul(given["a"], given["b"], options)
                                                      : complex_matmul(given["a"], given["b"], options)}};
}

named::Values named::weight_gradient_recipe(const Given& given) {
  return {
      {"out", grouped_weight_gradient(given["grad"], given["x"], routing_of(given), given.request.product->options)}};
}

named::Values named::values_recipe(const Given& given) {
  return {{"out", values_of(factor_named(given, "weight", given.request.product->weight))}};
}

void linear(const Destination& out, const Factor<Tensor>& x, const Factor<Tensor>& weight, const LinearOptions& options,
            Stream stream) {
  run_linear(out, x, weight, nullptr, options, stream);
}

void grouped_linear(const Destination& out, const Factor<Tensor>& x, const Factor<Tensor>& weights,
                    const Routing<Tensor>& routing, const LinearOptions& options, Stream stream) {
  run_linear(out, x, weights, &routing, options, stream);
}

void matmul(const Tensor& out, const Tensor& a, const Tensor& b, const MatmulOptions& options, Stream stream) {
  named::Call(request_for("matmul", options, &out)).in("a", a).in("b", b).out("out", out).run(stream);
}

void complex_matmul(const Tensor& out, const Tensor& a, const Tensor& b, const MatmulOptions& options, Stream stream) {
  named::Call(request_for("complex_matmul", options, &out)).in("a", a).in("b", b).out("out", out).run(stream);
}

void grouped_weight_gradient(const Tensor& out, const Tensor& grad, const Tensor& x, const Routing<Tensor>& routing,
                             const MatmulOptions& options, Stream stream) {
  named::Request request = request_for("grouped_weight_gradient", options, &out);
  request.product->top_k = routing.top_k;
  named::Call call(request);
  with_routing(call.in("grad", grad).in("x", x), routing).out("out", out).run(stream);
}

}  // namespace warploom
