// The fused kernels of operations over positions against the CPU's formulas, which tests/python/test_conv.py checks.
#include "named/spatial.hpp"

#include "named/named_check.hpp"

namespace warploom::test {
namespace {

/// A graph of one result, with the gradient of each floating input as a further one.
class Layer {
 public:
  /// The batch and the positions are left open, as in an eager call.
  Expr input(const std::string& name, DType dtype, const Dims& shape, const Layout& layout = {}, bool is_fixed = true) {
    Dims sizes = shape;
    for (int axis = 0; !is_fixed && axis < shape.size(); ++axis) sizes[axis] = axis == 1 ? shape[1] : dynamic;
    inputs.tensors[name] = {shape, {}, layout};
    return graph.input(name, dtype, sizes);
  }

  testing::AssertionResult matches(const Expr& y, double tolerance) {
    const std::vector<Graph::Named> given(graph.inputs().begin(), graph.inputs().end());
    graph.output("y", y);
    std::vector<Binding> bindings;
    bindings.reserve(given.size());
    for (const auto& [name, value] : given)
      bindings.emplace_back(name, Tensor(nullptr, value.dtype(), inputs.tensors.at(name).shape));
    const Expr seed = input("seed", y.dtype(), lazily(graph).output_shapes(bindings).back());
    for (const auto& [name, value] : given) {
      if (is_floating(value.dtype())) graph.output("grad_" + name, gradient(y, value, seed));
    }
    inputs.tolerance = tolerance;
    inputs.floor = 1;  // A short row may cancel.
    return matches_reference(lazily(graph), inputs);
  }

