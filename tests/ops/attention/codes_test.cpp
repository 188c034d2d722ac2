// Attention over int8 and FP8, to 8-bit results, and with its own quantisation.
#include <cmath>

#include "ops/attention/backward_call.hpp"

namespace warploom::test {
namespace {

WL_FOR_EACH_ENGINE(Codes);

double relative_error(const std::vector<double>& got, const std::vector<double>& want) {
  double error = 0, norm = 0;
  for (std::size_t i = 0; i < want.size(); ++i) error += std::pow(got[i] - want[i], 2), norm += want[i] * want[i];
  return std::sqrt(error / norm);
}

TEST_P(Codes, EachType) {
  for (const DType type : {i8, e4m3, e5m2}) {
    for (const auto& [queries, keys] : {std::pair{1, 1}, {200, 300}})
      EXPECT_TRUE(is_right({.dtype = type,
                            .batch = 2,
                            .queries = queries,
                            .keys = keys,
                            .statistics = true,
                            .result_type = type,
                            .amax = true},
                           GetParam()));
  }
}

TEST_P(Codes, HeadSizes) {
  for (const auto& [channels, value_channels] :
       {std::pair{32, 32}, {26, 26}, {80, 48}, {128, 128}, {192, 128}, {256, 256}, {320, 16}}) {
    EXPECT_TRUE(is_right({.dtype = channels % 64 == 0 ? e4m3 : i8,
                          .queries = 150,
                          .keys = 270,
                          .channels = channels,
                          .value_channels = value_channels,
                          .result_type = i8},
                         GetParam()));
  }
}

TEST_P(Codes, CausalGroupedAndRagged) {
  for (const Alignment alignment : {Alignment::bottom_right, Alignment::top_left}) {
    const bool packed = alignment == Alignment::top_left;
    const Dims scales = packed ? Dims{2, 1} : Dims{3, 1, 2, 1};
    EXPECT_TRUE(has_right_gradients({.dtype = e4m3,
                                     .batch = 3,
                                     .queries = 200,
                                     .keys = 300,
                                     .heads = 6,
                                     .key_heads = 2,
                                     .channels = 128,
                                     .options = {.causal = true, .alignment = alignment},
                                     .scales = {Dims{6, 1}, scales, scales},
                                     .result_type = packed ? e5m2 : bf16,
                                     .amax = true,
                                     .query_lengths = {200, 0, 70},
                                     .key_lengths = {290, 5, 31},
                                     .packed_queries = packed,
                                     .packed_keys = packed,
                                     .spare_tokens = 3},
                                    GetParam()));
  }
}

TEST_P(Codes, Gradients) {
  for (const int channels : {64, 128}) {
    for (const bool deterministic : {false, true}) {
      EXPECT_TRUE(has_right_gradients({.dtype = e4m3,
                                       .queries = 260,
                                       .keys = 300,
                                       .channels = channels,
                                       .options = {.deterministic = deterministic},
                                       .result_type = deterministic ? f16 : e4m3,
                                       .amax = !deterministic},
                                      GetParam()));
    }
  }
}

TEST_P(Codes, MicroscaledForwardAndBackward) {
  // V's blocks run along the sequence.
  EXPECT_TRUE(has_right_gradients({.dtype = e4m3,
                                   .queries = 100,
                                   .keys = 150,
                                   .heads = 4,
                                   .key_heads = 2,
                                   .channels = 192,
                                   .value_channels = 192,
                                   .options = {.causal = true, .deterministic = true},
                                   .scales = {Dims{1, 100, 4, 6}, Dims{1, 150, 2, 6}, Dims{1, 5, 2, 192}},
                                   .scale_type = e8m0,
                                   .amax = true},
                                  GetParam()));
}

TEST_P(Codes, ScalesOfAnySign) {
  for (const double scale : {-0.25, 0.0, 300.0}) {
    AttentionCall call({.dtype = i8, .queries = 70, .keys = 140, .options = {.causal = true}, .scale_type = f32});
    // Powers of two lose nothing where codes are widened.
    for (const char* name : {"q_scales", "k_scales"})
      call.buffers.insert_or_assign(name, Buffer(f32, {}, [&](const Dims& /*index*/) {
                                      return name[0] == 'q' ? 0x1p-8 : scale > 1 ? 0x1p20 : scale;
                                    }));
    call.run(GetParam());
    EXPECT_TRUE(call.matches_reference()) << scale;
  }
}

TEST_P(Codes, NoQueriesOrKeys) {
  EXPECT_TRUE(has_right_gradients({.dtype = e4m3, .queries = 0, .amax = true}, ""));
  EXPECT_TRUE(has_right_gradients({.dtype = e4m3, .keys = 0, .amax = true}, ""));
}

TEST_P(Codes, OnlyTheResult) {
  EXPECT_TRUE(
      has_right_gradients({.queries = 90, .keys = 200, .channels = 80, .result_type = e4m3, .amax = true}, GetParam()));
  EXPECT_TRUE(is_right({.dtype = f32, .queries = 3, .channels = 20, .result_type = i8}, ""));
}

TEST_P(Codes, RoundAsTheReferenceDoes) {
  // Weights that were not rounded would be 0.8% and 2.6% away.
  for (const auto& [type, limit] : {std::pair{i8, 0.001}, {e4m3, 0.008}}) {
    if (type != i8 && gpu_info(gpu()).architecture < 89) continue;
    AttentionCall call({.dtype = type, .queries = 128, .keys = 400, .result_type = f32});
    call.run(GetParam());
    ASSERT_TRUE(call.matches_reference());
    EXPECT_LT(relative_error(call.result(), call.buffers.at("out").values(Side::exact)), limit);
  }
}

/// With every value one, the result is the sum of the weights that survive.
TEST(Codes8, KeepSmallWeightsOnLongRows) {
  const int keys = simulated() ? 4096 : 65536;
  for (const DType type : {i8, e4m3}) {
    AttentionCall call(
        {.dtype = type, .queries = 17, .keys = keys, .heads = 1, .options = {.scale = 0.02}, .result_type = f32});
    call.buffers.insert_or_assign("v", Buffer(type, {1, keys, 1, 64}, [](const Dims& /*index*/) { return 1; }));
    call.buffers.erase("v_scales");
    call.run();
    for (const double value : call.result()) ASSERT_NEAR(value, 1, 0.004);
  }
}

TEST(Quantizing, MatchesTheReference) {
  for (const DType type : {i8, e4m3}) {
    EXPECT_TRUE(is_right({.batch = 2,
                          .queries = 200,
                          .keys = 300,
                          .heads = 4,
                          .key_heads = 2,
                          .value_heads = 1,
                          .channels = 128,
                          .value_channels = 72,
                          .options = {.causal = true, .quantize = type},
                          .sinks = true,
                          .statistics = true},
                         ""));
    EXPECT_TRUE(is_right({.dtype = f16,
                          .batch = 4,
                          .options = {.softcap = 20, .quantize = type},
                          .query_lengths = {130, 40, 0, 260},
                          .key_lengths = {250, 0, 9, 129},
                          .packed_queries = true,
                          .packed_keys = true,
                          .spare_tokens = 2},
                         ""));
  }
}

TEST(Quantizing, SmoothsKeys) {
  Random random(3);
  const auto with_offset = [&](const Dims& at) { return random.normal() + (at[3] % 16 == 0 ? 40 : 0); };
  AttentionCall call({.dtype = f16, .queries = 64, .keys = 256, .options = {.quantize = i8}, .k_values = with_offset});
  call.run();
  ASSERT_TRUE(call.matches_reference());
  // Unsmoothed keys give 10%.
  EXPECT_LT(relative_error(call.result(), call.buffers.at("out").values(Side::exact)), 0.025);
}

class RandomCodes : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(, RandomCodes, testing::Range(0, 8));

TEST_P(RandomCodes, MatchTheReference) {
  RandomScenarios scenarios(GetParam(), true);
  for (int round = 0; round < (simulated() ? 1 : 8); ++round)
    EXPECT_TRUE(has_right_gradients(scenarios.next(), scenarios.engine));
}

TEST(Codes8, AreChecked) {
  const auto refuses = [](const char* text, DType type, DType out, const AttentionOptions& options) {
    const Tensor x(nullptr, type, {1, 100, 2, 64});
    return fails_with(text, [&] { AttentionPlan({nullptr, out, x.shape()}, x, x, x, options); });
  };
  EXPECT_TRUE(refuses("k_scales is given for bfloat16", bf16, bf16, {.k_scales = Tensor(nullptr, f32, {})}));
  EXPECT_TRUE(refuses("each block of a power of two", i8, i8, {.v_scales = Tensor(nullptr, f32, {5, 2, 1})}));
  EXPECT_TRUE(refuses("expected 1024 contiguous scales", e4m3, bf16,
                      {.q_scales = Tensor(nullptr, e8m0, {400}), .tiled_scales = true}));
  EXPECT_TRUE(refuses("quantize is float16", bf16, bf16, {.quantize = f16}));
  EXPECT_TRUE(refuses("amax is float32 [1]", i8, i8, {.amax = Tensor(nullptr, f32, {1})}));
  EXPECT_TRUE(refuses("out is float16", bf16, f16, {}));
}

}  // namespace
}  // namespace warploom::test
