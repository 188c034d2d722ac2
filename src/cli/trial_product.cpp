#include "cli/trial_product.hpp"

#include <algorithm>
#include <numeric>

#include "core/arithmetic.hpp"
#include "runtime/once_map.hpp"
#include "warploom/warploom.hpp"

namespace warploom::cli {
namespace {

/// Made on the device. A GPU runs faster on zeros, so constants would mislead.
Array noise(DType dtype, const Dims& shape, Device device) {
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

DType dtype_named(const std::string& name) {
  return name == "float32" ? f32 : name == "float16" ? f16 : name == "int8" ? i8 : name == "fp8" ? e4m3 : bf16;
}

Array integers(const std::vector<double>& values, Device device) { return {i32, {std::ssize(values)}, values, device}; }

}  // namespace

std::function<void()> trial_product(const ProductShape& shape, Device device) {
  const DType dtype = dtype_named(shape.dtype);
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
    weight.zeros =
        own_axes(kept.emplace_back(u8, groups, std::vector<double>(groups[0] * groups[1] * groups[2], 8), device));
  }
  const LinearOptions options{.activation = shape.gated ? std::optional(Activation::silu) : std::nullopt,
                              .gated = shape.gated};
  if (shape.experts == 0) return [x, out, kept, weight, options] { linear(out, Tensor(x), weight, options); };

  std::vector<double> ends(shape.experts), order(rows);
  for (std::int64_t expert = 0; expert < shape.experts; ++expert) {
    const std::int64_t end = rows * (expert + 1) / shape.experts;
    ends[expert] = static_cast<double>(end);
  }
  std::iota(order.begin(), order.end(), 0);
  Routing<Tensor> routing{.ends = kept.emplace_back(integers(ends, device)),
                          .top_k = static_cast<int>(std::max<std::int64_t>(shape.top_k, 1))};
  (shape.top_k == 0 ? routing.scatter : routing.gather) = kept.emplace_back(integers(order, device));
  return [x, out, kept, weight, routing, options] {
    grouped_linear(out.select(0, 0), x.select(0, 0), weight, routing, options);
  };
}

}  // namespace warploom::cli
