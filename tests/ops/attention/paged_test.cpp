#include "ops/kv_cache/paged_scenario.hpp"

namespace warploom::test {
namespace {

constexpr std::array kFormatNames{"plain", "fp8", "int8", "int4"};

class Paged : public testing::TestWithParam<CacheFormat> {
 protected:
  static PagedScenario base(int channels = 64) { return {.spec = {16, 2, channels, bf16, GetParam()}}; }
};
INSTANTIATE_TEST_SUITE_P(, Paged,
                         testing::Values(CacheFormat::plain, CacheFormat::fp8, CacheFormat::int8, CacheFormat::int4),
                         [](const auto& info) { return kFormatNames.at(static_cast<std::size_t>(info.param)); });

TEST_P(Paged, DecodesEveryHeadSize) {
  for (const int channels : {64, 128, 192, 256}) {
    PagedScenario s = base(channels);
    s.spec.dtype = channels == 64 || channels == 192 ? f16 : bf16;
    s.lengths = {1, 700, 0, 129, 64};
    EXPECT_TRUE(is_right(s));
  }
}

TEST_P(Paged, DecodesAnyGroupAndAFewQueries) {
  for (const auto& [group, queries] : {std::pair{1, 1}, {7, 1}, {12, 1}, {40, 1}, {1, 16}, {3, 7}, {8, 9}}) {
    PagedScenario s = base();
    s.group = group;
    s.queries = queries;
    s.lengths = {queries, 130, 385};
    EXPECT_TRUE(is_right(s));
  }
}

TEST_P(Paged, MixesPrefillWithDecodeAndFusesEveryStep) {
  PagedScenario s = base(128);
  s.group = 2;
  s.lengths = {300, 150, 0, 90, 17, 400, 33};
  s.counts = {1, 150, 1, 0, 17, 40, 16};
  s.biases = s.sinks = true;
  s.options = {.rope = Rope{}, .logn_length = 64};
  EXPECT_TRUE(is_right(s));
}

TEST_P(Paged, RulesSeePositionsInDecodeAndPrefill) {
  PagedScenario s = base();
  s.lengths = {300, 150, 90};
  s.counts = {1, 70, 5};
  s.options.score_mod = [](const Expr& score, const Expr& batch, const Expr& head, const Expr& query, const Expr& key) {
    return score + 0.002 * (head + batch) * (key - query);
  };
  s.options.mask_mod = [](const Expr& /*batch*/, const Expr& /*head*/, const Expr& query, const Expr& key) {
    return floor_divide(query, 100) == floor_divide(key, 100) || key < 4;
  };
  EXPECT_TRUE(is_right(s, "mixed"));
}

TEST_P(Paged, PrefillsOnThePortableTier) {
  PagedScenario s = base();
  s.lengths = {70, 200};
  s.queries = 70;
  EXPECT_TRUE(is_right(s, "portable"));
}

TEST_P(Paged, ServesLatentAttention) {
  PagedScenario s{.spec = {64, 1, 576, bf16, GetParam(), 512, true}, .group = 16, .lengths = {200, 37}};
  s.options.rope = Rope{.first_channel = 512, .interleaved = true};
  EXPECT_TRUE(is_right(s));
  if (simulated() && GetParam() != CacheFormat::plain && GetParam() != CacheFormat::int4) return;
  s.group = 2;
  s.queries = 20;
  EXPECT_TRUE(is_right(s));
}

TEST(PagedPools, AnyPageSizeAndLayout) {
  for (const auto& [page_size, pools] : {std::pair{1, Pools::heads_first},
                                         {7, Pools::slots_first},
                                         {48, Pools::slots_first},
                                         {256, Pools::heads_first},
                                         {4, Pools::channels_first}}) {
    EXPECT_TRUE(is_right({.spec = {page_size, 2, 64},
                          .group = 2,
                          .lengths = {300, 170, 5},
                          .counts = {1, 60, 3},
                          .separate_tables = true,
                          .pools = pools}));
  }
}

TEST(PagedPools, OddHeadSizesAndFloat32) {
  EXPECT_TRUE(is_right({.spec = {16, 4, 72, f16}, .group = 7, .lengths = {200, 90}, .counts = {2, 30}}));
  EXPECT_TRUE(is_right({.spec = {16, 1, 50, bf16, {}, 21},
                        .lengths = {200, 90},
                        .counts = {2, 30},
                        .options = {.rope = Rope{.channels = 20}}}));
  EXPECT_TRUE(
      is_right({.spec = {16, 2, 64, f32}, .lengths = {200, 90}, .counts = {1, 30}, .options = {.rope = Rope{}}}));
}

TEST(PagedOptions, ScoreRulesCombine) {
  PagedScenario s{.lengths = {500, 260, 3}, .counts = {1, 140, 3}, .alibi = true, .sinks = true};
  s.options = {.scale = 0.3, .window = {.left = 100}, .softcap = 5};
  EXPECT_TRUE(is_right(s));
  s.options.alignment = Alignment::top_left;
  EXPECT_TRUE(is_right(s));
  s.options.causal = false;
  s.options.window.right = 9;
  EXPECT_TRUE(is_right(s));
}

TEST(PagedOptions, EveryEngineRunsEveryBatch) {
  for (const bool padded : {false, true}) {
    const PagedScenario s{.group = 2,
                          .lengths = {200, 70, 0, 9},
                          .counts = {1, 40, 5, 9},
                          .queries = 44,
                          .padded = padded,
                          .options = {.rope = Rope{}}};
    for (const char* engine : {"decode", "mixed", "portable", on_hopper() ? "hopper" : ""})
      EXPECT_TRUE(is_right(s, engine));
  }
}

TEST(PagedOptions, AttendsWithoutAppending) {
  EXPECT_TRUE(is_right({.lengths = {200, 2, 0}, .queries = 4, .append = false}));
  EXPECT_TRUE(is_right({.lengths = {200, 2, 0}, .queries = 40, .append = false}));
}

TEST(PagedOptions, SharedPrefixesAreNotWritten) {
  PagedScenario s{.lengths = {60, 60}, .counts = {10, 40}, .append = false};
  const Array filled = PagedCall(s).arrays["storage"];
  s.append = true;
  PagedCall call(s);
  call.arrays["storage"] = filled;
  call.arrays["key_pages"] = PagedCall({.lengths = s.lengths, .counts = s.counts, .append = false}).arrays["key_pages"];
  call.arrays["read_only_lengths"] = int_array({60, 60});
  const auto before = bytes_of(filled);
  call.run();
  EXPECT_TRUE(call.matches_reference());
  EXPECT_EQ(bytes_of(call.on(gpu(), "storage")), before);
}

TEST(PagedSchedule, ManySequencesAndOneLongOne) {
  PagedScenario s{.spec = {16, 1, 64}, .group = 2};
  Random random(1);
  s.lengths.resize(300);
  for (int& length : s.lengths) length = random.between(0, 40);
  s.lengths[170] = simulated() ? 6000 : 60000;
  EXPECT_TRUE(is_right(s));
}

class RandomPaged : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(, RandomPaged, testing::Range(0, 8));

TEST_P(RandomPaged, MatchesTheReference) {
  Random random(GetParam());
  PagedScenario s{.spec = {random.pick({1, 5, 16, 24, 64, 160}), 1, random.pick({64, 64, 128}),
                           random.pick({bf16, f16}), static_cast<CacheFormat>(GetParam() % 4)},
                  .append = random.chance(0.8),
                  .biases = random.chance(0.3),
                  .alibi = random.chance(0.2),
                  .sinks = random.chance(0.3),
                  .separate_tables = random.chance(0.3),
                  .options = {.causal = random.chance(0.8), .batch_invariant = random.chance(0.3)}};
  if (random.chance(0.6)) s.options.rope = Rope{.channels = random.pick({0, 32}), .interleaved = random.chance(0.5)};
  const bool window = random.chance(0.4);
  for (int round = 0; round < (simulated() ? 5 : 25); ++round) {
    s.seed = 100 * GetParam() + round;
    s.spec.kv_heads = random.between(1, 3);
    s.group = random.pick({1, 2, 4, 5, 9});
    s.counts.resize(random.between(1, 5));
    s.lengths.clear();
    for (int& count : s.counts) {
      count = random.pick({0, 1, 1, 1, random.between(2, 17), random.between(2, simulated() ? 60 : 200)});
      s.lengths.push_back(random.chance(0.1) ? 0 : count + random.between(0, simulated() ? 400 : 1500));
    }
    if (window) s.options.window.left = random.between(0, 300);
    EXPECT_TRUE(is_right(s));
  }
}

}  // namespace
}  // namespace warploom::test
