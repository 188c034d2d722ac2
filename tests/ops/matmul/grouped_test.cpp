#include <cmath>

#include "ops/matmul/product_check.hpp"

namespace warploom::test {
namespace {

const std::vector<double> kEnds{0, 3, 3, 150, 151, 190};  // Two empty groups, and ten rows in none.

TEST(Grouped, RowsOnEveryEngine) {
  for (const std::string& engine : own_engines()) {
    EXPECT_TRUE(product_matches({.rows = 200, .ends = kEnds}, engine));
    EXPECT_TRUE(product_matches(
        {.rows = 200, .b = {.transposed = true}, .ends = kEnds, .gather = true, .scatter = true, .top_k = 2}, engine));
  }
}

TEST(Grouped, QuantisedWeights) {
  const FactorCase blocks{e4m3, {.block_columns = 128}, f32},
      squares{e4m3, {.block_rows = 128, .block_columns = 128}, f32};
  for (const std::string& engine : own_engines()) {
    EXPECT_TRUE(product_matches(
        {.rows = 200, .b = {u8, {Packing::uint4, 1, 64}, bf16, true}, .tolerance = 0x1p-8, .ends = kEnds}, engine));
    EXPECT_TRUE(product_matches(
        {.rows = 200, .a = blocks, .b = squares, .tolerance = 0x1p-8, .ends = kEnds, .gather = true}, engine));
    EXPECT_TRUE(product_matches(
        {.rows = 200, .a = {e4m3, {}, f32}, .b = {e4m3, {}, f32}, .tolerance = 0x1p-8, .ends = kEnds}, engine));
  }
}

TEST(Grouped, MoreGroupsThanAWarpHasLanes) {
  for (const int groups : {32, 70}) {
    ProductCase spec{.rows = 3 * groups + 1, .columns = 24, .depth = 64};
    for (int group = 0; group < groups; ++group) spec.ends.push_back(3 * group + group % 3);
    for (const std::string& engine : own_engines()) EXPECT_TRUE(product_matches(spec, engine));
  }
}

TEST(Grouped, LargeTilesAndClusters) {
  if (!on_hopper()) GTEST_SKIP() << "needs Hopper";
  const auto swiglu = [](Graph& graph, const Expr& y, GraphInputs& /*inputs*/) {
    graph.output("out", activate(y, Activation::silu, true));
  };
  EXPECT_TRUE(product_matches({.rows = 200, .columns = 520, .ends = kEnds}, "hopper:rows=128,columns=256,sharing=2"));
  EXPECT_TRUE(product_matches({.rows = 200, .columns = 400, .finish = swiglu, .ends = kEnds, .gather = true},
                              "hopper:rows=128,columns=256,sharing=1"));
}

testing::AssertionResult weight_gradient_matches(const ProductCase& spec, const std::string& plan) {
  Graph graph;
  GraphInputs inputs;
  const Expr grad = add_input(graph, inputs, "grad", spec.a.dtype, {{spec.rows, spec.columns}});
  const Expr x = add_input(graph, inputs, "x", spec.a.dtype, {{spec.rows / spec.top_k, spec.depth}});
  graph.output("out", grouped_weight_gradient(grad, x, add_routing(graph, inputs, spec)));
  const PlanScope scope("matmul", PlanOptions::parse(plan));
  return matches_reference(lazily(graph), inputs) << " with " << plan;
}

TEST(Grouped, WeightGradient) {
  for (const std::string& engine : own_engines()) {
    EXPECT_TRUE(weight_gradient_matches({.rows = 200, .depth = 136, .ends = kEnds}, engine));
    EXPECT_TRUE(weight_gradient_matches(
        {.rows = 200, .columns = 19, .depth = 40, .ends = kEnds, .gather = true, .scatter = true, .top_k = 4}, engine));
  }
  EXPECT_TRUE(weight_gradient_matches({.rows = 200, .depth = 40, .a = {f32}, .ends = kEnds}, ""));
}

TEST(Grouped, BadOffsetsGiveNanAndSetTheFlag) {
  for (const std::string& engine : own_engines()) {
    for (const std::vector<double>& ends : {std::vector<double>{9, 4, 20}, {-1, 4, 20}, {4, 9, 41}}) {
      EXPECT_TRUE(product_matches({.ends = ends}, engine));
      EXPECT_TRUE(take_index_error(gpu()) && take_index_error(cpu));
      EXPECT_TRUE(weight_gradient_matches({.depth = 136, .ends = ends}, engine));
      EXPECT_TRUE(take_index_error(gpu()) && take_index_error(cpu));
    }
  }
}

TEST(Grouped, ABadIndexSpoilsOnlyItsOwnRow) {
  const std::vector<double> ones(2 * 8 * 16, 1);
  const Array x(bf16, {4, 16}, std::span(ones).first(64), gpu()), weights(bf16, {2, 8, 16}, ones, gpu());
  const auto list = [](const std::vector<double>& values) { return Array(i32, {std::ssize(values)}, values, gpu()); };
  const Array ends = list({2, 4}), gather = list({0, 1 << 30, 2, 3}), scatter = list({0, 1, -7, 3});
  for (const std::string& engine : own_engines()) {
    const Array out(bf16, {4, 8}, std::span(ones).first(32), gpu());
    const PlanScope scope("matmul", {.engine = engine});
    grouped_linear(out, Tensor(x), Tensor(weights), {ends, gather, scatter});
    const std::vector<double> got = out.values();
    EXPECT_TRUE(got[0] == 16 && std::isnan(got[8]) && got[16] == 1 && got[24] == 16) << engine;
    EXPECT_TRUE(take_index_error(gpu()));
  }
}

}  // namespace
}  // namespace warploom::test
