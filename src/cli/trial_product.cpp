#include "cli/trial_product.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"
#include "runtime/once_map.hpp"
#include "warploom/warploom.hpp"

namespace warploom::cli {
namespace {

/// Made on the device. A GPU runs faster on zeros, so constants would mislead.
Array noise(DType dtype, const Dims& shape, Device device) {
  if (device.is_target()) return {dtype, shape, device};
  static OnceMap<DType, GraphPlan> plans;
  const GraphPlan& plan = plans.get(dtype, [&] {
    Graph graph;
    const Expr like = graph.input("like", dtype, {dynamic, dynamic, dynamic});
    Expr bits = index(like, 0) * 0x3c6ef372 + index(like, 1) * 0x2545f491 + index(like, 2);
    for (int round = 0; round < 2; ++round) bits = (bits ^ (bits >> 15 & 0x1ffff)) * 0x2c1b3c6d;
    graph.output("out", cast(dtype == u8 ? bits >> 16 & 255 : dtype == i8 ? bits >> 24 : bits * 0x1p-31, dtype));
    return graph.compile({.name = "noise", .lazy = true});
  });
  Array out(dtype, shape, device);
  plan.run({{"like", out}, {"out", out}});
  return out;
}

Array filled(DType dtype, const Dims& shape, Device device, const std::function<std::int64_t(std::int64_t)>& value_at) {
  if (device.is_target()) return {dtype, shape, device};
  std::vector<double> values(Tensor(nullptr, dtype, shape).element_count());
  for (std::int64_t i = 0; i < std::ssize(values); ++i) values[i] = static_cast<double>(value_at(i));
  return {dtype, shape, values, device};
}

}  // namespace

DType input_type_for(const std::string& name) {
  return name == "float32" ? f32 : name == "float16" ? f16 : name == "int8" ? i8 : name == "fp8" ? e4m3 : bf16;
}

std::function<void()> trial_product(const ProductShape& shape, Device device, const Extras& extras) {
  const DType dtype = input_type_for(shape.dtype);
  const std::int64_t matrices = std::max(shape.batch, shape.experts), rows = shape.rows;
  const bool nibbles = shape.dtype == "int4", transposed = shape.weight_transposed && !nibbles && !shape.sparse;
  const Array x = noise(dtype, {shape.batch, rows / std::max<std::int64_t>(shape.top_k, 1), shape.depth}, device);
  const Array out(dtype == i8 && !shape.gated ? i32
                  : size_of(dtype) == 1       ? bf16
                                              : dtype,
                  {shape.batch, rows, shape.columns / (shape.gated ? 2 : 1)}, device);
  std::vector<Array> kept{noise(nibbles ? u8 : dtype,
                                transposed ? Dims{matrices, shape.depth, shape.columns}
                                           : Dims{matrices, shape.columns, shape.depth / (nibbles ? 2 : 1)},
                                device)};
  if (shape.sparse) {
    const Tensor dense = kept[0].select(0, 0);
    const Array bytes(u8, {sparse_weight_size(dense)}, device);
    return
        [x, out, bytes, weight = sparsify(bytes, dense)] { sparse_linear(out.select(0, 0), x.select(0, 0), weight); };
  }

  const auto own_axes = [&](const Tensor& all) { return matrices == 1 && shape.experts == 0 ? all.select(0, 0) : all; };
  Factor<Tensor> weight(own_axes(transposed ? kept[0].transpose(1, 2) : kept[0]));
  if (nibbles) {
    const Dims groups{matrices, shape.columns, divide_up(shape.depth, 128)};
    weight = {weight.data, {Packing::uint4, 1, 128}, own_axes(kept.emplace_back(noise(bf16, groups, device)))};
    weight.zeros = own_axes(kept.emplace_back(filled(u8, groups, device, [](std::int64_t) { return 8; })));
  }
  LinearOptions options{.activation = shape.gated ? extras.activation.value_or(Activation::silu) : extras.activation,
                        .gated = shape.gated};
  if (extras.bias)
    options.bias = kept.emplace_back(noise(out.dtype(), {1, 1, shape.columns}, device)).select(0, 0).select(0, 0);
  if (extras.residual) options.residual = kept.emplace_back(noise(out.dtype(), out.shape(), device));
  if (shape.experts == 0) return [x, out, kept, weight, options] { linear(out, Tensor(x), weight, options); };

  const Array ends =
      filled(i32, {shape.experts}, device, [&](std::int64_t expert) { return rows * (expert + 1) / shape.experts; });
  Routing<Tensor> routing{.ends = kept.emplace_back(ends),
                          .top_k = static_cast<int>(std::max<std::int64_t>(shape.top_k, 1))};
  (shape.top_k == 0 ? routing.scatter : routing.gather) =
      kept.emplace_back(filled(i32, {rows}, device, std::identity()));
  return [x, out, kept, weight, routing, options] {
    grouped_linear(out.select(0, 0), x.select(0, 0), weight, routing, options);
  };
}

}  // namespace warploom::cli
