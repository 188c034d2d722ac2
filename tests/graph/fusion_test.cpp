// What fuses into what, and that it computes the same as the reference.
#include <cmath>

#include "graph/graph_check.hpp"

namespace warploom::test {
namespace {

TEST(Fusion, PointwiseWorkBroadcastsInOneKernel) {
  Graph graph;
  const Expr x = graph.input("x", bf16, {dynamic, dynamic, 40}), bias = graph.input("bias", f32, {40});
  const Expr gate = graph.input("gate", f16, {dynamic, 1, 1}), keep = graph.input("keep", boolean, {dynamic, 40});
  graph.output("y", cast(gelu(x + bias) * gate * graph.scalar("alpha") + 2.5, bf16));
  graph.output("flags", x > 0.5 && keep);
  graph.output("places", broadcast(index(x, 1) * graph.scalar("step", Expr::Type::integer) + index(x, 2), x));
  const GraphPlan plan = lazily(graph);
  EXPECT_EQ(plan.explain(),
            "1. map kernel over [?, ?, 40]: (x, bias, gate, keep, alpha, step) -> (y, flags, places)\n");
  EXPECT_TRUE(
      matches_reference(plan, {{{"x", {{3, 37, 40}}}, {"bias", {{40}}}, {"gate", {{3, 1, 1}}}, {"keep", {{37, 40}}}},
                               {{"alpha", 0.3}, {"step", -100}}}));
}

TEST(Fusion, LayoutChangesCostNoKernel) {
  Graph graph;
  const Expr x = graph.input("x", f16, {6, 48, 64}), other = graph.input("other", f16, {64, 3, 40});
  const Expr turned = permute(slice(slice(x, 0, {1, {}, 2}), 1, {-8, 0, -1}), {2, 0, 1});
  graph.output("y", relu(reshape(turned + other, {32, 2, 120})));
  const GraphPlan plan = lazily(graph);
  EXPECT_EQ(kernels_in(plan), 1) << plan.explain();
  EXPECT_TRUE(matches_reference(plan, {{{"x", {{6, 48, 64}}}, {"other", {{64, 3, 40}}}}}));
}

TEST(Fusion, ConcatenationIsReadOrWrittenInPlace) {
  Graph graph;
  const Expr a = graph.input("a", bf16, {dynamic, dynamic}), b = graph.input("b", bf16, {dynamic, dynamic});
  graph.output("read", softmax(concatenate({a, exp(b)}, 1)));
  graph.output("written", concatenate({-a, a}, 0));
  const GraphPlan plan = lazily(graph);
  EXPECT_EQ(kernels_in(plan), 2) << plan.explain();
  for (const int columns : {24, 5, 0})
    EXPECT_TRUE(matches_reference(plan, {{{"a", {{9, 16}}}, {"b", {{9, columns}}}}}));
}

TEST(Fusion, ConcatenationNeedsNoCopy) {
  for (const int count : {3, 12}) {
    Graph graph;
    GraphInputs inputs{.tolerance = 0};
    std::vector<Expr> parts;
    for (int i = 0; i < count; ++i) {
      const Dims shape{count == 3 ? 1 + i : 2, 16};
      inputs.tensors[fmt::format("x{}", i)] = {shape};
      parts.push_back(graph.input(fmt::format("x{}", i), f16, shape));
    }
    graph.output("y", concatenate(parts, 0));
    EXPECT_EQ(kernels_in(lazily(graph)), count == 3 ? 1 : 2);
    EXPECT_TRUE(matches_reference(lazily(graph), inputs));
  }
}

class Transposes : public testing::TestWithParam<DType> {};
INSTANTIATE_TEST_SUITE_P(, Transposes, testing::Values(e4m3, e5m2, bf16, f32));

TEST_P(Transposes, MoveEveryElement) {
  Graph graph;
  graph.output("y", transpose(graph.input("x", GetParam(), {dynamic, dynamic, dynamic})));
  const GraphPlan plan = lazily(graph);
  EXPECT_EQ(plan.explain(), "1. tile kernel over [?, ?, ?]: (x) -> (y)\n");
  for (const Dims& shape : {Dims{2, 264, 136}, Dims{2, 512, 136}, Dims{3, 45, 71}, Dims{1, 1, 8}})
    EXPECT_TRUE(matches_reference(plan, {.tensors = {{"x", {shape}}}, .tolerance = 0}));
}

TEST(Fusion, CopiedInfinitiesDoNotSaturate) {
  Graph graph;
  graph.output("y", transpose(graph.input("x", e5m2, {1, 2})));
  const Array codes(u8, {1, 2}, std::vector<double>{0x7c, 0xfc});
  for (const Device device : {cpu, gpu()}) {
    const Array x = codes.to(device), y(e5m2, {2, 1}, device);
    lazily(graph).run({{"x", Tensor(x.data(), e5m2, {1, 2}, device)}, {"y", y}});
    EXPECT_EQ(y.values(), (std::vector{HUGE_VAL, -HUGE_VAL}));
  }
}

class EveryReduction : public testing::TestWithParam<std::vector<int>> {};
INSTANTIATE_TEST_SUITE_P(, EveryReduction,
                         testing::Values(std::vector<int>{}, std::vector{2}, std::vector{0}, std::vector{1},
                                         std::vector{0, 2}, std::vector{0, 1}));

TEST_P(EveryReduction, MatchesOverAnyAxes) {
  Graph graph;
  const Expr x = graph.input("x", f32, {dynamic, dynamic, dynamic});
  for (int mode = 0; mode < 9; ++mode)
    graph.output(fmt::format("y{}", mode), reduce(x, static_cast<Reduction>(mode), GetParam()));
  const GraphPlan plan = lazily(graph);
  Random random(0);
  const auto near_one = [&](const Dims& at) { return at[0] + at[1] + at[2] == 3 ? 0 : 1 + 0.01 * random.normal(); };
  for (const Dims& shape : {Dims{5, 19, 72}, Dims{3, 5, 23}, Dims{2, 0, 8}})
    EXPECT_TRUE(matches_reference(plan, {.tensors = {{"x", {shape, near_one}}}, .tolerance = 2e-5}));
}

TEST(Fusion, ReductionsOfIntegersAndOfNaN) {
  Graph graph;
  const Expr x = graph.input("x", f32, {7, 100});
  graph.output("count", reduce(x > 0, Reduction::sum, {1}));
  graph.output("first",
               reduce(where(x == reduce(x, Reduction::max, {1}, true), index(x, 1), 1000), Reduction::min, {1}));
  graph.output("top", reduce(x, Reduction::amax, {0}));
  EXPECT_TRUE(matches_reference(
      lazily(graph),
      {.tensors = {{"x",
                    {{7, 100},
                     [](const Dims& at) { return at[0] == 2 && at[1] == 50 ? NAN : std::sin(at[0] + 7 * at[1]); }}}},
       .tolerance = 0}));
}

TEST(Fusion, AFewSlicesAreSummedElementwise) {
  Graph graph;
  const Expr x = graph.input("x", bf16, {dynamic, 4, 64});
  graph.output("y", reduce(x * graph.input("weights", bf16, {dynamic, 4, 1}), Reduction::sum, {1}));
  const GraphPlan plan = lazily(graph);
  EXPECT_EQ(plan.explain(), "1. map kernel over [?, 64]: (x, weights) -> (y)\n");
  EXPECT_TRUE(matches_reference(plan, {{{"x", {{33, 4, 64}}}, {"weights", {{33, 4, 1}}}}}));
}

TEST(Fusion, GroupsWithinARowAreOneKernel) {
  Graph graph;
  const Expr x = graph.input("x", bf16, {dynamic, 256}), groups = reshape(x, {dynamic, 8, 32});
  graph.output("y", reshape(groups / reduce(groups, Reduction::norm2, {2}, true), {dynamic, 256}) + x);
  const GraphPlan plan = lazily(graph);
  EXPECT_EQ(plan.explain(), "1. row kernel over [?, 32] with row sum: (x) -> (y)\n");
  EXPECT_TRUE(matches_reference(plan, {{{"x", {{21, 256}}}}}));
}

TEST(Fusion, WhatCannotFuseSharesOneWorkspace) {
  Graph graph;
  Expr x = graph.input("x", f32, {64, 64});
  for (int i = 0; i < 24; ++i)
    x = 0.5 * (x + transpose(reshape(slice(reshape(x, {16, 256}), 0, {.step = -1}), {64, 64})));
  graph.output("y", x);
  const GraphPlan plan = lazily(graph);
  EXPECT_GT(kernels_in(plan), 5);
  const Tensor planned(nullptr, f32, {64, 64}, gpu());
  EXPECT_LE(plan.workspace_size({{"x", planned}, {"y", planned}}), 3U * 64 * 64 * 4);
  EXPECT_TRUE(matches_reference(plan, {.tensors = {{"x", {{64, 64}}}}, .tolerance = 1e-5}));
}

TEST(Fusion, AttentionReadsViewsOfOneTensor) {
  Graph graph;
  const Expr qkv = graph.input("qkv", bf16, {dynamic, dynamic, 384}), lengths = graph.input("lengths", i32, {dynamic});
  const std::vector<Expr> heads = split(reshape(qkv, {dynamic, dynamic, 6, 64}), 3, 2);
  const Expr attended = attention(rms_norm(heads[0], {}), heads[1], heads[2], {.causal = true, .kv_lengths = lengths});
  graph.output("y", silu(reshape(attended, {dynamic, dynamic, 128})));
  const GraphPlan plan = lazily(graph);
  EXPECT_EQ(plan.explain(),
            "1. row kernel over [?, 64] with row sum: (qkv) -> (_1)\n2. attention: (qkv, lengths, _1) -> (_2)\n3. map "
            "kernel over [?, 128]: (_2) -> (y)\n");
  EXPECT_TRUE(matches_reference(
      plan, {{{"qkv", {{2, 50, 384}}}, {"lengths", {{2}, [](const Dims& at) { return 50 + 0 * at[0]; }}}}}));
}

TEST(Fusion, AnyStridesAndAlignment) {
  Graph graph;
  const Expr x = graph.input("x", bf16, {dynamic, dynamic, dynamic});
  graph.output("y", layer_norm(x, graph.input("weight", bf16, {dynamic}), {}));
  graph.output("z", x * 2);
  const GraphPlan plan = lazily(graph);
  for (const Layout& layout : {Layout{.padding = 8}, Layout{.padding = 3}, Layout{.offset = 1},
                               Layout{.order = {1, 0, 2}}, Layout{.order = {2, 0, 1}}, Layout{.reversed_axis = 2}}) {
    EXPECT_TRUE(matches_reference(
        plan,
        {{{"x", {{3, 40, 48}, {}, layout}}, {"weight", {{48}, {}, {.offset = layout.offset}}}}, {}, {{"y", layout}}}));
  }
}

}  // namespace
}  // namespace warploom::test
