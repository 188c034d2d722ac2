// Pooling and resampling.
#include <cmath>
#include <numeric>

#include "core/arithmetic.hpp"
#include "expr/option_fields.hpp"
#include "expr/origin.hpp"
#include "named/spatial.hpp"

namespace warploom {
namespace {

using namespace named;
using Gradients = std::vector<std::optional<Expr>>;

Expr with_tap_axis(const Expr& x) {
  Indices shape = shape_of(x);
  shape.emplace_back(1);
  return reshape_to(x, shape);
}

/// Of each tap in its channel, or -1 in the padding.
Expr tap_positions(const Expr& x, const Slides& slides) {
  Indices shape = shape_of(x);
  shape[0] = shape[1] = 1;
  return windows(index_value(linearise(coordinates_for(shape.size()), shape), Expr::Type::integer, shape), slides, -1);
}

struct Largest {
  Expr values, indices;
};

Largest largest_in(const Expr& x, const Slides& slides, bool channels_last) {
  // Recomputed instead, these would cost a window of loads for each tap that reads them.
  const auto stored = [&](const Expr& y) {
    return channels_second(kept_in_memory(channels_as_given(y, channels_last)), channels_last);
  };
  const Expr taps = windows(stop_gradient(x), slides, x.type() == Expr::Type::real ? -HUGE_VAL : INT32_MIN),
             top = over_taps(taps, Fold::max), positions = tap_positions(x, slides);
  const Expr is_top =
      (taps == with_tap_axis(stored(top)) || taps != taps) && positions >= 0;  // NOLINT(misc-redundant-expression): NaN
  const Expr first = over_taps(where(is_top, positions, INT32_MAX), Fold::min),
             indices = retype(where(first == INT32_MAX, -1, first), i32);
  const auto rule = [slides](const Expr& y, const Expr& g) {
    const Expr &input = y.node().operands[1], &chosen = y.node().operands[2];
    const Expr parts = where(tap_positions(input, slides) == with_tap_axis(chosen), with_tap_axis(g), 0);
    return Gradients{std::nullopt, overlap_add(parts, slides, shape_of(input))};
  };
  return {with_gradient(retype(top, x.dtype()), {x, stored(indices)}, rule, true), indices};
}

Expr average_in(const Expr& x, const Slides& slides, bool counts_padding) {
  const Expr taps = windows(x, slides);
  const Expr count =
      counts_padding ? size(taps, -1) : maximum(over_taps(where(tap_positions(x, slides) >= 0, 1, 0), Fold::sum), 1);
  return retype(over_taps(taps, Fold::sum) / count, x.dtype());
}

Values pooled(const Expr& given, Pooling mode, const Dims& window, const Sliding& sliding) {
  const Slides slides = slides_of(window, sliding, position_axes("pool", given.rank()), true);
  const Expr x = channels_second(given, sliding.channels_last);
  const auto back = [&](const Expr& y) { return channels_as_given(y, sliding.channels_last); };
  if (mode > Pooling::average_without_padding || x.dtype() == boolean ||
      (mode != Pooling::max && x.type() != Expr::Type::real))
    reject("pool: x is {} and the mode is {}; expected a mode of Pooling, and for an average a floating type",
           name_of(x.dtype()), static_cast<int>(mode));
  if (mode != Pooling::max) return {{"out", back(average_in(x, slides, mode == Pooling::average))}};
  const Largest largest = largest_in(x, slides, sliding.channels_last);
  return {{"out", back(largest.values)}, {"indices", back(largest.indices)}};
}

/// Along one axis, resampling is a matrix with a narrow band. Its gradient is the transpose.
struct Band {
  Resampling mode;
  int axis;
  std::int64_t up, down;

  /// The first input that an output reads, and how many it does; or else the other way round.
  std::pair<Index, std::int64_t> reach(const Index& own, bool is_forward) const {
    if (mode == Resampling::nearest)
      return is_forward ? std::pair(floor_of(own, down, 0, up), std::int64_t{1})
                        : std::pair(floor_of(own, up, down - 1, down), divide_up(up, down));
    // Output i lies at (i + 1/2) down / up - 1/2.
    if (is_forward) return {floor_of(own, 2 * down, down + up, 2 * up) - 1, 2};
    const std::int64_t steps = divide_up(up, down);
    return {floor_of(own, 2 * up, (2 * steps + 1) * down - up, 2 * down) - steps, divide_up(2 * up, down)};
  }

  /// Of an input in an output, both within reach.
  Expr weight(const Index& output, const Index& input, const Index& inputs, const Indices& shape) const {
    const auto integer = [&](const Index& formula) { return index_value(formula, Expr::Type::integer, shape); };
    if (mode == Resampling::nearest) return where(integer(floor_of(output, down, 0, up) - input) == 0, 1.0, 0.0);
    // This is small, however far its terms wrap.
    const Expr distance =
        (2 * integer(output) + 1) * static_cast<int>(down) - (2 * integer(input) + 1) * static_cast<int>(up);
    const Expr is_outside = (integer(input) == 0 && distance < 0) || (integer(input - inputs) == -1 && distance > 0);
    return where(is_outside, 1.0, 1 - abs(distance) / (2.0 * static_cast<double>(up)));
  }

