#include <cmath>

#include "named/named_check.hpp"

namespace warploom::test {
namespace {

NamedCase norm(const char* operation, DType dtype, const Dims& shape) {
  const Dims width{shape.end()[-1]};
  return {{operation},
          {{"x", dtype}, {"weight", dtype}, {"bias", dtype}},
          {{"out"}, {"rstd"}},
          {{{"x", {shape}}, {"weight", {width}}, {"bias", {width}}}, {{"eps", 1e-5}}}};
}

NamedCase backward(const Dims& shape, const Dims& weight) {
  Dims rows = shape;
  rows[shape.size() - 1] = 1;
  return {{"norm_backward"},
          {{"x", bf16}, {"grad", bf16}, {"weight", f32}, {"mean", f32}, {"rstd", f32}},
          {{"out"}, {"weight_grad"}, {"bias_grad"}},
          {{{"x", {shape}}, {"grad", {shape}}, {"weight", {weight}}, {"mean", {rows}}, {"rstd", {rows}}}}};
}

/// Part of a warp, a block, a cluster and more; aligned and not.
class NormWidth : public testing::TestWithParam<int> {
 protected:
  static int rows() { return GetParam() > 5000 ? 2 : simulated() ? 21 : 700; }
};
INSTANTIATE_TEST_SUITE_P(, NormWidth, testing::Values(1, 7, 8, 128, 768, 1001, 4096, 20'000, 20'001, 140'000, 270'001));

TEST_P(NormWidth, Forward) { EXPECT_TRUE(norm("layer_norm", bf16, {rows(), GetParam()}).passes_in(1)); }

TEST_P(NormWidth, Backward) {
  NamedCase test = backward({rows(), GetParam()}, {GetParam()});
  test.inputs.floor = 10;
  EXPECT_TRUE(test.passes_in(2));
}

TEST_P(NormWidth, UnalignedAddress) {
  NamedCase test = norm("rms_norm", f16, {std::min(rows(), 21), GetParam()});
  test.inputs.tensors["x"].layout.offset = 1;
  EXPECT_TRUE(test.passes_in(1));
}

TEST(Norm, OtherTypes) {
  for (const DType dtype : {f16, f32}) EXPECT_TRUE(norm("rms_norm", dtype, {3, 5, 264}).passes_in(1));
}

TEST(Norm, ManyRowsShareFewBlocks) { EXPECT_TRUE(backward({simulated() ? 9000 : 90'000, 64}, {64}).passes_in(2)); }

TEST(Norm, Adaptive) {
  EXPECT_TRUE(backward({3, 50, 128}, {3, 1, 128}).passes_in(2));
  NamedCase test = norm("layer_norm", f16, {3, 50, 128});
  test.request.flag = true;
  test.inputs.tensors["weight"].shape = test.inputs.tensors["bias"].shape = {3, 1, 128};
  EXPECT_TRUE(test.passes_in(1));
}

TEST(Norm, NoRowsGiveZeroGradients) { EXPECT_TRUE(backward({0, 64}, {64}).passes_in(2)); }

TEST(Norm, AMeanThatDwarfsTheSpread) {
  NamedCase test = norm("layer_norm", f32, {4, 3000});
  Random random(0);
  test.inputs.tensors["x"].filler = [&](const Dims& /*index*/) { return 1e6 + random.normal(); };
  EXPECT_TRUE(test.passes_in(1));
}

TEST(Norm, ResidualClampAndItsMask) {
  NamedCase test = norm("layer_norm", bf16, {9, 264});
  test.types.emplace_back("residual", f32);
  test.inputs.tensors["residual"] = {{9, 264}};
  test.inputs.scalars.insert({{"low", 0}, {"high", 1.5}});
  test.wanted = {{"out"}, {"sum"}, {"mean"}, {"clamp_mask"}};
  test.inputs.floor = 1;
  EXPECT_TRUE(test.passes_in(1));

  NamedCase reverse = backward({9, 264}, {264});
  reverse.types.insert(reverse.types.end(), {{"clamp_mask", u8}, {"sum_grad", bf16}});
  reverse.inputs.tensors.insert(
      {{"clamp_mask", {{9, 33}, [](const Dims& at) { return (at[0] * 91 + at[1] * 37) % 256; }}},
       {"sum_grad", {{9, 264}}}});
  EXPECT_TRUE(reverse.passes_in(2));
}

TEST(Norm, TheSumMayOverwriteTheResidual) {
  Random random(0);
  const auto normal = [&](const Dims& /*index*/) { return random.normal(); };
  Buffer x(bf16, {5, 256}, normal), residual(bf16, {5, 256}, normal);
  for (const Side side : {Side::device, Side::host})
    rms_norm(x.on(side), x.on(side), {}, {}, {.residual = residual.on(side), .sum = residual.on(side)});
  EXPECT_TRUE(rows_match(x.values(Side::device), x.values(Side::host), 256, 0x1p-8, 0));
  EXPECT_EQ(residual.values(Side::device), residual.values(Side::host));
  const Tensor square = x.on(Side::device).slice(1, 0, 5);
  EXPECT_TRUE(fails_with("transpose: out overlaps x", [&] { transpose(square, square); }));
}

TEST(Norm, ARowHasTheSameBitsInAnyBatchAndAtAnyAddress) {
  const auto first_row = [](int rows, int offset) {
    Buffer x(f32, {rows, 2048}, [](const Dims&at) { return std::sin(at[0] + at[1] * at[1]); }, {.offset = offset}),
        out(f32, {rows, 2048});
    layer_norm(out.on(Side::device), x.on(Side::device), {}, {}, {.batch_invariant = true});
    std::vector<double> values = out.values(Side::device);
    values.resize(2048);
    return values;
  };
  EXPECT_EQ(first_row(1, 0), first_row(150, 0));
  EXPECT_EQ(first_row(1, 0), first_row(3, 1));
}

TEST(Norm, MoreThanTwoToThe31Elements) {
  if (simulated()) GTEST_SKIP() << "needs 4.3 GB on a real GPU";
  Buffer one(bf16, {1}, [](const Dims& /*index*/) { return 1; }),
      weight(bf16, {4096}, [](const Dims&at) { return at[0] % 100; });
  const Array x(bf16, {524'289, 4096}, gpu()), extremes(f32, {2, 4096}, gpu());
  quantize(x, Tensor(one.on(Side::device).data(), bf16, x.shape(), {0, 0}, gpu()));
  rms_norm(x, x, weight.on(Side::device));
  Graph graph;
  const Expr rows = cast(graph.input("x", bf16, {dynamic, 4096}), f32);
  graph.output("y", concatenate({reduce(rows, Reduction::min, {0}, true), reduce(rows, Reduction::max, {0}, true)}, 0));
  lazily(graph).run({{"x", x}, {"y", extremes}});
  const std::vector<double> got = extremes.values();
  for (std::size_t i = 0; i < got.size(); ++i) ASSERT_EQ(got[i], i % 4096 % 100);
}

TEST(Norm, RefusesMistakes) {
  const Array x(bf16, {4, 64}), out(bf16, {4, 64});
  EXPECT_TRUE(fails_with("rms_norm: weight is bfloat16 [32] on cpu; expected shape [64]",
                         [&] { rms_norm(out, x, Array(bf16, {32})); }));
  EXPECT_TRUE(
      fails_with("rms_norm: weight is int32; expected a floating type", [&] { rms_norm(out, x, Array(i32, {64})); }));
  EXPECT_TRUE(fails_with("there is no mean", [&] { rms_norm(out, x, {}, {}, {.mean = Array(f32, {4, 1})}); }));
  EXPECT_TRUE(fails_with("out is bfloat16 [4, 32] on cpu; expected shape [4, 64]",
                         [&] { layer_norm(out.slice(1, 0, 32), x, {}, {}); }));
  EXPECT_TRUE(fails_with("expected it on cpu", [&] { layer_norm(out, x, Array(bf16, {64}, gpu()), {}); }));
}

}  // namespace
}  // namespace warploom::test
