// `attention` with few queries, and `merge_attention`.
#include <cmath>

#include "ops/attention/scenario.hpp"
#include "ops/kv_cache/paged_scenario.hpp"

namespace warploom::test {
namespace {

std::string engine_for(const Scenario& scenario) {
  AttentionCall call(scenario);
  const AttentionPlan plan(call.tensor("out"), call.tensor("q"), call.tensor("k"), call.tensor("v"),
                           call.options(Side::device));
  return std::string(plan.engine());
}

TEST(FewQueries, ChooseDecodeByThemselves) {
  EXPECT_EQ(engine_for({.queries = 1, .keys = 500}), "decode");
  EXPECT_EQ(engine_for({.queries = 16, .keys = 500}), "decode");
  EXPECT_EQ(engine_for({.queries = 17, .keys = 500}), on_hopper() ? "hopper" : "portable");
  EXPECT_EQ(engine_for({.batch = 2, .keys = 500, .query_lengths = {1, 90}, .packed_queries = true}), "mixed");
}

TEST(FewQueries, TakeEveryOption) {
  Scenario s{.batch = 3,
             .queries = 5,
             .keys = 700,
             .heads = 6,
             .key_heads = 2,
             .channels = 72,
             .value_channels = 40,
             .options = {.causal = true, .window = {.left = 400}, .softcap = 9},
             .bias = Dims{3, 6, 5, 700},
             .mask = Dims{5, 700},
             .alibi = true,
             .sinks = true,
             .statistics = true,
             .query_lengths = {5, 0, 3},
             .key_lengths = {700, 9, 2}};
  EXPECT_TRUE(is_right(s, "decode"));
  s.packed_queries = s.packed_keys = true;
  s.spare_tokens = 3;
  EXPECT_TRUE(is_right(s, "decode"));
  EXPECT_TRUE(is_right(s, "mixed"));
}

TEST(FewQueries, TakeAnyStrides) {
  EXPECT_TRUE(is_right({.queries = 2,
                        .keys = 300,
                        .channels = 33,
                        .input_layout = {.order = {3, 2, 1, 0}, .offset = 1},
                        .output_layout = {.order = {3, 1, 2, 0}, .offset = 3}},
                       "decode"));
  EXPECT_TRUE(is_right({.queries = 2, .keys = 300, .input_layout = {.reversed_axis = 1}}, "decode"));
  EXPECT_TRUE(is_right({.queries = 2, .keys = 0}, "decode"));
}

TEST(FewQueries, SurviveExtremeScores) {
  Random random(3);
  EXPECT_TRUE(
      is_right({.queries = 3, .keys = 900, .q_values = [&](const Dims&) { return 1e15 * random.normal(); }}, "decode"));
}

TEST(FewQueries, ReadValuesThatAreAViewOfKeys) {
  Random random(0);
  const Array q = random_array(random, bf16, {2, 1, 8, 192}), k = random_array(random, bf16, {2, 300, 1, 192}),
              device_k = k.to(gpu());
  const Array want(bf16, {2, 1, 8, 128}), got(bf16, want.shape(), gpu());
  attention(want, q, k, k.slice(3, 0, 128));
  attention(got, q.to(gpu()), device_k, device_k.slice(3, 0, 128));
  EXPECT_TRUE(rows_match(got.values(), want.values(), 128, 0x1p-7, 0.5));
}

TEST(MergeAttention, JoinsTwoRangesOfKeys) {
  for (const auto& [dtype, channels] : {std::pair{bf16, 64}, {f32, 21}}) {
    Random random(1);
    const Array q = random_array(random, dtype, {2, 20, 3, channels}),
                k = random_array(random, dtype, {2, 90, 3, channels});
    const auto attend = [&](int begin, int end) {
      const Array out(q.dtype(), q.shape()), lse(f32, {2, 3, 20});
      attention(out, q, k.slice(1, begin, end), k.slice(1, begin, end), {.lse = lse});
      return std::pair{out, lse};
    };
    const auto first = attend(0, 31), second = attend(31, 90), whole = attend(0, 90);
    for (const Device device : {cpu, gpu()}) {
      const Array out(dtype, q.shape(), device), lse(f32, {2, 3, 20}, device);
      merge_attention({out, lse}, {first.first.to(device), first.second.to(device)},
                      {second.first.to(device), second.second.to(device)});
      EXPECT_TRUE(rows_match(out.values(), whole.first.values(), channels, dtype == f32 ? 1e-5 : 0x1p-7, 0.5));
      EXPECT_TRUE(rows_match(lse.values(), whole.second.values(), 1, 1e-5, 1));
    }
  }
}

TEST(MergeAttention, EmptyStatesWeighNothing) {
  for (const Device device : {cpu, gpu()}) {
    const auto array = [&](const Dims& shape, const std::vector<double>& values) {
      return Array(f32, shape, values, device);
    };
    const Array out(f32, {2, 1, 1}, device), lse(f32, {1, 2}, device);
    merge_attention({out, lse}, {array({2, 1, 1}, {0, NAN}), array({1, 2}, {-INFINITY, -INFINITY})},
                    {array({2, 1, 1}, {0, 7}), array({1, 2}, {-INFINITY, 3})});
    EXPECT_EQ(out.values(), (std::vector<double>{0, 7}));
    EXPECT_EQ(lse.values(), (std::vector<double>{-INFINITY, 3}));
  }
}

}  // namespace
}  // namespace warploom::test
