// What the graph moves into a product's kernel.
#include "ops/matmul/product_check.hpp"

namespace warploom::test {
namespace {

/// Checks the result on every engine, and how many kernels the graph has.
void expect_fused(int kernels, ProductCase spec) {
  const auto finish = spec.finish;
  spec.finish = [&](Graph& graph, const Expr& y, GraphInputs& inputs) {
    finish(graph, y, inputs);
    EXPECT_EQ(kernels_in(lazily(graph)), kernels) << lazily(graph).explain();
  };
  for (const std::string& engine : own_engines()) EXPECT_TRUE(product_matches(spec, engine));
}

TEST(Epilogue, BiasActivationSavedInputAndResidual) {
  const auto finish = [](Graph& graph, const Expr& y, GraphInputs& inputs) {
    const Expr before = y + add_input(graph, inputs, "bias", bf16, {{y.shape().end()[-1]}});
    graph.output("before", before);
    graph.output("after", gelu(before) + add_input(graph, inputs, "residual", bf16, {y.shape()}));
  };
  expect_fused(1, {.a = {.batch = {3}}, .finish = finish, .tolerance = 1e-4});
  expect_fused(1, {.rows = 9, .columns = 51, .finish = finish, .tolerance = 1e-4});
  if (on_hopper()) {
    EXPECT_TRUE(product_matches({.rows = 300, .columns = 520, .finish = finish, .tolerance = 1e-4},
                                "hopper:rows=128,columns=256"));
  }
}

TEST(Epilogue, NumbersMasksAndStridedTensors) {
  expect_fused(
      1, {.finish = [](Graph& graph, const Expr& y, GraphInputs& inputs) {
        inputs.scalars["alpha"] = 0.3;
        inputs.output_layouts["out"] = {.order = {1, 0}, .padding = 1};
        const Expr keep = add_input(graph, inputs, "keep", boolean, {{40, 72}, {}, {.order = {1, 0}}});
        graph.output(
            "out",
            cast(where(keep, graph.scalar("alpha") * y, add_input(graph, inputs, "other", f32, {{40, 1}})), f32));
        graph.output("sign", y > 0);
      }});
}

TEST(Epilogue, ActivationGradientWithBiasGradient) {
  expect_fused(3, {.rows = 150,
                   .b = {.transposed = true},
                   .finish =
                       [](Graph& graph, const Expr& y, GraphInputs& inputs) {
                         const Expr saved = add_input(graph, inputs, "saved", bf16, {y.shape()}),
                                    grad = gradient(gelu_tanh(saved), saved, y);
                         graph.output("grad", grad);
                         graph.output("bias_grad", reduce(grad, Reduction::sum, {0}));
                       },
                   .tolerance = 2e-3});
}

TEST(Epilogue, QuantisedOutputWithAmax) {
  expect_fused(2, {.a = {.batch = {2}}, .finish = [](Graph& graph, const Expr& y, GraphInputs& inputs) {
                     const Quantized<Expr> parts =
                         quantize(relu(y), {},
                                  add_input(graph, inputs, "scale", f32, {{}, [](const Dims& /*at*/) { return 4; }}));
                     graph.output("codes", parts.data);
                     graph.output("amax", *parts.amax);
                   }});
}

TEST(Epilogue, GatedHalvesWithBias) {
  const auto finish = [](Graph& graph, const Expr& y, GraphInputs& inputs) {
    graph.output("out",
                 activate(y + add_input(graph, inputs, "bias", bf16, {{y.shape().end()[-1]}}), Activation::silu, true));
  };
  expect_fused(1, {.columns = 144, .a = {.batch = {2}}, .finish = finish});
  expect_fused(1, {.rows = 3,
                   .columns = 38,
                   .b = {u8, {Packing::uint4, 1, 64}, bf16, true},
                   .finish = finish,
                   .tolerance = 0x1p-8});
  expect_fused(1, {.columns = 512,
                   .a = {e4m3, {.block_columns = 128}, f32},
                   .b = {e4m3, {.block_rows = 128, .block_columns = 128}, f32},
                   .finish = finish,
                   .tolerance = 0x1p-8});
  for (const std::string& engine : own_engines())
    EXPECT_TRUE(product_matches({.columns = 144, .depth = 1088, .finish = finish}, engine + ":splits=2"));
}

TEST(Epilogue, TwoWeightsWithOneInput) {
  expect_fused(
      1,
      {.a = {.batch = {2}}, .b = {.transposed = true}, .finish = [](Graph& graph, const Expr& y, GraphInputs& inputs) {
         graph.output("out", silu(y) * linear(graph.inputs()[0].value,
                                              add_factor(graph, inputs, "up", {.transposed = true}, 72, 192)));
       }});
}

TEST(Epilogue, WhatARowKernelReadsIsNotRounded) {
  // These squares would overflow float16.
  expect_fused(2, {.a = {f16}, .b = {f16}, .finish = [](Graph& graph, const Expr& y, GraphInputs& /*inputs*/) {
                     graph.output("norms", reduce(y * 64, Reduction::norm2, {1}));
                   }});
}

TEST(Epilogue, AReshapedResultIsWrittenInPlace) {
  expect_fused(1, {.finish = [](Graph& graph, const Expr& y, GraphInputs& /*inputs*/) {
                 graph.output("heads", reshape(relu(y), {40, 9, 8}));
               }});
}

TEST(Epilogue, WorkOnASliceOfFixedSizesStaysOutside) {
  Graph graph;
  const Expr y = linear(graph.input("x", f32, {6, 8}), graph.input("weight", f32, {4, 8}));
  graph.output("out", graph.input("other", f32, {3, 4}) * slice(y, 0, {0, 3}));
  EXPECT_TRUE(matches_reference(lazily(graph), {{{"x", {{6, 8}}}, {"weight", {{4, 8}}}, {"other", {{3, 4}}}}}));
}

TEST(Epilogue, TooManyInputsTakeAnotherKernel) {
  EXPECT_TRUE(product_matches({.finish = [](Graph& graph, Expr y, GraphInputs& inputs) {
    for (int i = 0; i < 9; ++i) y = y + add_input(graph, inputs, fmt::format("term{}", i), bf16, {{72}});
    graph.output("out", y);
    EXPECT_EQ(kernels_in(lazily(graph)), 2);
  }}));
}

TEST(Prologue, LightWorkOnTheLeftFactorJoinsTheKernel) {
  for (const bool transposed : {false, true}) {
    Graph graph;
    GraphInputs inputs{.scalars = {{"alpha", 0.5}}};
    const Expr a = add_factor(graph, inputs, "a", {.transposed = transposed, .batch = {2}}, 136, 101).data;
    const Expr b = add_factor(graph, inputs, "b", {.transposed = transposed, .batch = {2}}, 72, 101).data;
    const Expr shift = add_input(graph, inputs, "shift", bf16, {{2, 136, 1}}),
               gain = add_input(graph, inputs, "gain", bf16, {{101}});
    graph.output("first", linear(abs(a) + shift, b, {f32}));
    graph.output("second", linear(a * gain * graph.scalar("alpha"), b) + 1);
    EXPECT_EQ(kernels_in(lazily(graph)), 2) << lazily(graph).explain();
    for (const std::string& engine : own_engines()) {
      const PlanScope scope("matmul", {.engine = engine});
      EXPECT_TRUE(matches_reference(lazily(graph), inputs)) << engine;
    }
  }
}

TEST(Prologue, HeavyWorkRunsOnceBeforeIt) {
  Graph graph;
  GraphInputs inputs{.tolerance = 0x1p-9};
  graph.output("out", linear(tanh(add_input(graph, inputs, "a", bf16, {{40, 64}})),
                             add_input(graph, inputs, "b", bf16, {{24, 64}})));
  EXPECT_EQ(kernels_in(lazily(graph)), 2);
  EXPECT_TRUE(matches_reference(lazily(graph), inputs));
}

TEST(Epilogue, TheBackwardOfAnMlpIsItsProductsAndOneSum) {
  Graph graph;
  const Expr x = graph.input("x", bf16, {dynamic, dynamic, 64}), up = graph.input("up", bf16, {128, 64});
  const Expr down = graph.input("down", bf16, {128, 64}), bias = graph.input("bias", bf16, {128});
  graph.output("y", matmul(gelu(linear(x, up) + bias), down));
  const std::vector<std::string> wrt{"x", "up", "down", "bias"};
  const Graph training = graph.for_training(wrt);
  EXPECT_EQ(kernels_in(lazily(training)), 2) << lazily(training).explain();
  const GraphPlan backward = lazily(training.backward(wrt, {"y"}));
  EXPECT_LE(kernels_in(backward), 7) << backward.explain();
}

}  // namespace
}  // namespace warploom::test
