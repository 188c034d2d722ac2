// Inputs of the kinds that break attention kernels, with their right values.
#include <algorithm>
#include <cmath>

#include "ops/attention/scenario.hpp"
#include "runtime/driver.hpp"
#include "runtime/gpu.hpp"

namespace warploom::test {
namespace {

WL_FOR_EACH_ENGINE(EdgeCase);

bool all_equal(const std::vector<double>& values, int begin, int end, double expected) {
  return std::all_of(values.begin() + begin, values.begin() + end,
                     [&](double x) { return std::isnan(expected) ? std::isnan(x) : x == expected; });
}

bool all_finite(const std::vector<double>& values) {
  return std::all_of(values.begin(), values.end(), [](double x) { return std::isfinite(x); });
}

/// One kernel serves every test that gives lengths.
Scenario ragged(const std::vector<int>& query_lengths, const std::vector<int>& key_lengths, bool packed) {
  return {.batch = static_cast<int>(key_lengths.size()),
          .keys = 128,
          .heads = 1,
          .options = {.causal = true},
          .statistics = true,
          .query_lengths = query_lengths,
          .key_lengths = key_lengths,
          .packed_queries = packed,
          .packed_keys = packed};
}

TEST_P(EdgeCase, NanBeyondALengthIsNotSeen) {
  AttentionCall call(ragged({}, {32, 64, 96, 48}, false));
  call.run(GetParam());
  EXPECT_TRUE(call.matches_reference());
  EXPECT_TRUE(all_finite(call.result()));
}

TEST_P(EdgeCase, NanInOneSequenceStaysThere) {
  Scenario scenario = ragged({20, 20}, {20, 20}, true);
  AttentionCall call(scenario);
  call.buffers.insert_or_assign("v", Buffer(bf16, {40, 1, 64}, [](const Dims& at) { return at[0] < 20 ? 1 : NAN; }));
  call.run(GetParam());
  EXPECT_TRUE(all_equal(call.result(), 0, 20 * 64, 1));
  EXPECT_TRUE(all_equal(call.result(), 20 * 64, 40 * 64, NAN));
}

TEST_P(EdgeCase, RowsWithNoKeyAreZero) {
  AttentionCall call({.queries = 8, .keys = 8, .heads = 1, .mask = Dims{8, 8}, .mask_values = [](const Dims& at) {
                        return at[0] < 4 && at[1] < 4;
                      }});
  call.run(GetParam());
  EXPECT_TRUE(call.matches_reference());
  EXPECT_TRUE(all_equal(call.result(), 4 * 64, 8 * 64, 0));
}

TEST_P(EdgeCase, MoreQueriesThanKeys) {
  AttentionCall call({.queries = 4, .keys = 2, .heads = 1, .options = {.causal = true}, .statistics = true});
  call.run(GetParam());
  EXPECT_TRUE(call.matches_reference());
  EXPECT_TRUE(all_equal(call.result(), 0, 2 * 64, 0));
  EXPECT_TRUE(all_equal(call.result("lse"), 0, 2, -INFINITY));
}

TEST_P(EdgeCase, EmptySequences) {
  for (const Scenario& scenario : {ragged({0, 0, 1023}, {0, 1, 2045}, true), ragged({4, 4}, {8, 0}, true)}) {
    AttentionCall call(scenario);
    call.run(GetParam());
    EXPECT_TRUE(call.matches_reference());
    EXPECT_TRUE(all_finite(call.result()));
  }
}

TEST(EagerEdgeCase, EmptyTensors) {
  EXPECT_TRUE(is_right({.keys = 0, .statistics = true}, ""));
  EXPECT_TRUE(is_right({.queries = 0}, ""));
  EXPECT_TRUE(is_right({.batch = 0}, ""));
}

TEST_P(EdgeCase, BuffersEndAtTheLastElement) {
  EXPECT_TRUE(is_right({.queries = 5, .keys = 5, .bias = Dims{5, 5}, .output_layout = {}}, GetParam()));
  Scenario packed = ragged({2, 3}, {2, 3}, true);
  packed.output_layout = {};
  EXPECT_TRUE(is_right(packed, GetParam()));
}

TEST_P(EdgeCase, ExtremeScores) {
  // Keys of a few exact sizes, so that ties are exact too. The scores reach 1e35 of either sign.
  for (const double size : {0x1p4, 0x1p12, 0x1p24, 0x1p58}) {
    for (const double sign : {1, -1}) {
      EXPECT_TRUE(is_right(
          {.queries = 70,
           .keys = 300,
           .options = {.scale = 0.3},
           .mask = Dims{70, 300},
           .q_values = [=](const Dims& at) { return at[3] == 0 ? sign * size : 0; },
           .k_values =
               [=](const Dims& at) { return size * static_cast<double>(3 + at[1] * 7 % 5 + (at[1] >= 150 ? 1 : 0)); }},
          GetParam()));
    }
  }
}

TEST_P(EdgeCase, BiasOfTheLowestValueOrMinusInfinity) {
  // Row 0 is all -inf and sees no key. Row 1 is all the lowest number, and so is uniform.
  const auto bias = [](const Dims& at) {
    return at[0] == 0 ? -INFINITY : at[0] == 1 || at[1] % 3 == 0 ? -0x1.fffffep127 : 0;
  };
  EXPECT_TRUE(is_right({.keys = 200, .bias = Dims{64, 200}, .float32_bias = true, .bias_values = bias}, GetParam()));
}

TEST_P(EdgeCase, BadLengthsGiveNanAndSetTheFlag) {
  for (const int bad : {-1, 129, 1 << 30, INT32_MIN}) {
    take_index_error(gpu());
    AttentionCall call(ragged({}, {128, 128, 128}, false));
    call.set_indices("kv_lengths", {100, bad, 7});
    call.run(GetParam());
    EXPECT_TRUE(take_index_error(gpu()));
    EXPECT_FALSE(take_index_error(gpu()));
    EXPECT_TRUE(call.matches_reference());
    EXPECT_TRUE(take_index_error(cpu));
    EXPECT_TRUE(all_equal(call.result(), 64 * 64, 2 * 64 * 64, NAN));
  }
}

TEST_P(EdgeCase, BadOffsetsGiveNanAndSetTheFlag) {
  for (const char* name : {"cu_seqlens_q", "cu_seqlens_k"}) {
    for (const std::vector<int>& offsets :
         {std::vector{0, 10, 31}, {0, 20, 10}, {-5, 10, 30}, {0, INT32_MAX, INT32_MIN}}) {
      AttentionCall call(ragged({10, 20}, {10, 20}, true));
      call.set_indices(name, offsets);
      call.run(GetParam());
      EXPECT_TRUE(take_index_error(gpu()));
      EXPECT_TRUE(call.matches_reference());
      EXPECT_FALSE(all_finite(call.result()));
    }
  }
}

TEST_P(EdgeCase, SequenceLongerThanItsBias) {
  AttentionCall call({.batch = 2,
                      .heads = 1,
                      .bias = Dims{16, 16},
                      .query_lengths = {16, 17},
                      .key_lengths = {16, 9},
                      .packed_queries = true,
                      .packed_keys = true});
  call.run(GetParam());
  EXPECT_TRUE(take_index_error(gpu()));
  EXPECT_TRUE(call.matches_reference());
  EXPECT_TRUE(all_equal(call.result(), 16 * 64, 33 * 64, NAN));
}

TEST_P(EdgeCase, OffsetsPast32Bits) {
  // The second batch entry of each tensor lies over 2^32 bytes, and 2^31 elements, from the first.
  constexpr std::int64_t kFar = (std::int64_t{1} << 31) + 4096, kEntry = std::int64_t{64} * 2 * 128;
  AttentionCall call({.batch = 2, .channels = 128});
  const Array arena(bf16, {kFar + 4 * kEntry}, gpu());
  const ContextScope scope(Gpu::of(gpu()));
  const auto far = [&](int slot) {
    return Tensor(arena.slice(0, slot * kEntry, kFar).data(), bf16, {2, 64, 2, 128}, {kFar, 256, 128, 1}, gpu());
  };
  const auto copy = [](const Tensor& to, const Tensor& from) {
    for (const int entry : {0, 1})
      check(driver().copy(to.select(0, entry).data(), from.select(0, entry).data(), 2 * kEntry), "copy");
  };
  copy(far(1), call.tensor("q"));
  copy(far(2), call.tensor("k"));
  copy(far(3), call.tensor("v"));
  AttentionPlan(far(0), far(1), far(2), far(3), {}, {GetParam()}).run(far(0), far(1), far(2), far(3));
  copy(call.tensor("out"), far(0));
  EXPECT_TRUE(call.matches_reference());
}

TEST(EagerEdgeCase, GraphsReplayAtOnceAndWithShorterLengths) {
  const ContextScope scope(Gpu::of(gpu()));
  const Driver& api = driver();
  struct Replay {
    AttentionCall call{ragged({}, {128, 128, 128}, false)};
    cuda::Stream stream{};
    cuda::Graph graph{};
    cuda::GraphExec executable{};
  };
  std::array<Replay, 2> replays;
  for (Replay& replay : replays) {
    replay.call.run();
    check(api.create_stream(&replay.stream, cuda::kStreamNonBlocking), "create a stream");
    check(api.begin_capture(replay.stream, 0), "capture");
    replay.call.run("", replay.stream);
    check(api.end_capture(replay.stream, &replay.graph), "capture");
    check(api.instantiate_graph(&replay.executable, replay.graph, 0), "instantiate");
  }
  for (const int length : {128, 70, 3}) {
    for (Replay& replay : replays) {
      const std::array lengths{length, &replay == replays.data() ? 1 : 90, length / 2};
      check(api.copy(replay.call.tensor("kv_lengths").data(), lengths.data(), sizeof lengths), "copy");
      std::copy(lengths.begin(), lengths.end(),
                static_cast<int*>(replay.call.tensor("kv_lengths", Side::exact).data()));
    }
    check(api.synchronize_context(), "wait");
    for (Replay& replay : replays) check(api.launch_graph(replay.executable, replay.stream), "replay");
    for (Replay& replay : replays) EXPECT_TRUE(replay.call.matches_reference());
  }
  for (Replay& replay : replays) {
    api.destroy_graph_exec(replay.executable);
    api.destroy_graph(replay.graph);
    api.destroy_stream(replay.stream);
  }
}

}  // namespace
}  // namespace warploom::test
