// The graph's interface: inference, compiling ahead, gradients, workspace and errors.
#include <thread>

#include "graph/graph_check.hpp"

namespace warploom::test {
namespace {

TEST(Graph, InfersShapesAndTypes) {
  Graph graph;
  const Expr x = graph.input("x", bf16, {dynamic, dynamic, 12}), half = graph.input("half", f16, {5, 1});
  EXPECT_EQ((x * graph.scalar("alpha") + 2.5 * index(x, 0)).dtype(), bf16);
  EXPECT_EQ((x + half).dtype(), f32);
  EXPECT_EQ((x + half).shape(), (Dims{dynamic, 5, 12}));
  EXPECT_EQ((cast(x, e4m3) * 2).dtype(), f32);
  EXPECT_EQ(reduce(x > 0, Reduction::sum, {-1}).dtype(), i32);
  EXPECT_EQ(reshape(x, {dynamic, dynamic, 3, 4}).shape(), (Dims{dynamic, dynamic, 3, 4}));
  graph.output("y", slice(reshape(x, {dynamic, 6}), 0, {1, -1, 3}));
  const std::vector<Dims> shapes = lazily(graph).output_shapes(
      {{"x", Tensor(nullptr, bf16, {2, 5, 12})}, {"half", Tensor(nullptr, f16, {5, 1})}, {"alpha", 1}});
  EXPECT_EQ(shapes[0], (Dims{6, 6}));
}

TEST(Graph, NoSizeNeedsANewKernel) {
  Graph graph;
  graph.output("y", softmax(graph.input("x", bf16, {dynamic, dynamic})));
  const GraphPlan plan = graph.compile();
  const std::size_t compiled = plan.kernels().size();
  for (const Dims& shape :
       {Dims{1, 1}, Dims{300, 8}, Dims{3, 999}, Dims{2, 4096}, Dims{1, 40'001}, Dims{1, 263'000}, Dims{0, 5}})
    EXPECT_TRUE(matches_reference(plan, {{{"x", {shape}}}}));
  EXPECT_EQ(plan.kernels().size(), compiled);
}

TEST(Graph, EveryPointwiseModeAndItsGradient) {
  Graph graph;
  const Expr x = graph.input("x", f32, {4, 64}), y = abs(graph.input("y", f32, {64})) + 0.3, n = index(x, 1) - 30;
  const std::vector<Expr> modes{x % y,
                                pow(y, x),
                                add_square(x, y),
                                ceil(x) + floor(y) + round(x),
                                sqrt(y),
                                rsqrt(y),
                                reciprocal(y),
                                exp(x),
                                expm1(x),
                                log(y),
                                log1p(y),
                                sin(cast(x * 1e6, f32)),
                                cos(x),
                                tan(tanh(x)),
                                erf(x),
                                erfc(x),
                                sigmoid(x),
                                relu(x, -1, 1, 0.1),
                                elu(x, 2),
                                gelu(x),
                                gelu_tanh(x),
                                softplus(x, 2),
                                silu(x, y),
                                floor_divide(n, 7) + n % -4 + ((n << 3 ^ n >> 1) | (n & 5)) + 0 * x};
  for (std::size_t i = 0; i < modes.size(); ++i) {
    const Expr& value = modes[i];
    graph.output(fmt::format("value{}", i), value);
    graph.output(fmt::format("slope{}", i), gradient(value, x));
  }
  EXPECT_TRUE(matches_reference(lazily(graph), {{{"x", {{4, 64}}}, {"y", {{64}}}}}));
}

TEST(Graph, BackwardReadsWhatTrainingSaved) {
  Graph graph;
  const Expr x = graph.input("x", bf16, {dynamic, 256}), weight = graph.input("weight", f32, {256});
  graph.output("y", layer_norm(x, weight, {}));
  const Graph training = graph.for_training({"x", "weight"});
  EXPECT_EQ(lazily(training).explain(),
            "1. row kernel over [?, 256] with row sum, row sum: (x, weight) -> (y, saved_1, saved_2)\n");
  EXPECT_EQ(lazily(training.backward({"x", "weight"}, {"y"})).explain(),
            "1. row kernel over [?, 256] with row sum, row sum, partial column sum: (grad_y, x, weight, saved_1, "
            "saved_2) -> (grad_x, _1)\n"
            "2. row kernel over [256, ?] with row sum: (_1) -> (grad_weight)\n");
  EXPECT_TRUE(matches_reference(lazily(graph.backward({"x", "weight"}, {"y"})),
                                {{{"x", {{50, 256}}}, {"grad_y", {{50, 256}}}, {"weight", {{256}}}}}));
}

TEST(Graph, TakesTheCallersWorkspaceAndServesManyThreads) {
  Graph graph;
  graph.output("total", reduce(graph.input("x", f32, {dynamic}), Reduction::sum));
  const GraphPlan plan = lazily(graph);
  const Array x(f32, {5000}, std::vector(5000, 1.0), gpu());
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int i = 0; i < 4; ++i) {
    threads.emplace_back([&, length = 5000 - i] {
      const Array total(f32, {}, gpu());
      const std::vector<Binding> bindings{{"total", total}, {"x", x.slice(0, 0, length)}};
      const std::size_t bytes = plan.workspace_size(bindings);
      const Array scratch(u8, {static_cast<std::int64_t>(bytes)}, gpu());
      EXPECT_TRUE(fails_with("the workspace is", [&] { plan.run(bindings, Workspace{scratch.data(), bytes - 1}); }));
      plan.run(bindings, Workspace{scratch.data(), bytes});
      EXPECT_EQ(total.values()[0], length);
    });
  }
}

TEST(Graph, RefusesMistakes) {
  Graph graph;
  const Expr x = graph.input("x", f32, {dynamic, 4});
  graph.output("y", reshape(x, {dynamic, 3}) * graph.scalar("alpha"));
  const GraphPlan plan = lazily(graph);
  const Array in(f32, {3, 4}), out(f32, {4, 3});
  EXPECT_TRUE(fails_with("the input alpha is missing", [&] { plan.run({{"x", in}, {"y", out}}); }));
  EXPECT_TRUE(fails_with("the output y is missing", [&] { plan.run({{"x", in}, {"alpha", 1}}); }));
  EXPECT_TRUE(fails_with("no input or output named 'z'", [&] { plan.run({{"z", in}}); }));
  EXPECT_TRUE(fails_with("x is given twice", [&] { plan.run({{"x", in}, {"x", in}}); }));
  EXPECT_TRUE(fails_with("alpha is a tensor; expected a number", [&] { plan.run({{"alpha", in}}); }));
  EXPECT_TRUE(fails_with("do not suit a reshape: it has 8 where it needs 6", [&] {
    plan.run({{"x", in.slice(0, 0, 2)}, {"alpha", 1}, {"y", out}});
  }));
  EXPECT_TRUE(fails_with("int64", [&] { graph.input("wide", i64, {1}); }));
  EXPECT_TRUE(fails_with("no knob 'speed'", [&] { graph.compile({.target = 90, .config = {{"speed", 9}}}); }));
  graph.output("z", cast(x, f64));
  EXPECT_TRUE(fails_with("float64 runs only on the CPU", [&] { graph.compile({.target = 90}); }));
}

class FusedTarget : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(, FusedTarget, testing::Values(80, 89, 90, 100, 120));

TEST_P(FusedTarget, CompilesWithoutSpills) {
  Graph graph;
  const Expr x = graph.input("x", bf16, {4096, 4096}), weight = graph.input("weight", bf16, {4096});
  const Expr y = layer_norm(x, weight, weight), wide = graph.input("wide", bf16, {dynamic, 32768});
  graph.output("y", y);
  graph.output("grad", gradient(layer_norm(graph.input("other", bf16, {4096, 4096}), weight, {}), weight, x));
  graph.output("probabilities", softmax(wide));
  graph.output(
      "turned",
      *quantize(graph.input("third", bf16, {4096, 4096}), {.granularity = Granularity::square}).transposed_data);
  const std::vector<KernelInfo> kernels = graph.compile({.target = GetParam()}).kernels();
  EXPECT_GE(kernels.size(), 4U);
  for (const KernelInfo& kernel : kernels) EXPECT_EQ(kernel.spilled_bytes, 0) << kernel.name;
}

}  // namespace
}  // namespace warploom::test