  /// To `length` positions.
  Expr apply(const Expr& x, const Index& length, bool is_forward) const {
    const Index own = Index::coordinate(axis), others = shape_of(x)[axis];
    const auto [first, count] = reach(own, is_forward);
    Expr::Node node = view_of(x, "window", shape_of(x));
    node.shape[axis] = length;
    node.shape.emplace_back(count);
    node.source = coordinates_for(x.rank());
    const Index other = node.source[axis] = count == 1 ? first : first + Index::coordinate(x.rank());
    node.bounds = {{other, others}};
    Indices line(node.shape.size(), 1);
    line[axis] = length, line.back() = count;
    const Expr taps = make_expr(std::move(node)),
               share = is_forward ? weight(own, other, others, line) : weight(other, own, length, line);
    const Expr sums =
        over_taps(mode == Resampling::nearest && is_forward ? taps : where(share > 0, share * taps, 0), Fold::sum);
    const auto rule = [*this, is_forward](const Expr& y, const Expr& g) {
      return Gradients{std::nullopt, apply(g, shape_of(y.node().operands[1])[axis], !is_forward)};
    };
    return with_gradient(retype(sums, x.dtype()), {x}, rule, true);
  }

  /// (x factor + term) / divisor, with no product larger than the result or than factor x divisor.
  static Index floor_of(const Index& x, std::int64_t factor, std::int64_t term, std::int64_t divisor) {
    return x / divisor * factor + (x % divisor * factor + term) / divisor;
  }
};

Expr resampled(const Expr& given, Resampling mode, const Dims& up, const Dims& down, bool channels_last) {
  const int axes = position_axes("resample", given.rank());
  if (mode > Resampling::linear || (mode == Resampling::linear && !is_floating(given.dtype())))
    reject("resample: x is {} and the mode is {}; expected a mode of Resampling, and for linear a floating type",
           name_of(given.dtype()), static_cast<int>(mode));
  Expr x = channels_second(given, channels_last);
  for (int axis = 0; axis < axes; ++axis) {
    const std::int64_t top = value_along(up, "up", axis, axes, 1, 1),
                       bottom = value_along(down, "down", axis, axes, 1, 1), common = std::gcd(top, bottom);
    const Band band{mode, 2 + axis, top / common, bottom / common};
    if (band.up * band.down > 1 << 28)
      reject("resample: an axis grows by {} / {}; the limit for the product of those is 2^28", band.up, band.down);
    if (top != bottom) x = band.apply(x, shape_of(x)[band.axis] * band.up / band.down, true);
  }
  return channels_as_given(x, channels_last);
}

Call pool_call(const Tensor& x, Pooling mode, const Dims& window, const Sliding& sliding) {
  Call call({.operation = "pool", .variant = static_cast<int>(mode), .spatial = SpatialRequest{window, sliding}});
  call.in("x", x);
  return call;
}

Call resample_call(const Tensor& x, const Tensor& result, Resampling mode) {
  const int axes = position_axes("resample", x.rank());
  if (result.rank() != x.rank()) reject("resample: the result is {}; expected {} axes", to_string(result), x.rank());
  SpatialRequest ratio{Dims(std::span(result.shape().end() - axes, axes)),
                       {Dims(std::span(x.shape().end() - axes, axes))}};
  for (int axis = 0; axis < axes; ++axis) {
    const std::int64_t common = std::max<std::int64_t>(std::gcd(ratio.window[axis], ratio.sliding.stride[axis]), 1);
    ratio.window[axis] /= common, ratio.sliding.stride[axis] /= common;
  }
  Call call({.operation = "resample", .variant = static_cast<int>(mode), .spatial = ratio});
  call.in("x", x);
  return call;
}

}  // namespace

Expr pool(const Expr& x, Pooling mode, const Dims& window, const Sliding& sliding) {
  return Origin("pool", {x})
      .with("mode", mode)
      .with("window", window)
      .with("", sliding)
      .gives(pooled(x, mode, window, sliding).at("out"));
}

Expr max_pool_indices(const Expr& x, const Dims& window, const Sliding& sliding) {
  return Origin("max_pool_indices", {x})
      .with("window", window)
      .with("", sliding)
      .gives(pooled(x, Pooling::max, window, sliding).at("indices"));
}

Values named::pool_recipe(const Given& given) {
  return pooled(given["x"], static_cast<Pooling>(given.request.variant), spatial_of(given).window,
                spatial_of(given).sliding);
}

void pool(const Tensor& out, const Tensor& x, Pooling mode, const Dims& window, const PoolOptions& options,
          Stream stream) {
  pool_call(x, mode, window, options.sliding).out("out", out).out("indices", options.indices).run(stream);
}

void pool_backward(const Tensor& out, const Tensor& grad, const Tensor& x, Pooling mode, const Dims& window,
                   const Sliding& sliding, Stream stream) {
  Call call = pool_call(x, mode, window, sliding);
  run_backward(call, {out}, grad, stream);
}

Expr resample(const Expr& x, Resampling mode, const Dims& up, const Dims& down, bool channels_last) {
  return Origin("resample", {x})
      .with("mode", mode)
      .with("up", up)
      .with("down", down)
      .with("channels_last", channels_last)
      .gives(resampled(x, mode, up, down, channels_last));
}

Values named::resample_recipe(const Given& given) {
  const SpatialRequest& ratio = spatial_of(given);
  return {{"out", resampled(given["x"], static_cast<Resampling>(given.request.variant), ratio.window,
                            ratio.sliding.stride, ratio.sliding.channels_last)}};
}

void resample(const Tensor& out, const Tensor& x, Resampling mode, Stream stream) {
  resample_call(x, out, mode).out("out", out).run(stream);
}

void resample_backward(const Tensor& out, const Tensor& grad, const Tensor& x, Resampling mode, Stream stream) {
  Call call = resample_call(x, grad, mode);
  run_backward(call, {out}, grad, stream);
}

}  // namespace warploom
