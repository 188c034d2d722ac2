// Every type, layout and scaling of the factors, on every engine.
#include "ops/matmul/product_check.hpp"
#include "plan/built_plan.hpp"

namespace warploom::test {
namespace {

/// What widening a scaled code to bfloat16 may cost, and what the 14 bits of an FP8 sum do.
constexpr double kWidened = 0x1p-8, kFp8Sums = 0x1p-10;

const FactorCase kFloat{f32}, kHalf{f16}, kFp8{e4m3}, kInt8{i8};
const FactorCase kFp8Blocks{e4m3, {.block_columns = 128}, f32},
    kFp8Squares{e4m3, {.block_rows = 128, .block_columns = 128}, f32};
const FactorCase kInt4{u8, {Packing::uint4, 1, 128}, bf16, true};
const FactorCase kMxfp8{e4m3, {Packing::none, 1, 32, true}, e8m0}, kNvfp4{u8, {Packing::e2m1, 1, 16, true}, e4m3};

const std::map<std::string, ProductCase> kCases{
    {"Bfloat16", {}},
    {"Float16ToFloat32", {.a = kHalf, .b = kHalf, .options = {f32}}},
    {"LeftTransposed", {.a = {.transposed = true}}},
    {"RightTransposed", {.b = {.transposed = true}}},
    {"BothTransposed", {.rows = 136, .a = {.transposed = true}, .b = {.transposed = true}}},
    {"OddSizes", {.rows = 37, .columns = 51, .depth = 101}},
    {"OddStrides",
     {.a = {.layout = {.offset = 1, .reversed_axis = 1}}, .b = {.transposed = true, .layout = {.padding = 3}}}},
    {"OneRow", {.rows = 1}},
    {"OneColumn", {.columns = 1}},
    {"NoDepth", {.depth = 0}},
    {"Batches", {.rows = 20, .depth = 64, .a = {.batch = {2, 1}}, .b = {.batch = {3}}}},
    {"ThreeBatchAxes", {.rows = 5, .columns = 8, .depth = 16, .a = {.batch = {2, 1, 2}}, .b = {.batch = {2, 1}}}},
    {"Float32", {.a = kFloat, .b = kFloat}},
    {"Float32Transposed", {.a = {.dtype = f32, .transposed = true}, .b = {.dtype = f32, .transposed = true}}},
    {"Tf32", {.a = kFloat, .b = kFloat, .options = {.tf32 = true}, .tolerance = 0x1p-10}},
    {"Int8", {.depth = 320, .a = kInt8, .b = kInt8}},
    {"Int8Transposed", {.columns = 80, .a = kInt8, .b = {.dtype = i8, .transposed = true}}},
    {"Int8ByRow", {.a = {i8, {}, f32}, .b = {i8, {}, f32}}},
    {"Int8Blocks",
     {.depth = 320, .a = {i8, {.block_columns = 128}, f32}, .b = {i8, {.block_rows = 128, .block_columns = 128}, f32}}},
    {"Fp8", {.depth = 320, .a = kFp8, .b = kFp8, .tolerance = kFp8Sums}},
    {"Fp8Mixed", {.a = {e5m2}, .b = kFp8, .options = {.fast_accumulation = true}, .tolerance = kFp8Sums}},
    {"Fp8ByTensor", {.a = {e4m3, {.block_rows = 0}, f32}, .b = {e5m2, {.block_rows = 0}, f32}, .tolerance = kFp8Sums}},
    {"Fp8BlocksBySquares", {.columns = 264, .depth = 320, .a = kFp8Blocks, .b = kFp8Squares, .tolerance = kWidened}},
    {"Fp8BlocksByBlocks", {.depth = 320, .a = kFp8Blocks, .b = kFp8Blocks, .tolerance = kWidened}},
    {"Mxfp8", {.rows = 137, .depth = 160, .a = kMxfp8, .b = kMxfp8, .tolerance = kFp8Sums}},
    {"Nvfp4", {.columns = 140, .depth = 160, .a = kNvfp4, .b = kNvfp4}},
    {"Int8TimesBfloat16", {.a = kInt8, .b = {.transposed = true}}},
    {"Int8Weights", {.b = {i8, {.block_columns = 64}, f32}, .tolerance = kWidened}},
    {"UnsignedWeights", {.a = kHalf, .b = {u8, {.block_columns = 32}, f16, true}, .tolerance = 0x1p-11}},
    {"Fp8Weights", {.b = {e4m3, {}, f32}}},
    {"Fp8SquareWeights", {.depth = 320, .a = kHalf, .b = kFp8Squares, .tolerance = 0x1p-11}},
    {"Mxfp8Weights", {.b = {e5m2, kMxfp8.format, e8m0}}},
    {"Nvfp4Weights", {.a = kHalf, .b = kNvfp4}},
    {"Int4Weights", {.depth = 1184, .b = kInt4, .tolerance = kWidened}},
    {"Int4WeightsOneRow", {.rows = 1, .depth = 1184, .b = kInt4, .tolerance = kWidened}},
    {"Int4SmallGroups", {.rows = 7, .a = kHalf, .b = {u8, {Packing::uint4, 1, 32}, f16}, .tolerance = 0x1p-11}},
    {"SignedInt4", {.b = {u8, {Packing::int4, 1, 64}, f32}, .tolerance = kWidened}},
    {"Int4OnTheLeft",
     {.a = {u8, {Packing::int4, 1, 128}, f32},
      .b = {f16, {.block_rows = 128, .block_columns = 1}, f32},
      .tolerance = 0x1p-10}},
    {"ArbitraryBlocks",
     {.rows = 50,
      .depth = 70,
      .a = {.format = {.block_rows = 47, .block_columns = 32}, .scales = f32, .batch = {2}},
      .b = {.format = {.block_rows = 17, .block_columns = 23}, .scales = f32, .batch = {2}},
      .options = {f32}}},
};

using Formats = testing::TestWithParam<std::string>;

TEST_P(Formats, MatchTheReference) {
  for (const std::string& engine : own_engines()) EXPECT_TRUE(product_matches(kCases.at(GetParam()), engine));
}

std::vector<std::string> case_names() {
  std::vector<std::string> names;
  names.reserve(kCases.size());
  for (const auto& entry : kCases) names.push_back(entry.first);
  return names;
}

INSTANTIATE_TEST_SUITE_P(Matmul, Formats, testing::ValuesIn(case_names()), [](const auto& info) { return info.param; });

using HopperShapes = testing::TestWithParam<std::tuple<const char*, const char*>>;

TEST_P(HopperShapes, MatchTheReference) {
  if (!on_hopper()) GTEST_SKIP() << "needs Hopper";
  ProductCase spec = kCases.at(std::get<0>(GetParam()));
  spec.rows = 328, spec.columns = 528, spec.depth = 384;
  EXPECT_TRUE(product_matches(spec, std::string("hopper:") + std::get<1>(GetParam())));
}

INSTANTIATE_TEST_SUITE_P(Matmul, HopperShapes,
                         testing::Values(std::tuple("Bfloat16", "rows=128,columns=256,sharing=1"),
                                         std::tuple("Bfloat16", "rows=256,columns=128,sharing=2"),
                                         std::tuple("Bfloat16", "rows=64,columns=96,sharing=0,splits=3"),
                                         std::tuple("BothTransposed", "rows=128,columns=192,sharing=1"),
                                         std::tuple("BothTransposed", "rows=256,columns=128,sharing=2,splits=2"),
                                         std::tuple("Int8", "rows=128,columns=256,sharing=1"),
                                         std::tuple("Fp8", "rows=128,columns=256,sharing=1"),
                                         std::tuple("Fp8BlocksBySquares", "rows=256,columns=128,sharing=2"),
                                         std::tuple("Fp8BlocksBySquares", "rows=128,columns=192,sharing=1"),
                                         std::tuple("Fp8BlocksByBlocks", "rows=128,columns=256,sharing=0")));

TEST(Matmul, HopperWidensWeightsInTheKernelOrBeforeIt) {
  if (!on_hopper()) GTEST_SKIP() << "needs Hopper";
  for (const auto& [name, spec] : kCases) {
    if (name.find("Weights") == std::string::npos) continue;
    for (const char* plan :
         {"widens=0", "widens=1,rows=64,columns=96,sharing=2,splits=2", "widens=1,rows=256,columns=128,sharing=0"})
      EXPECT_TRUE(product_matches(spec, std::string("hopper:") + plan)) << name;
  }
}

TEST(Matmul, SplitsTheDepthOnEveryEngine) {
  for (const std::string& engine : own_engines()) {
    EXPECT_TRUE(product_matches({.rows = 5, .depth = 2304, .b = {.batch = {2}}}, engine + ":splits=3"));
    EXPECT_TRUE(product_matches({.rows = 19, .depth = 2304, .a = kInt8, .b = kInt8}, engine + ":splits=0"));
  }
}

TEST(Matmul, SkinnyTilesNeedNotBePowersOfTwo) {
  for (const char* plan : {"skinny:columns=192", "skinny:columns=224"}) {
    EXPECT_TRUE(product_matches({.rows = 16, .columns = 250, .depth = 640, .b = kInt4}, plan));
    EXPECT_TRUE(product_matches({.rows = 9, .columns = 250}, plan));
  }
}

TEST(Matmul, AnEngineThatIsAskedForStillFitsItsTileToEachCall) {
  const auto plan_for = [](std::int64_t rows) {
    const Array x(bf16, {rows, 64}, gpu()), weight(bf16, {256, 64}, gpu()), out(bf16, {rows, 256}, gpu());
    const PlanScope scope("matmul", {.engine = "portable"});
    std::string plan;
    const std::function observer = [&](const Operation& operation, Stream /*stream*/) {
      plan = eager_plan(operation).summary(operation).plan;
    };
    operation_observer = &observer;
    linear(out, x, weight);
    operation_observer = nullptr;
    return plan;
  };
  EXPECT_NE(plan_for(40).find("rows=64"), std::string::npos);
  EXPECT_NE(plan_for(simulated() ? 512 : 16384).find("rows=128"), std::string::npos);
}

TEST(Matmul, TilesOfFewRowsRunAnySize) {
  EXPECT_TRUE(product_matches({.rows = 21}, "skinny:rows=2,splits=2,warps_deep=1,steps=2"));
}

TEST(Matmul, RandomSizesAndLayouts) {
  Random random(6);
  for (int trial = 0; trial < (simulated() ? 8 : 200); ++trial) {
    const auto size = [&](int most) {
      return random.between(1, most / 8) * 8 - (random.chance(0.2) ? random.between(1, 7) : 0);
    };
    const int most = simulated() ? 160 : 700;
    EXPECT_TRUE(product_matches({.rows = size(random.pick({16, most})),
                                 .columns = size(most),
                                 .depth = size(most),
                                 .a = {.transposed = random.chance(0.3)},
                                 .b = {.transposed = random.chance(0.3)}}));
  }
}

TEST(Matmul, CublasLtTakesWhatItCan) {
  if (simulated()) GTEST_SKIP() << "needs a real GPU";
  for (const char* name : {"Bfloat16", "Float16ToFloat32", "BothTransposed", "OneRow", "Float32", "Float32Transposed",
                           "Tf32", "Int8", "Fp8", "Fp8ByTensor"}) {
    ProductCase spec = kCases.at(name);
    spec.columns = 80;
    EXPECT_TRUE(product_matches(spec, "cublaslt")) << name;
  }
  const auto affine = [](Graph& graph, const Expr& y, GraphInputs& inputs) {
    graph.output(
        "out",
        cast(y * add_input(graph, inputs, "scale", f32, {}) + add_input(graph, inputs, "bias", bf16, {{72}}), bf16));
  };
  EXPECT_TRUE(product_matches({.finish = affine}, "cublaslt"));
  EXPECT_TRUE(product_matches({.a = {.batch = {3}}, .b = {.batch = {3}}}, "cublaslt:algorithm=1"));
  ProductCase blocks{
      132, 256, 1024, {e4m3, {Packing::none, 1, 128}, f32}, {e4m3, {Packing::none, 128, 128}, f32}, {.dtype = bf16}};
  blocks.tolerance = kCases.at("Fp8").tolerance;
  blocks.finish = [](Graph& graph, const Expr& y, GraphInputs& inputs) {
    inputs.tensors.at("a_scales").layout = {.order = {1, 0}};
    graph.output("out", y);
  };
  if (on_hopper()) {
    EXPECT_TRUE(product_matches(blocks, "cublaslt"));
  }
}

}  // namespace
}  // namespace warploom::test
