#include <cmath>

#include "named/named_check.hpp"

namespace warploom::test {
namespace {

class SoftmaxLength : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(, SoftmaxLength, testing::Values(1, 40, 1023, 2048, 50'257, 131'072, 300'000));

TEST_P(SoftmaxLength, ForwardAndBackward) {
  const Dims shape{GetParam() > 5000 ? 2 : 19, GetParam()};
  EXPECT_TRUE((NamedCase{{"softmax"}, {{"x", bf16}}, {{"out"}}, {{{"x", {shape}}}, {{"scale", 2}}}}.passes_in(1)));
  EXPECT_TRUE((NamedCase{{"softmax_backward"},
                         {{"y", bf16}, {"grad", bf16}},
                         {{"out"}},
                         {{{"y", {shape}}, {"grad", {shape}}}, {{"scale", 2}}}}
                   .passes_in(1)));
}

TEST(Softmax, MasksHideAnythingAndEmptyRowsAreZero) {
  const auto hidden = [](const Dims& at) { return at[2] == 5 || at[3] % 7 == 0; };
  Random random(0);
  const GraphInputs inputs{{{"x", {{2, 3, 40, 32}, [&](const Dims& at) { return hidden(at) ? NAN : random.normal(); }}},
                            {"mask", {{2, 1, 40, 32}, [&](const Dims& at) { return hidden(at) ? 0 : 1; }}}},
                           {{"scale", -0.5}}};
  for (const bool log : {false, true})
    EXPECT_TRUE((NamedCase{{"softmax", 1, log}, {{"x", f16}, {"mask", boolean}}, {{"out"}}, inputs}.passes_in(1)));
}

TEST(Softmax, HeadsThatShareAMaskRunInAnyOrder) {
  for (const int rows : {8, 7}) {
    EXPECT_TRUE((NamedCase{{"softmax"},
                           {{"x", bf16}, {"mask", boolean}},
                           {{"out"}},
                           {{{"x", {{2, 3, rows, 256}}}, {"mask", {{2, 1, rows, 256}}}}, {{"scale", 1}}}}
                     .passes_in(1)));
  }
}

TEST(Softmax, ScoresOfAnySize) {
  const auto extreme = [](const Dims& at) {
    return (at[0] % 2 == 0 ? 1e30 : -1e30) * static_cast<double>(1 + at[1] % 50);
  };
  EXPECT_TRUE(
      (NamedCase{{"softmax"}, {{"x", f32}}, {{"out"}}, {{{"x", {{4, 20'000}, extreme}}}, {{"scale", 0.3}}}}.passes_in(
          1)));
}

}  // namespace
}  // namespace warploom::test
