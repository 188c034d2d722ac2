#include "ops/matmul/product_check.hpp"

#include <algorithm>
#include <numeric>

#include "core/arithmetic.hpp"
#include "plan/built_plan.hpp"

namespace warploom::test {
namespace {

Dims with_matrix(const Dims& batch, std::int64_t rows, std::int64_t columns) {
  std::vector<std::int64_t> sizes(batch.begin(), batch.end());
  sizes.insert(sizes.end(), {rows, columns});
  return Dims(sizes);
}

Buffer::Filler uniform(int low, int high) {
  return [random = std::make_shared<Random>(high), low, high](const Dims& /*index*/) {
    return random->between(low, high);
  };
}

}  // namespace

Expr add_input(Graph& graph, GraphInputs& inputs, const std::string& name, DType dtype, const Feed& feed) {
  inputs.tensors[name] = feed;
  return graph.input(name, dtype, feed.shape);
}

Factor<Expr> add_factor(Graph& graph, GraphInputs& inputs, const std::string& name, const FactorCase& how, int rows,
                        int depth) {
  const FactorFormat& format = how.format;
  Feed codes{with_matrix(how.batch, rows, format.packing == Packing::none ? depth : depth / 2), {}, how.layout};
  if (how.dtype == u8 || how.dtype == i8) codes.filler = how.dtype == u8 ? uniform(0, 255) : uniform(-128, 127);
  if (how.transposed) {
    codes.layout.order.resize(codes.shape.size());
    std::iota(codes.layout.order.begin(), codes.layout.order.end(), 0);
    std::swap(codes.layout.order.end()[-1], codes.layout.order.end()[-2]);
  }
  Factor<Expr> factor(add_input(graph, inputs, name, how.dtype, codes), format, {});
  if (!how.scales) return factor;
  const auto count = [](std::int64_t size, int block) { return block == 0 ? 1 : divide_up(size, block); };
  const std::int64_t all_rows = Tensor(nullptr, u8, with_matrix(how.batch, rows, 1)).element_count();
  const Dims shape = format.tiled_scales
                         ? Dims{round_up(all_rows, 128), round_up(count(depth, format.block_columns), 4)}
                         : with_matrix(how.batch, count(rows, format.block_rows), count(depth, format.block_columns));
  factor.scales = add_input(graph, inputs, name + "_scales", *how.scales,
                            {shape, [draw = uniform(5, 40)](const Dims& at) { return draw(at) / 97; }});
  if (how.has_zeros)
    factor.zeros =
        add_input(graph, inputs, name + "_zeros", u8, {shape, uniform(0, format.packing == Packing::none ? 255 : 15)});
  return factor;
}

Routing<Expr> add_routing(Graph& graph, GraphInputs& inputs, const ProductCase& spec) {
  const auto list = [&](const char* name, const std::vector<double>& values) {
    return add_input(graph, inputs, name, i32,
                     {{std::ssize(values)}, [values](const Dims& at) { return values[at[0]]; }});
  };
  const auto shuffled = [&](const char* name, unsigned seed) {
    std::vector<double> order(spec.rows);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), std::mt19937(seed));
    return list(name, order);
  };
  Routing<Expr> routing{.ends = list("ends", spec.ends), .top_k = spec.top_k};
  if (spec.gather) routing.gather = shuffled("gather", 1);
  if (spec.scatter) routing.scatter = shuffled("scatter", 2);
  return routing;
}

testing::AssertionResult product_matches(const ProductCase& spec, const std::string& plan) {
  Graph graph;
  GraphInputs inputs{.tolerance = spec.tolerance};
  FactorCase right = spec.b;
  if (!spec.ends.empty()) right.batch = {std::ssize(spec.ends)};
  const Factor<Expr> a = add_factor(graph, inputs, "a", spec.a, spec.rows / spec.top_k, spec.depth);
  const Factor<Expr> b = add_factor(graph, inputs, "b", right, spec.columns, spec.depth);
  const Expr product = spec.ends.empty() ? linear(a, b, spec.options)
                                         : grouped_linear(a, b, add_routing(graph, inputs, spec), spec.options);
  if (spec.finish) {
    spec.finish(graph, product, inputs);
  } else {
    graph.output("out", product);
  }

  std::string flaws;
  const std::function observer = [&](const Operation& operation, Stream /*stream*/) {
    for (const KernelInfo& kernel : eager_plan(operation).summary(operation).kernels) {
      if (kernel.spilled_bytes > 0 || kernel.serialised_wgmma)
        flaws += fmt::format("{} spills {} bytes or serialises wgmma. ", kernel.name, kernel.spilled_bytes);
    }
  };
  const std::shared_ptr<void> restore(nullptr, [](void* /*nothing*/) { operation_observer = nullptr; });
  operation_observer = &observer;
  const PlanScope scope("matmul", PlanOptions::parse(plan));
  testing::AssertionResult result = matches_reference(lazily(graph), inputs);
  if (result && !flaws.empty()) result = testing::AssertionFailure() << flaws;
  return result << " with plan '" << plan << "' at " << spec.rows << " x " << spec.columns << " x " << spec.depth;
}

std::vector<std::string> own_engines() {
  if (on_hopper()) return {"hopper", "skinny", "portable"};
  return {"skinny", "portable"};
}

}  // namespace warploom::test