  Graph graph;
  GraphInputs inputs;
};

Layout channels_innermost(int rank) {
  Layout layout{{0}};
  for (int axis = 2; axis < rank; ++axis) layout.order.push_back(axis);
  layout.order.push_back(1);
  return layout;
}

class RandomConvolution : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(, RandomConvolution, testing::Range(0, 8));

TEST_P(RandomConvolution, ForwardAndBackward) {
  const int seed = GetParam(), axes = 1 + seed % 3;
  Random random(seed);
  const auto [groups, channels] = std::array<std::pair<int, int>, 4>{{{1, 3}, {1, 16}, {2, 8}, {8, 1}}}[seed % 4];
  const DType dtype = seed % 5 == 0 ? f32 : bf16;
  const auto drawn = [&](std::vector<std::int64_t> list, int least, int most) {
    for (int axis = 0; axis < axes; ++axis) list.push_back(random.between(least, most));
    return Dims(list);
  };
  const Dims shape = drawn({2, std::int64_t{groups} * channels}, 5, axes == 3 ? 6 : 12),
             weight = drawn({groups * random.between(1, 9), channels}, 1, 3);
  const Sliding sliding{drawn({}, 1, 2), drawn({}, 0, 2), drawn({}, 0, 2), drawn({}, 1, 2)};
  Layer layer;
  const Expr x = layer.input("x", dtype, shape, seed < 4 ? channels_innermost(shape.size()) : Layout{}, seed % 2 == 0);
  EXPECT_TRUE(
      layer.matches(conv(x, layer.input("weight", dtype, weight),
                         {.sliding = sliding, .groups = groups, .bias = layer.input("bias", dtype, {weight[0]})}),
                    dtype == f32 ? 1e-5 : 4e-3));
}

TEST(Convolution, AProductOfFixedSizesHasGradients) {
  Layer layer;
  EXPECT_TRUE(layer.matches(linear(layer.input("x", f32, {5, 8}), layer.input("weight", f32, {3, 8})), 1e-5));
}

TEST(Convolution, OneTapIsOneProduct) {
  Layer layer;
  const Expr x = layer.input("x", bf16, {2, 5, 7, 32}), weight = layer.input("weight", bf16, {16, 32, 1, 1});
  layer.graph.output("y", conv(x, weight,
                               {.sliding = {.channels_last = true},
                                .bias = layer.input("bias", bf16, {16}),
                                .residual = layer.input("residual", bf16, {2, 5, 7, 16}),
                                .activation = Activation::relu}));
  const GraphPlan plan = lazily(layer.graph);
  EXPECT_EQ(kernels_in(plan), 1) << plan.explain();
  layer.inputs.tolerance = 1e-4;
  EXPECT_TRUE(matches_reference(plan, layer.inputs));
}

TEST(Convolution, CodesAreSummedExactly) {
  Layer layer;
  const Expr x = layer.input("x", i8, {1, 6, 5, 8}), weight = layer.input("weight", i8, {8, 8, 3, 3});
  Random random(0);
  for (auto& [name, feed] : layer.inputs.tensors) feed.filler = [&](const Dims&) { return random.between(-128, 127); };
  layer.graph.output("y", conv(x, weight, {.sliding = {.padding = {1}, .channels_last = true}}));
  EXPECT_TRUE(matches_reference(lazily(layer.graph), layer.inputs));
}

TEST(Convolution, WorkBeforeStatisticsAndConcatenation) {
  Layer layer;
  const Expr x = layer.input("x", f32, {2, 6, 5, 8}), scale = layer.input("scale", f32, {8});
  const Expr y = conv(relu(x * scale + 1), layer.input("weight", f32, {16, 8, 3, 3}),
                      {.sliding = {.padding = {1}, .channels_last = true}});
  layer.graph.output("sums", reduce(y, Reduction::sum, {0, 1, 2}));
  layer.graph.output("squares", reduce(y * y, Reduction::sum, {0, 1, 2}));
  EXPECT_TRUE(layer.matches(concatenate({y, x}, 3), 1e-5));
}

TEST(Convolution, Fp8WithScalesAndAmax) {
  Layer layer;
  const Expr sums = conv(layer.input("x", e4m3, {2, 6, 5, 16}), layer.input("weight", e4m3, {16, 16, 3, 3}),
                         {.sliding = {.channels_last = true}, .product = {.dtype = f32}});
  const Expr y = sums * layer.input("descale", f32, {});
  layer.graph.output("codes", cast(y * 4, e4m3));
  layer.graph.output("amax", reduce(y, Reduction::amax));
  layer.inputs.tolerance = 1e-3;  // Hopper's sums of FP8 products keep 14 bits.
  EXPECT_TRUE(matches_reference(lazily(layer.graph), layer.inputs));
}

TEST(Convolution, GradientsThroughReluAndBatchNorm) {
  Layer layer;
  const Expr normalised =
      batch_norm(layer.input("x", f32, {2, 6, 5, 8}),
                 {.weight = layer.input("scale", f32, {8}), .training = true, .activation = Activation::relu}, true);
  EXPECT_TRUE(layer.matches(
      conv(normalised, layer.input("weight", f32, {8, 8, 3, 3}), {.sliding = {.channels_last = true}}), 1e-5));
}

TEST(Pooling, EachModeWithFewAndManyTaps) {
  for (const Pooling mode : {Pooling::max, Pooling::average_without_padding}) {
    for (const int size : {3, 6}) {
      Layer layer;
      const Expr x = layer.input("x", f16, {2, 8, 9, 11}, size == 3 ? channels_innermost(4) : Layout{}, false);
      EXPECT_TRUE(layer.matches(pool(x, mode, {size}, {.stride = {2}, .padding = {1}}), 2e-6));
    }
  }
}

TEST(Resampling, UpAlongOneAxisAndDownAlongTheOther) {
  for (const Resampling mode : {Resampling::nearest, Resampling::linear}) {
    Layer layer;
    EXPECT_TRUE(layer.matches(resample(layer.input("x", f32, {2, 3, 6, 10}, {}, false), mode, {7, 2}, {3, 5}), 2e-6));
  }
}

TEST(CausalConvolution, NarrowWideAndPacked) {
  for (const int width : {4, 40}) {
    Layer layer;
    const Expr x = layer.input("x", f32, {2, 8, 72}, width == 4 ? Layout{} : channels_innermost(3), false);
    const Expr ids = layer.input("ids", i32, {2, 72});
    layer.inputs.tensors["ids"].filler = [](const Dims& at) { return static_cast<int>(at[1]) / 50; };
    EXPECT_TRUE(layer.matches(
        causal_conv1d(x, layer.input("weight", f32, {8, width}), {.activation = Activation::silu, .sequence_ids = ids}),
        1e-5));
  }
}

TEST(CausalConvolution, IsOneKernel) {
  EXPECT_TRUE((NamedCase{{.operation = "causal_conv1d",
                          .variant = named::variant_of(Activation::silu),
                          .spatial = named::SpatialRequest{{4}}},
                         {{"x", bf16}, {"weight", bf16}, {"bias", bf16}},
                         {{"out"}},
                         {{{"x", {{2, 8, 64}}}, {"weight", {{8, 4}}}, {"bias", {{8}}}}}}
                   .passes_in(1)));
}

TEST(BatchNorm, TrainingInEitherLayout) {
  for (const Layout& layout : {Layout{}, channels_innermost(4)}) {
    Layer layer;
    const Expr x = layer.input("x", f32, {4, 16, 6, 5}, layout, false);
    EXPECT_TRUE(layer.matches(batch_norm(x, {.weight = layer.input("weight", f32, {16}),
                                             .bias = layer.input("bias", f32, {16}),
                                             .training = true,
                                             .activation = Activation::silu}),
                              1e-5));
  }
}

TEST(BatchNorm, EagerCallsMoveTheRunningStatistics) {
  const Array x(f32, {2, 1, 2}, std::vector<double>{1, 3, 5, 7}, gpu()), out(f32, x.shape(), gpu());
  const Array mean(f32, {1}, std::vector<double>{2}, gpu()), variance(f32, {1}, std::vector<double>{1}, gpu());
  batch_norm(out, x, {.running_mean = mean, .running_variance = variance, .training = true, .eps = 4, .momentum = 0.5});
  EXPECT_TRUE(rows_match(out.values(), {-1, -1. / 3, 1. / 3, 1}, 4, 1e-6, 1));
  EXPECT_FLOAT_EQ(mean.values()[0], 3);
  EXPECT_FLOAT_EQ(variance.values()[0], (1 + 20. / 3) / 2);
}

TEST(Convolution, EagerCallsInEitherLayout) {
  const Dims shape{2, 8, 6, 5}, filters{4, 8, 3, 2};
  const ConvOptions options{.sliding = {.stride = {2, 1}, .padding = {1}}};
  const Dims result = conv_shape(shape, filters, options.sliding);
  ASSERT_EQ(result, (Dims{2, 4, 3, 6}));
  Random random(0);
  const auto normal = [&](const Dims&) { return random.normal(); };
  for (const Layout& layout : {Layout{}, channels_innermost(4)}) {
    Buffer x(f32, shape, normal, layout), weight(f32, filters, normal, layout), y(f32, result, {}, layout),
        grad_x(f32, shape, {}, layout), grad_weight(f32, filters, {}, layout);
    for (const Side side : {Side::device, Side::host}) {
      conv(y.on(side), x.on(side), weight.on(side), options);
      conv_backward({grad_x.on(side), grad_weight.on(side)}, y.on(side), x.on(side), weight.on(side), options);
    }
    for (Buffer* own : {&y, &grad_x, &grad_weight}) {
      EXPECT_TRUE(rows_match(own->values(Side::device), own->values(Side::host), 12, 1e-5, 1));
      EXPECT_TRUE(own->guards_intact());
    }
  }
}

}  // namespace
}  // namespace warploom::test
