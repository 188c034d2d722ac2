// Gradients against the reference, which tests/python compares with PyTorch's autograd.
#include "ops/attention/backward_call.hpp"

namespace warploom::test {
namespace {

WL_FOR_EACH_ENGINE(Backward);

TEST_P(Backward, HeadSizes) {
  for (const auto& [channels, value_channels] : {std::pair{64, 64}, {128, 128}, {72, 40}, {192, 128}, {256, 256}}) {
    EXPECT_TRUE(has_right_gradients({.queries = 200,
                                     .keys = 270,
                                     .channels = channels,
                                     .value_channels = value_channels,
                                     .options = {.causal = true}},
                                    GetParam()));
  }
}

TEST_P(Backward, WindowsAndAlignments) {
  for (const Alignment alignment : {Alignment::bottom_right, Alignment::top_left}) {
    for (const auto& [queries, keys] : {std::pair{1, 150}, {300, 130}, {129, 400}}) {
      EXPECT_TRUE(has_right_gradients({.dtype = f16,
                                       .queries = queries,
                                       .keys = keys,
                                       .heads = 1,
                                       .options = {.window = {70, 9}, .alignment = alignment}},
                                      GetParam()));
    }
  }
}

TEST_P(Backward, GroupedHeads) {
  EXPECT_TRUE(has_right_gradients({.batch = 2, .queries = 70, .keys = 140, .heads = 6, .key_heads = 2}, GetParam()));
  EXPECT_TRUE(
      has_right_gradients({.batch = 2, .queries = 70, .heads = 6, .key_heads = 3, .value_heads = 1}, GetParam()));
  EXPECT_TRUE(has_right_gradients({.batch = 30, .queries = 20, .keys = 30, .heads = 4, .key_heads = 1}, GetParam()));
  EXPECT_TRUE(has_right_gradients(
      {.queries = 150, .heads = 4, .key_heads = 2, .value_heads = 1, .options = {.batch_invariant = true}},
      GetParam()));
}

TEST_P(Backward, EmptySequencesAndGarbageInThePadding) {
  for (const int packing : {0, 1, 2, 3}) {
    EXPECT_TRUE(has_right_gradients({.batch = 5,
                                     .queries = 270,
                                     .keys = 300,
                                     .key_heads = 1,
                                     .channels = 128,
                                     .options = {.causal = true, .deterministic = packing % 3 != 0},
                                     .sinks = true,
                                     .query_lengths = {0, 0, 259, 4, 70},
                                     .key_lengths = {0, 1, 290, 0, 33},
                                     .packed_queries = packing / 2 != 0,
                                     .packed_keys = packing % 2 != 0,
                                     .spare_tokens = 9},
                                    GetParam()));
  }
}

TEST_P(Backward, EveryOptionAtOnce) {
  for (const bool deterministic : {false, true}) {
    EXPECT_TRUE(has_right_gradients(
        {.batch = 2,
         .queries = 140,
         .keys = 650,
         .heads = 2,
         .key_heads = 1,
         .options = {.window = {400, 100}, .softcap = 6, .dropout = 0.25, .deterministic = deterministic},
         .bias = Dims{2, 140, 650},
         .mask = Dims{2, 1, 140, 650},
         .alibi = true,
         .sinks = true,
         .statistics = true,
         .rules = learned_rules,
         .tables = learned_tables(650),
         .key_lengths = {650, 222}},
        GetParam()));
  }
}

TEST_P(Backward, EveryOptionWithTheUsualGradients) {
  BackwardCall call({.batch = 2,
                     .queries = 140,
                     .keys = 650,
                     .key_heads = 1,
                     .channels = 128,
                     .options = {.causal = true, .softcap = 6, .dropout = 0.25},
                     .bias = Dims{2, 140, 650},
                     .mask = Dims{2, 1, 1, 650},
                     .alibi = true,
                     .sinks = true,
                     .rules = learned_rules,
                     .tables = learned_tables(650),
                     .key_lengths = {650, 222}});
  call.ask_only_for_qkv();
  call.run(GetParam());
  EXPECT_TRUE(call.gradients_match());
}

TEST_P(Backward, BiasOfEveryShape) {
  for (const Dims& shape : {Dims{2, 2, 90, 150}, Dims{90, 150}, Dims{2, 1, 1, 150}, Dims{2, 90, 1}}) {
    for (const bool deterministic : {false, true}) {
      EXPECT_TRUE(has_right_gradients({.batch = 2,
                                       .queries = 90,
                                       .keys = 150,
                                       .options = {.causal = true, .deterministic = deterministic},
                                       .bias = shape,
                                       .sinks = true},
                                      GetParam()));
    }
  }
}

TEST_P(Backward, AlignedBiasesAndMasks) {
  for (const int channels : {64, 128}) {
    Scenario s{.batch = 2, .queries = 140, .keys = 208, .channels = channels, .bias = Dims{2, 140, 208}};
    EXPECT_TRUE(has_right_gradients(s, GetParam()));
    s.mask = Dims{2, 1, 140, 208};
    s.bias = Dims{208};
    BackwardCall call(s);
    call.ask_only_for_qkv();
    call.run(GetParam());
    EXPECT_TRUE(call.gradients_match());
  }
}

TEST_P(Backward, Dropout) {
  EXPECT_TRUE(has_right_gradients(
      {.batch = 2, .queries = 150, .keys = 200, .channels = 128, .options = {.dropout = 0.3}}, GetParam()));
  EXPECT_TRUE(has_right_gradients(
      {.batch = 2, .queries = 150, .keys = 200, .options = {.dropout = 0.3}, .dropout_mask = Dims{2, 2, 150, 200}},
      GetParam()));
}

TEST_P(Backward, BlockMasks) {
  Scenario s{
      .batch = 2, .queries = 300, .keys = 700, .key_heads = 1, .mask = Dims{300, 700}, .block_mask = Dims{2, 2, 3, 6}};
  EXPECT_TRUE(has_right_gradients(s, GetParam()));
  s.block_mask.reset();
  s.mask_values = [](const Dims& at) { return at[0] < 250 && at[1] / 260 == at[0] / 140 ? 1 : 0; };
  EXPECT_TRUE(has_right_gradients(s, GetParam()));
}

TEST_P(Backward, DocumentsFromARule) {
  const auto documents = [](AttentionOptions& options, std::span<const Tensor> tables) {
    options.mask_mod = [&](const Expr& /*batch*/, const Expr& /*head*/, const Expr& query, const Expr& key) {
      return query >= key && lookup(tables[0], {query}) == lookup(tables[0], {key});
    };
  };
  const auto document = [](const Dims& at) { return at[0] < 30 ? 0 : at[0] < 420 ? 1 : 2; };
  EXPECT_TRUE(has_right_gradients({.queries = 700,
                                   .keys = 700,
                                   .heads = 1,
                                   .channels = 128,
                                   .rules = documents,
                                   .tables = {{i64, {700}, document}}},
                                  GetParam()));
}

TEST_P(Backward, ARowThatABiasHidesKeepsItsWeights) {
  const auto hidden = [](const Dims& at) { return at[0] % 2 == 0 ? -3e38 : 0.0; };
  EXPECT_TRUE(has_right_gradients({.queries = 40,
                                   .keys = 100,
                                   .bias = Dims{40, 100},
                                   .float32_bias = true,
                                   .statistics = true,
                                   .bias_values = hidden},
                                  GetParam()));
}

TEST_P(Backward, ExtremeScoresGiveFiniteGradients) {
  Random random(1);
  const auto huge = [&](const Dims& /*index*/) { return 1e9 * random.normal(); };
  BackwardCall call({.queries = 70, .keys = 131, .mask = Dims{70, 131}, .q_values = huge, .k_values = huge});
  call.run(GetParam());
  for (const char* name : {"q", "k", "v"})
    EXPECT_TRUE(std::ranges::all_of(call.gradient(name), [](double x) { return std::isfinite(x); })) << name;
}

TEST_P(Backward, ABadLengthSpoilsOnlyItsOwnSequence) {
  BackwardCall call({.batch = 2, .query_lengths = {64, 64}, .key_lengths = {50, 64}});
  call.set_indices("kv_lengths", {50, 65});
  call.run(GetParam());
  EXPECT_TRUE(call.gradients_match());
  EXPECT_TRUE(take_index_error(gpu()) && take_index_error(cpu));
}

TEST_P(Backward, OffsetsOutOfOrderSpoilEveryGradient) {
  for (const char* name : {"cu_seqlens_q", "cu_seqlens_k"}) {
    BackwardCall call({.batch = 3,
                       .query_lengths = {20, 30, 40},
                       .key_lengths = {20, 30, 40},
                       .packed_queries = true,
                       .packed_keys = true});
    call.set_indices(name, {0, 60, 50, 90});
    call.run(GetParam());
    EXPECT_TRUE(call.gradients_match());
    EXPECT_TRUE(std::isnan(call.gradient("q")[0]) && take_index_error(gpu()) && take_index_error(cpu));
  }
}

TEST_P(Backward, DeterministicGradientsRepeat) {
  const int length = simulated() ? 200 : 1500;
  BackwardCall call({.batch = 3,
                     .queries = length,
                     .keys = length,
                     .heads = 4,
                     .key_heads = 2,
                     .options = {.deterministic = true},
                     .bias = Dims{length, length},
                     .float32_bias = true,
                     .alibi = true,
                     .sinks = true});
  const auto all = [&] {
    call.run(GetParam());
    return std::array{call.gradient("q"),
                      call.gradient("k"),
                      call.gradient("v"),
                      call.gradient("bias"),
                      call.gradient("alibi_slopes"),
                      call.gradient("sinks")};
  };
  EXPECT_TRUE(all() == all());
}

TEST(EagerBackward, AwkwardTypesSizesAndStrides) {
  EXPECT_TRUE(has_right_gradients(
      {.dtype = f32, .queries = 70, .keys = 90, .channels = 40, .options = {.causal = true}, .alibi = true}, ""));
  EXPECT_TRUE(has_right_gradients(
      {.dtype = f32, .queries = 40, .keys = 50, .heads = 1, .channels = 144, .value_channels = 150}, ""));
  EXPECT_TRUE(has_right_gradients(
      {.queries = 40, .keys = 50, .heads = 1, .channels = 576, .value_channels = 512, .bias = Dims{50}}, ""));
  EXPECT_TRUE(has_right_gradients({.batch = 2,
                                   .queries = 33,
                                   .keys = 47,
                                   .key_heads = 1,
                                   .channels = 13,
                                   .value_channels = 7,
                                   .input_layout = {.order = {3, 0, 2, 1}, .offset = 1, .reversed_axis = 1},
                                   .output_layout = {.padding = 3, .offset = 5}},
                                  ""));
}

TEST(EagerBackward, NoQueriesOrNoKeys) {
  EXPECT_TRUE(has_right_gradients({.queries = 0, .sinks = true}, ""));
  EXPECT_TRUE(has_right_gradients({.keys = 0, .sinks = true}, ""));
}

TEST(BackwardPlan, DeterministicWorkspaceIsLinear) {
  const Tensor x(nullptr, bf16, {1, 32768, 16, 128});
  const AttentionBackwardPlan plan(
      {x, x, x}, x, x, x, x, x, {.lse = Tensor(nullptr, f32, {1, 16, 32768}), .deterministic = true}, {.target = 90});
  EXPECT_LT(plan.workspace_size(), 8 << 20);
}

TEST(EagerBackward, NamesWhatIsWrong) {
  const Array x(f32, {1, 4, 2, 8}), q(f32, {1, 4, 2, 8}), k(f32, {1, 4, 2, 8}), v(f32, {1, 4, 2, 8}),
      out(f32, {1, 4, 2, 8}), lse(f32, {1, 2, 4});
  const auto call = [&](const AttentionGradients& gradients, const AttentionOptions& options) {
    return [&, gradients, options] { attention_backward(gradients, {x}, out, x, x, x, options); };
  };
  EXPECT_TRUE(fails_with("no statistics", call({q, k, v}, {})));
  EXPECT_TRUE(fails_with("the gradient of k", call({q, lse, v}, {.lse = lse})));
  EXPECT_TRUE(fails_with("the gradient of v", call({q, k, x}, {.lse = lse})));
  EXPECT_TRUE(fails_with("the gradient of bias is asked for", call({q, k, v, lse}, {.lse = lse})));
  EXPECT_TRUE(fails_with("dropout_seed", call({q, k, v}, {.dropout = 0.5, .lse = lse})));
}

class RandomBackward : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(, RandomBackward, testing::Range(0, 10));

TEST_P(RandomBackward, MatchesTheReference) {
  RandomScenarios scenarios(100 + GetParam());
  for (int round = 0; round < (simulated() ? 2 : 8); ++round)
    EXPECT_TRUE(has_right_gradients(scenarios.next(), scenarios.engine));
}

}  // namespace
}  // namespace warploom::test
