// Seeded random calls.
#include "ops/attention/scenario.hpp"

namespace warploom::test {
namespace {

class RandomAttention : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(, RandomAttention, testing::Range(0, 16));

TEST_P(RandomAttention, MatchesTheReference) {
  RandomScenarios scenarios(GetParam());
  for (int round = 0; round < (simulated() ? 4 : 12); ++round)
    EXPECT_TRUE(is_right(scenarios.next(), scenarios.engine));
}

}  // namespace
}  // namespace warploom::test
