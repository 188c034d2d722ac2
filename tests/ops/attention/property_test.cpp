// Seeded random calls. Each test draws one set of options, which is one kernel, and then many shapes for it.
#include "ops/attention/scenario.hpp"

namespace warploom::test {
namespace {

class RandomAttention : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(, RandomAttention, testing::Range(0, 16));

TEST_P(RandomAttention, MatchesTheReference) {
  Random random(GetParam());
  Scenario s{.dtype = random.pick({bf16, bf16, f16, f16, f32}),
             .channels = 8 * random.pick({2, 5, 8, 10, 16, 20, 32}),
             .value_channels = random.chance(0.3) ? 8 * random.between(2, 36) : 0,
             .options = {.causal = random.chance(0.5)},
             .alibi = random.chance(0.3),
             .sinks = random.chance(0.3),
             .statistics = random.chance(0.5)};
  const bool window = random.chance(0.3), softcap = random.chance(0.3), bias = random.chance(0.3),
             mask = random.chance(0.3);
  const bool ragged = random.chance(0.5);
  const std::string engine = random.chance(0.25) ? "portable" : "";

  for (int round = 0; round < (simulated() ? 4 : 12); ++round) {
    const int longest = simulated() ? 280 : 600;
    s.seed = 100 * GetParam() + round;
    s.batch = random.between(1, 3);
    s.key_heads = random.between(1, 2);
    s.heads = s.key_heads * random.between(1, 3);
    s.queries = random.between(2, longest);
    s.keys = random.between(2, longest);
    s.options.alignment = random.pick({Alignment::bottom_right, Alignment::top_left});
    s.input_layout = {random.chance(0.5) ? std::vector{0, 2, 1, 3} : std::vector<int>{}, 8 * random.between(0, 2),
                      8 * random.between(0, 2)};
    s.score_layout = {.padding = random.between(0, 1), .offset = random.between(0, 2)};
    if (window) s.options.window = {random.between(0, 200), random.between(0, 200)};
    if (softcap) s.options.softcap = random.between(1, 60);
    const auto score_shape = [&] {
      const auto maybe = [&](int size) { return random.chance(0.7) ? size : 1; };
      return Dims{maybe(s.batch), maybe(s.heads), maybe(s.queries), s.keys};
    };
    if (bias) s.bias = score_shape();
    if (mask) s.mask = score_shape();
    if (ragged) {
      s.query_lengths.resize(s.batch);
      s.key_lengths.resize(s.batch);
      for (int& length : s.query_lengths) length = random.between(0, s.queries);
      for (int& length : s.key_lengths) length = random.between(0, s.keys);
      s.packed_queries = random.chance(0.5);
      s.packed_keys = random.chance(0.5);
      s.spare_tokens = random.between(1, 40);
    }
    EXPECT_TRUE(is_right(s, engine));
  }
}

}  // namespace
}  // namespace warploom::test
