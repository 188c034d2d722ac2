// The GPU's codes equal the CPU's. tests/python/test_quantize.py checks those against the formulas.
#include <algorithm>
#include <cmath>
#include <deque>

#include "named/named_check.hpp"

namespace warploom::test {
namespace {

constexpr QuantizedFormat int8 = QuantizedFormat::int8, mxfp8 = QuantizedFormat::mxfp8, nvfp4 = QuantizedFormat::nvfp4;

struct Scheme {
  Quantization how;
  int kernels;  ///< With the transpose. Two of those for tiled scales only pad, and seldom run.
};

/// Blocks of very different sizes, among them zeros, the tiniest values and a NaN.
double awkward(const Dims& at) {
  if (at[0] == 3 && at[1] == 5) return NAN;
  const double value = std::sin(at[0] * 131 + at[1] * at[1]);
  return at[0] == 9    ? 0
         : at[0] == 10 ? 1e-37 * value
                       : std::ldexp(value, static_cast<int>((at[0] * 3 + at[1] / 16) % 23) - 15);
}

class EveryScheme : public testing::TestWithParam<Scheme> {};
INSTANTIATE_TEST_SUITE_P(
    , EveryScheme,
    testing::Values(
        Scheme{{QuantizedFormat::e4m3}, 3}, Scheme{{QuantizedFormat::e5m2, Granularity::row}, 3},
        Scheme{{QuantizedFormat::e4m3, Granularity::block}, 1},
        Scheme{{QuantizedFormat::e4m3, Granularity::square, false}, 1}, Scheme{{int8, Granularity::block}, 1},
        Scheme{{mxfp8}, 5},
        Scheme{{.format = QuantizedFormat::mxfp8_e5m2, .granularity = Granularity::square, .tiled_scales = false}, 1},
        Scheme{{nvfp4}, 7}, Scheme{{nvfp4, Granularity::row}, 7},
        Scheme{{.format = nvfp4, .four_over_six = FourOverSix::absolute_error}, 14},
        Scheme{{.format = nvfp4, .granularity = Granularity::square, .four_over_six = FourOverSix::squared_error}, 22},
        Scheme{{.format = nvfp4, .granularity = Granularity::square, .tiled_scales = false, .round_scales_up = true},
               3}));

TEST_P(EveryScheme, GivesTheSameCodesAndReadsThemBack) {
  const Quantization how = GetParam().how;
  NamedCase test{{.operation = "quantize", .quantization = how},
                 {{"x", bf16}},
                 {{"data"}, {"transposed_data"}, {"scales"}, {"transposed_scales"}},
                 {.tolerance = 0}};
  if (how.format == nvfp4) test.wanted.push_back({"tensor_scale"});
  if (how.format == nvfp4 && how.granularity == Granularity::row) test.wanted.push_back({"transposed_tensor_scale"});
  for (const Dims& shape : {Dims{144, 288}, Dims{38, 150}}) {
    test.inputs.tensors["x"] = {shape, awkward};
    EXPECT_TRUE(test.passes_in(GetParam().kernels));
  }
  Graph graph;
  graph.output("y", dequantize(quantize(graph.input("x", f32, {dynamic, 288}), how)));
  EXPECT_TRUE(matches_reference(lazily(graph), {.tensors = {{"x", {{40, 288}, awkward}}}, .tolerance = 1e-7}));
}

TEST(Quantize, EveryValueRoundsAsOnTheCpu) {
  Graph graph;
  const Expr x = graph.input("x", bf16, {65536});
  for (const DType dtype : {e4m3, e5m2, e8m0, i8, u8, i32, f16, boolean}) {
    graph.output(fmt::format("to_{}", name_of(dtype)), cast(x, dtype));
    if (dtype != i32) graph.output(fmt::format("through_{}", name_of(dtype)), cast(cast(x, dtype) * 1.5, f32));
  }
  const auto every = [](const Dims& at) { return load_element(bf16, at.begin()); };
  EXPECT_TRUE(matches_reference(lazily(graph), {.tensors = {{"x", {{65536}, every}}}, .tolerance = 0}));
}

TEST(Quantize, RotatesAndRoundsAtRandomAsOnTheCpu) {
  Graph graph;
  const Expr x = graph.input("x", bf16, {dynamic, dynamic}), seed = graph.input("seed", i32, {1});
  const Quantized<Expr> plain = quantize(x, {nvfp4}, {}, seed);
  graph.output("data", plain.data);
  graph.output("rotated", quantize(hadamard_rotate(transpose(x)), {nvfp4}, {}, seed).data);
  // Small whole numbers add up without rounding.
  const auto whole = [](const Dims& at) { return std::round(40 * std::sin(at[0] * 131 + at[1] * at[1])); };
  const auto five = [](const Dims&) { return 5.0; };
  EXPECT_TRUE(matches_reference(lazily(graph),
                                {.tensors = {{"x", {{48, 150}, whole}}, {"seed", {{1}, five}}}, .tolerance = 0}));
}

TEST(Quantize, NormsFuseWithIt) {
  for (const Quantization& how :
       {Quantization{.granularity = Granularity::row}, Quantization{.format = mxfp8, .tiled_scales = false}}) {
    const NamedCase test{{.operation = "rms_norm", .quantization = how},
                         {{"x", bf16}, {"weight", bf16}, {"residual", bf16}},
                         {{"data"}, {"scales"}, {"sum"}},
                         {{{"x", {{11, 768}}}, {"weight", {{768}}}, {"residual", {{11, 768}}}}, {{"eps", 1e-6}}}};
    EXPECT_TRUE(test.passes_in(1));
  }
}

TEST(Quantize, ANormGivesTwoMxfp8CopiesAndItsStatistics) {
  const NamedCase test{
      {.operation = "layer_norm", .quantization = {{.format = QuantizedFormat::mxfp8_e5m2, .tiled_scales = false}}},
      {{"x", f16}},
      {{"data"}, {"transposed_data"}, {"scales"}, {"transposed_scales"}, {"mean"}, {"rstd"}},
      {.tensors = {{"x", {{2, 48, 160}}}}, .scalars = {{"eps", 1e-5}}, .floor = 1}};
  EXPECT_TRUE(test.passes_in(2));
}

TEST(Quantize, Fp8TransposeWithBiasGradient) {
  EXPECT_TRUE((NamedCase{{"transpose"},
                         {{"x", e4m3}, {"descale", f32}},
                         {{"out"}, {"column_sums"}},
                         {{{"x", {{264, 136}}}, {"descale", {{1}}}}}}
                   .passes_in(2)));
}

TEST(Quantize, ManyTensorsShareLaunches) {
  std::array<std::vector<std::vector<double>>, 2> results;
  for (const Side side : {Side::device, Side::host}) {
    std::deque<Buffer> buffers;
    const auto like = [&](const Tensor& layout) {
      return buffers.emplace_back(layout.dtype(), layout.shape(), awkward).on(side);
    };
    std::vector<Tensor> tensors;
    std::vector<Quantized<Tensor>> outs;
    for (int i = 0; i < 40; ++i) {
      const Tensor& x = tensors.emplace_back(like({nullptr, f16, {i % 5 * 40, i % 9 == 0 ? 7 : 8 * i}}));
      const Quantized<Tensor> layout = quantized_layout(x.shape(), {});
      outs.push_back({.data = like(layout.data),
                      .scales = like(layout.scales),
                      .transposed_data = like(*layout.transposed_data),
                      .amax = like(*layout.amax)});
    }
    quantize_many(outs, tensors);
    for (Buffer& buffer : buffers) {
      std::vector<double>& values = results[side == Side::device ? 0 : 1].emplace_back(buffer.values(side));
      std::ranges::replace_if(
          values, [](double x) { return std::isnan(x); }, 1e99);
    }
  }
  EXPECT_TRUE(results[0] == results[1]);
}

TEST(Quantize, DelayedScaling) {
  const auto array = [](const Dims& shape, const std::vector<double>& values) {
    return Array(f32, shape, values, gpu());
  };
  const Array history(f32, {4, 2}, gpu()), scale(f32, {4}, gpu());
  update_scaling({history, scale}, {array({4, 2}, {8, 99, 0, 0, 0, 0, 1, 1}), array({4}, {5, 5, 5, 5})},
                 array({4}, {2, 0, 0x1p-123, HUGE_VAL}), {.margin = 1});
  EXPECT_EQ(history.values(), (std::vector<double>{2, 8, 0, 0, 0x1p-123, 0, HUGE_VAL, 1}));
  EXPECT_EQ(scale.values(), (std::vector<double>{28, 5, 0x1.fffffep127, 5}));
}

}  // namespace
}  // namespace warploom::test
