// Each option of attention, on each engine, against the CPU reference.
#include "ops/attention/scenario.hpp"

namespace warploom::test {
namespace {

WL_FOR_EACH_ENGINE(Forward);

/// Enough heads that every multiprocessor gets several tiles of a short sequence.
int many_heads() { return gpu_info(gpu()).multiprocessors; }

TEST_P(Forward, Plain) {
  for (const auto& [queries, keys] : {std::pair{1, 1}, {128, 128}, {129, 127}, {40, 700}, {520, 33}}) {
    EXPECT_TRUE(is_right({.batch = 2, .queries = queries, .keys = keys, .channels = 128}, GetParam()));
  }
}

TEST_P(Forward, Causal) {
  for (const Alignment alignment : {Alignment::bottom_right, Alignment::top_left}) {
    for (const auto& [queries, keys] : {std::pair{512, 512}, {100, 333}, {333, 100}}) {
      EXPECT_TRUE(is_right(
          {.queries = queries, .keys = keys, .channels = 128, .options = {.causal = true, .alignment = alignment}},
          GetParam()));
    }
  }
}

TEST_P(Forward, ManyTilesABlock) {
  for (const bool causal : {false, true}) {
    EXPECT_TRUE(is_right({.batch = 2,
                          .queries = 300,
                          .keys = 260,
                          .heads = many_heads() / 2 + 2,
                          .channels = 128,
                          .options = {.causal = causal}},
                         GetParam()));
  }
}

TEST_P(Forward, Windows) {
  for (const Window window : {Window{0, 0}, {100, 0}, {17, 200}, {255, 1}, {1LL << 40, 1LL << 40}}) {
    EXPECT_TRUE(is_right({.dtype = f16, .queries = 450, .keys = 500, .options = {.window = window}}, GetParam()));
  }
  EXPECT_TRUE(is_right(
      {.dtype = f16, .queries = 500, .keys = 90, .options = {.window = {20, 5}, .alignment = Alignment::top_left}},
      GetParam()));
  EXPECT_TRUE(is_right({.queries = 300, .keys = 300, .options = {.window = {.left = 30}}}, GetParam()));
}

TEST_P(Forward, HeadSizes) {
  for (const auto& [key, value] : {std::pair{8, 8},
                                   {32, 32},
                                   {64, 64},
                                   {72, 72},
                                   {96, 96},
                                   {192, 128},
                                   {64, 200},
                                   {256, 256},
                                   {328, 328},
                                   {512, 512}}) {
    EXPECT_TRUE(
        is_right({.queries = 210, .keys = 230, .channels = key, .value_channels = value, .options = {.causal = true}},
                 GetParam()));
  }
}

TEST_P(Forward, HeadGroups) {
  EXPECT_TRUE(is_right({.heads = 28, .key_heads = 4, .channels = 72, .options = {.causal = true}}, GetParam()));
  EXPECT_TRUE(is_right({.batch = 2, .heads = 6, .key_heads = 2, .value_heads = 3, .channels = 128}, GetParam()));
  EXPECT_TRUE(is_right({.heads = 5, .key_heads = 1, .value_heads = 5, .channels = 128}, GetParam()));
}

TEST_P(Forward, AxisOrders) {
  for (const std::vector<int>& order : {std::vector{0, 2, 1, 3}, {1, 0, 2, 3}, {2, 1, 0, 3}}) {
    EXPECT_TRUE(is_right({.batch = 2,
                          .queries = 70,
                          .keys = 150,
                          .heads = 3,
                          .channels = 128,
                          .input_layout = {order, 8, 16},
                          .output_layout = {{1, 0, 2, 3}, 24, 8}},
                         GetParam()));
  }
}

TEST_P(Forward, KeysSharedThroughZeroStrides) {
  AttentionCall call({.batch = 3, .queries = 40, .keys = 140, .channels = 128});
  const auto run = [&](Side side, const std::string& engine) {
    const auto shared = [&](const char* name) {
      const Tensor whole = call.tensor(name, side);
      return Tensor(whole.data(), whole.dtype(), whole.shape(), {0, whole.stride(1), 0, 1}, whole.device());
    };
    const Tensor out = call.tensor("out", side), q = call.tensor("q", side);
    AttentionPlan(out, q, shared("k"), shared("v"), {}, {engine}).run(out, q, shared("k"), shared("v"));
    return call.buffers.at("out").values(side);
  };
  EXPECT_TRUE(rows_match(run(Side::device, GetParam()), run(Side::exact, ""), 128, 0x1p-7, 0.5));
}

TEST_P(Forward, UnalignedOutput) {
  EXPECT_TRUE(is_right({.queries = 70, .output_layout = {.padding = 1, .offset = 3}}, GetParam()));
  EXPECT_TRUE(is_right({.queries = 70, .output_layout = {.order = {3, 0, 1, 2}, .reversed_axis = 1}}, GetParam()));
}

TEST_P(Forward, HeadSizeThatEndsInsideAChunk) {
  EXPECT_TRUE(is_right({.queries = 70, .keys = 150, .channels = 21, .input_layout = {.padding = 3}}, GetParam()));
}

TEST_P(Forward, Scales) {
  for (const double scale : {0.123, 1.0, 0.0, -0.3})
    EXPECT_TRUE(is_right({.keys = 200, .options = {.causal = true, .scale = scale}}, GetParam()));
}

TEST_P(Forward, SoftCap) {
  for (const double cap : {0.8, 50.0})
    EXPECT_TRUE(
        is_right({.dtype = f16, .queries = 200, .keys = 300, .options = {.causal = true, .scale = 0.5, .softcap = cap}},
                 GetParam()));
}

TEST_P(Forward, Alibi) {
  for (const bool causal : {false, true})
    EXPECT_TRUE(
        is_right({.queries = 200, .keys = 310, .heads = 6, .options = {.causal = causal}, .alibi = true}, GetParam()));
}

TEST_P(Forward, BiasAndMaskBroadcast) {
  for (const int keys : {300, 301}) {
    for (const Dims& shape : {Dims{2, 3, 90, keys}, {3, 90, keys}, {2, 1, 1, keys}, {90, 1}}) {
      EXPECT_TRUE(is_right({.batch = 2, .queries = 90, .keys = keys, .heads = 3, .bias = shape}, GetParam()));
      EXPECT_TRUE(is_right({.batch = 2, .queries = 90, .keys = keys, .heads = 3, .mask = shape}, GetParam()));
    }
  }
  EXPECT_TRUE(is_right({.keys = 256, .bias = Dims{64, 256}, .score_layout = {.offset = 1}}, GetParam()));
  EXPECT_TRUE(is_right({.keys = 256, .bias = Dims{64, 256}, .score_layout = {.order = {1, 0}}}, GetParam()));
  EXPECT_TRUE(is_right({.keys = 256, .bias = Dims{64, 256}, .float32_bias = true}, GetParam()));
}

TEST_P(Forward, SinksAndStatistics) {
  EXPECT_TRUE(is_right(
      {.batch = 2, .queries = 150, .keys = 100, .options = {.causal = true}, .sinks = true, .statistics = true},
      GetParam()));
}

TEST_P(Forward, PaddedAndPackedLengths) {
  for (const int packing : {0, 1, 2, 3}) {
    EXPECT_TRUE(is_right({.batch = 5,
                          .queries = 300,
                          .keys = 400,
                          .options = {.causal = true},
                          .statistics = true,
                          .query_lengths = {300, 1, 0, 129, 64},
                          .key_lengths = {300, 400, 7, 128, 191},
                          .packed_queries = packing % 2 == 1,
                          .packed_keys = packing >= 2,
                          .spare_tokens = 70},
                         GetParam()));
  }
}

TEST_P(Forward, OffsetsAsLengthsOfPaddedTensors) {
  AttentionCall call(
      {.batch = 2, .options = {.causal = true}, .statistics = true, .query_lengths = {10, 64}, .key_lengths = {50, 3}});
  call.buffers.erase("q_lengths");
  call.buffers.erase("kv_lengths");
  call.set_indices("cu_seqlens_q", {0, 10, 74});
  call.set_indices("cu_seqlens_k", {0, 50, 53});
  call.run(GetParam());
  EXPECT_TRUE(call.matches_reference());
}

TEST_P(Forward, ManyShortSequences) {
  Random random(1);
  std::vector<int> lengths(300);
  for (int& length : lengths) length = random.chance(0.8) ? 0 : random.between(1, 9);
  EXPECT_TRUE(is_right({.batch = 300,
                        .heads = 1,
                        .options = {.causal = true},
                        .statistics = true,
                        .query_lengths = lengths,
                        .key_lengths = lengths,
                        .packed_queries = true,
                        .packed_keys = true},
                       GetParam()));
}

TEST_P(Forward, AllOptionsAtOnce) {
  EXPECT_TRUE(is_right({.batch = 3,
                        .heads = 4,
                        .key_heads = 2,
                        .value_heads = 1,
                        .channels = 96,
                        .value_channels = 48,
                        .options = {.scale = 0.2, .window = {150, 20}, .softcap = 8},
                        .bias = Dims{4, 200, 320},
                        .mask = Dims{3, 1, 200, 320},
                        .alibi = true,
                        .sinks = true,
                        .statistics = true,
                        .query_lengths = {200, 33, 140},
                        .key_lengths = {320, 5, 257},
                        .packed_queries = true,
                        .packed_keys = true},
                       GetParam()));
}

TEST_P(Forward, SameBitsOnEveryRun) {
  const Scenario scenario{
      .batch = 2, .queries = 400, .keys = 400, .heads = many_heads() / 2, .channels = 128, .options = {.causal = true}};
  AttentionCall first(scenario), second(scenario);
  first.run(GetParam());
  second.run(GetParam());
  EXPECT_TRUE(first.result() == second.result());
}

TEST(HopperForward, EveryKnob) {
  if (!on_hopper()) GTEST_SKIP() << "needs a Hopper GPU";
  for (const char* knobs :
       {"schedule=1", "schedule=2", "schedule=3", "warpgroups=1,stages=3",
        "warpgroups=2,block_keys=176,query_in_registers=0", "warpgroups=4,block_keys=64,schedule=3"}) {
    for (const bool causal : {false, true}) {
      EXPECT_TRUE(is_right(
          {.queries = 520, .keys = 260, .heads = many_heads() / 4 + 2, .key_heads = 1, .options = {.causal = causal}},
          std::string("hopper:") + knobs));
    }
  }
}

TEST(PortableForward, Float32) {
  for (const int channels : {1, 64, 130, 512}) {
    EXPECT_TRUE(
        is_right({.dtype = f32, .queries = 80, .keys = 100, .channels = channels, .options = {.causal = true}}, ""));
  }
  EXPECT_TRUE(is_right({.dtype = f32,
                        .batch = 2,
                        .options = {.window = {30, 2}, .softcap = 3},
                        .bias = Dims{64, 64},
                        .mask = Dims{64, 64},
                        .alibi = true,
                        .sinks = true,
                        .statistics = true,
                        .key_lengths = {64, 9}},
                       ""));
}

TEST(PortableForward, Float32KeepsItsPrecisionOverManyKeys) {
  EXPECT_TRUE(is_right(
      {.dtype = f32, .queries = 3, .keys = simulated() ? 2000 : 100'000, .heads = 1, .options = {.causal = true}}, ""));
}

TEST(PortableForward, AwkwardInputs) {
  for (const Layout& layout :
       {Layout{.offset = 1}, {.padding = 3}, {.order = {0, 2, 3, 1}}, {.reversed_axis = 3}, {.reversed_axis = 1}}) {
    EXPECT_TRUE(is_right({.batch = 2, .queries = 70, .keys = 90, .input_layout = layout}, ""));
  }
  EXPECT_TRUE(is_right({.dtype = f16, .channels = 7, .value_channels = 3}, ""));
}

}  // namespace
}  // namespace warploom::test
