// A convolution is a product of windows with weights. A depthwise one has no product, only a sum over its taps.
#include "expr/option_fields.hpp"
#include "expr/origin.hpp"
#include "named/replacement.hpp"
#include "named/spatial.hpp"

namespace warploom {
namespace {

using namespace named;

/// Rows of whole 16 bytes need no copy before the product.
constexpr int kChunkBytes = 16;

Dims window_of(const Dims& weight) { return Dims(std::span(weight.begin() + 2, weight.end())); }

Dims fixed_shape(const char* operation, const Expr& weight, int rank) {
  const Dims shape = weight.shape();
  if (weight.rank() != rank || std::ranges::count(shape, dynamic) != 0)
    reject("{}: weight is {}; expected {} axes of fixed sizes", operation, to_string(shape_of(weight)), rank);
  return shape;
}

/// Gives [batch, filter, outputs...].
Expr depthwise(const Expr& taps, const Expr& weight) {
  const std::int64_t filters = weight.shape()[0], channels = taps.shape()[1];
  Indices split = shape_of(taps), whole = split, of_weight(taps.rank(), 1);
  split.insert(split.begin() + 2, 1);
  Indices spread = split;
  spread[2] = filters / channels;
  whole[1] = of_weight[1] = filters;
  of_weight.back() = whole.back();
  const Expr repeated = filters == channels ? taps : reshape_to(broadcast_to(reshape_to(taps, split), spread), whole);
  return over_taps(repeated * reshape_to(weight, of_weight), Fold::sum);
}

/// Gives [batch, outputs..., filter].
Expr multiplied(const Expr& taps, const Expr& weight, int groups, const ProductOptions& options) {
  const std::int64_t filters = weight.shape()[0], channels = weight.shape()[1];
  const Index count = shape_of(taps).back();
  Indices shape = shape_of(taps);
  shape.erase(shape.begin() + 1);
  shape.back() = filters;
  const Index rows = product(std::span(shape).first(shape.size() - 1));
  // Channels run fastest along the sum, so that a tap is one run of memory.
  const Index depth = count * channels;
  Expr left = channels_as_given(taps, true), right = channels_as_given(weight, true);
  if (groups == 1) {
    left = reshape_to(left, {rows, depth});
    right = reshape_to(right, {filters, depth});
  } else {
    left = reshape_to(permute(reshape_to(left, {rows, count, groups, channels}), {2, 0, 1, 3}), {groups, rows, depth});
    right = reshape_to(right, {groups, filters / groups, depth});
  }
  const int multiple =
      count.constant() == 1 ? 1 : kChunkBytes / std::min(size_of(left.dtype()), size_of(right.dtype()));
  const Expr result = linear(padded_to_multiple(left, multiple), padded_to_multiple(right, multiple), options);
  return reshape_to(groups == 1 ? result : transpose(result, 0, 1), shape);
}

Expr convolved(const Expr& given, const Expr& weight, const BasicConvOptions<Expr>& options) {
  const int axes = position_axes("conv", given.rank()), groups = options.groups;
  const Dims sizes = fixed_shape("conv", weight, given.rank());
  if (groups < 1 || sizes[0] % groups != 0 || sizes[0] == 0 || sizes[1] == 0)
    reject("conv: weight is {} and groups is {}; expected groups that divide the filters, and some channels",
           to_string(sizes), groups);
  const Slides slides = slides_of(window_of(sizes), options.sliding, axes);
  const bool is_last = options.sliding.channels_last;
  Indices shape = shape_of(given);
  shape[is_last ? axes + 1 : 1] = sizes[1] * groups;
  const Expr x = with_shape(cast(given, given.dtype()), "x", shape);
  if (groups > 1 && sizes[1] == 1 && is_floating(x.dtype()) && is_floating(weight.dtype())) {
    const Expr sums = depthwise(windows(channels_second(x, is_last), slides), weight);
    const Expr typed = channels_as_given(retype(sums, options.product.dtype.value_or(sums.dtype())), is_last);
    return finished(typed, is_last ? axes + 1 : 1, options.bias, options.residual, options.activation);
  }
  // Each element is read once for each tap, so it pays to transpose it first.
  const Expr taps = windows(channels_second(is_last ? x : kept_in_memory(channels_as_given(x, true)), true), slides);
  const Expr sums = channels_second(multiplied(taps, weight, groups, options.product), !is_last);
  return finished(sums, is_last ? axes + 1 : 1, options.bias, options.residual, options.activation);
}

/// With channels innermost in memory, the product can write the result itself.
class ConvCall {
 public:
  ConvCall(const Tensor& result, const Tensor& x, const Tensor& weight, const ConvOptions& options, bool sets_type)
      : turns_(!options.sliding.channels_last && x.rank() > 2 && x.stride(1) == 1 && result.rank() == x.rank() &&
               result.stride(1) == 1),
        call_(request_for(result, weight, options, sets_type)) {
    call_.in("x", turned(x)).in("weight", weight).in("bias", options.bias).in("residual", turned(options.residual));
  }

  std::optional<Tensor> turned(std::optional<Tensor> x) const {
    for (int axis = 1; x && turns_ && axis + 1 < x->rank(); ++axis) x = x->transpose(axis, axis + 1);
    return x;
  }
  Call& call() { return call_; }

 private:
  Request request_for(const Tensor& result, const Tensor& weight, const ConvOptions& options, bool sets_type) const {
    Request request{.operation = "conv",
                    .variant = variant_of(options.activation),
                    .product = ProductRequest{.options = options.product},
                    .spatial = SpatialRequest{weight.shape(), options.sliding, options.groups}};
    request.spatial->sliding.channels_last |= turns_;
    if (sets_type) request.product->options.dtype = result.dtype();
    return request;
  }

  bool turns_;
  Call call_;
};

Expr with_past(const Expr& x, const Expr& state, std::int64_t width) {
  return concatenate({with_shape(state, "state", {shape_of(x)[0], shape_of(x)[1], width - 1}), x}, 2);
}

Expr causally_convolved(const Expr& x, const Expr& weight, const BasicCausalConvOptions<Expr>& options) {
  if (x.rank() != 3 || weight.rank() != 2 || weight.shape()[1] == dynamic || !is_floating(x.dtype()) ||
      !is_floating(weight.dtype())) {
    reject(
        "causal_conv1d: x is {} {} and weight is {} {}; expected floating [batch, channel, position] and [channel, "
        "width]",
        name_of(x.dtype()), to_string(shape_of(x)), name_of(weight.dtype()), to_string(shape_of(weight)));
  }
  if (options.state && options.sequence_ids)
    reject("causal_conv1d: it has a state and sequence_ids; expected at most one");
  const std::int64_t width = weight.shape()[1];
  const Indices& shape = shape_of(x);
  const Slides slides = slides_of({width}, {.padding = {options.state ? 0 : width - 1}, .padding_after = Dims{0}}, 1);
  Expr taps = windows(options.state ? with_past(x, *options.state, width) : x, slides);
  taps = broadcast_to(taps, {shape[0], shape[1], shape[2], width});
  if (options.sequence_ids) {
    if (options.sequence_ids->dtype() != i32)
      reject("causal_conv1d: sequence_ids is {}; expected int32", name_of(options.sequence_ids->dtype()));
    const Expr ids =
        reshape_to(with_shape(*options.sequence_ids, "sequence_ids", {shape[0], shape[2]}), {shape[0], 1, shape[2]});
    taps = where(windows(ids, slides) == reshape_to(ids, {shape[0], 1, shape[2], 1}), taps, 0);
  }
  const Expr sums =
      over_taps(taps * reshape_to(with_shape(weight, "weight", {shape[1], width}), {shape[1], 1, width}), Fold::sum);
  return finished(retype(sums, x.dtype()), 1, options.bias, {}, options.activation);
}

Call causal_call(const Tensor& x, const Tensor& weight, const CausalConvOptions& options) {
  Call call({.operation = "causal_conv1d",
             .variant = variant_of(options.activation),
             .spatial = SpatialRequest{{weight.rank() == 0 ? 0 : weight.size(-1)}}});
  call.in("x", x)
      .in("weight", weight)
      .in("bias", options.bias)
      .in("state", options.state)
      .in("sequence_ids", options.sequence_ids);
  return call;
}

}  // namespace

Expr conv(const Expr& x, const Expr& weight, const BasicConvOptions<Expr>& options) {
  return Origin("conv", {x, weight}).with("", options).gives(convolved(x, weight, options));
}

Values named::conv_recipe(const Given& given) {
  const SpatialRequest& sizes = spatial_of(given);
  const Expr weight = with_shape(given["weight"], "weight", {sizes.window.begin(), sizes.window.end()});
  return {{"out", convolved(given["x"], weight,
                            {sizes.sliding, sizes.groups, given.optional("bias"), given.optional("residual"),
                             activation_of(given.request), given.request.product.value_or(ProductRequest{}).options})}};
}

void conv(const Tensor& out, const Tensor& x, const Tensor& weight, const ConvOptions& options, Stream stream) {
  ConvCall made(out, x, weight, options, true);
  made.call().out("out", made.turned(out)).run(stream);
}

void conv_backward(const LayerGradients& gradients, const Tensor& grad, const Tensor& x, const Tensor& weight,
                   const ConvOptions& options, Stream stream) {
  ConvCall made(grad, x, weight, options, false);
  run_backward(made.call(),
               {made.turned(gradients.x), gradients.weight, gradients.bias, made.turned(gradients.residual)},
               *made.turned(grad), stream);
}

Dims conv_shape(const Dims& x, const Dims& weight, const Sliding& sliding) {
  const int axes = position_axes("conv", x.size());
  if (weight.size() != x.size()) reject("conv: weight is {}; expected {} axes", to_string(weight), x.size());
  const Expr input = channels_second(Graph().input("x", f32, x), sliding.channels_last);
  Indices shape = shape_of(windows(input, slides_of(window_of(weight), sliding, axes)));
  shape.pop_back();
  shape[1] = weight[0];
  return channels_as_given(broadcast_to(0, shape), sliding.channels_last).shape();
}

Expr causal_conv1d(const Expr& x, const Expr& weight, const BasicCausalConvOptions<Expr>& options) {
  return Origin("causal_conv1d", {x, weight}).with("", options).gives(causally_convolved(x, weight, options));
}

Values named::causal_conv_recipe(const Given& given) {
  const Expr x = given.floating("x"), weight = given.floating("weight");
  const std::int64_t width = value_along(spatial_of(given).window, "the width", 0, 1, 0, 1);
  const std::optional<Expr> state = given.optional("state");
  const Expr fixed = with_shape(weight, "weight", {weight.rank() == 0 ? 0 : shape_of(weight)[0], width});
  Values results{{"out", causally_convolved(x, fixed,
                                            {given.optional("bias"), activation_of(given.request), state,
                                             given.optional("sequence_ids")})}};
  const Expr past = state.value_or(broadcast_to(cast(0, x.dtype()), {shape_of(x)[0], shape_of(x)[1], width - 1}));
  if (!given.optional("sequence_ids"))
    results.emplace("new_state", retype(narrow(with_past(x, past, width), 2, shape_of(x)[2], width - 1), past.dtype()));
  return results;
}

void causal_conv1d(const Tensor& out, const Tensor& x, const Tensor& weight, const CausalConvOptions& options,
                   Stream stream) {
  causal_call(x, weight, options).out("out", out).run(stream);
}

void causal_conv1d_backward(const LayerGradients& gradients, const Tensor& grad, const Tensor& x, const Tensor& weight,
                            const CausalConvOptions& options, Stream stream) {
  Call call = causal_call(x, weight, options);
  run_backward(call, gradients, grad, stream);
}

void causal_conv1d_update(const Tensor& out, const Tensor& x, const Tensor& weight, const CausalConvOptions& options,
                          Stream stream) {
  if (!options.state) reject("causal_conv1d_update: state is missing");
  const Replacement state(options.state, stream);
  causal_call(x, weight, options).out("out", out).out("new_state", state.next()).run(stream);
  state.commit();
}

}  // namespace warploom
