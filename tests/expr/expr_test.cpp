#include <bit>
#include <cmath>

#include "expr/program.hpp"
#include "support/support.hpp"

namespace warploom::test {
namespace {

const Expr kX = Expr::variable("x"), kY = Expr::variable("y"), kN = Expr::variable("n", Expr::Type::integer);

TEST(Expr, EvaluatesAndPrints) {
  const Expr capped = kY * tanh(kX / kY);
  EXPECT_DOUBLE_EQ(capped.evaluate({{"x", 3}, {"y", 2}}), 2 * std::tanh(1.5));
  EXPECT_EQ(capped.to_string(), "(y * tanh((x / y)))");
  EXPECT_EQ(where(kX > 0 && !(kN == 2), kX, -1).evaluate({{"x", 4}, {"n", 2}}), -1);
  EXPECT_TRUE(std::isnan(maximum(kX, 1).evaluate({{"x", NAN}})));
}

TEST(Expr, Types) {
  EXPECT_EQ((kN + 1).type(), Expr::Type::integer);
  EXPECT_EQ((kN + 0.5).type(), Expr::Type::real);
  EXPECT_EQ((kN < kX).type(), Expr::Type::boolean);
  EXPECT_EQ((kN / 2).evaluate({{"n", 3}}), 1.5);
  EXPECT_EQ((kN * kN).evaluate({{"n", INT32_MAX}}), 1);
}

TEST(Expr, SharedPartsAreComputedAndPrintedOnce) {
  Expr doubled = kX;
  for (int i = 0; i < 200; ++i) doubled = doubled + doubled;
  EXPECT_EQ(doubled.evaluate({{"x", 1}}), 0x1p200);
  EXPECT_LT(doubled.to_string().size(), 10'000U);
}

TEST(Expr, RefusesMistakes) {
  EXPECT_TRUE(fails_with("expected a letter", [] { Expr::variable("x; evil()"); }));
  EXPECT_TRUE(fails_with("'y' was given no value", [] { (kX + kY).evaluate({{"x", 1}}); }));
  EXPECT_TRUE(fails_with("x is a number", [] { where(kX, 1, 2); }));
  EXPECT_TRUE(fails_with("two different types", [] { (kN + Expr::variable("n")).to_string(); }));
  EXPECT_TRUE(fails_with("the limit is 2000", [] {
    Expr deep = kX;
    for (int i = 0; i < 2000; ++i) deep = -deep;
  }));
}

TEST(Expr, EveryOperationHasTheSameValueOnTheGpu) {
  const std::vector<Expr> formulas{-kX,
                                   kX + kN,
                                   kX - kY,
                                   kX * kY,
                                   kX / kY,
                                   -kN + kN * kN - 3,
                                   kN * 2'000'000'000,
                                   kX == kY,
                                   kN != 2,
                                   kX<kY, kX <= kN, kX> 0.25,
                                   kN >= 0,
                                   !(kX < 0) || (kY < 0 && Expr(true)),
                                   abs(kX) + abs(kN),
                                   minimum(kX, kY),
                                   maximum(kX, NAN),
                                   minimum(kN, 1) + maximum(kN, 1),
                                   exp(kX),
                                   log(abs(kX)),
                                   sqrt(abs(kY)),
                                   tanh(kX),
                                   fma(kX, kY, kN),
                                   where(kX < kY, kN, -INFINITY)};
  Probe probe{
      .body = "const Variables in{__uint_as_float(data[thread]), __uint_as_float(data[32 + thread]), thread - 16};",
      .data = std::vector<std::uint32_t>(32 * formulas.size()),
      .declarations = "struct Variables { float x, y; int n; }; struct Formulas { using Math = PreciseMath;"};
  for (std::size_t i = 0; i < formulas.size(); ++i) {
    probe.declarations += ExprProgram(formulas[i]).device_function(fmt::format("f{}", i));
    probe.body += fmt::format("data[{} + thread] = __float_as_uint(Formulas::f{}(in));", 32 * i, i);
  }
  probe.declarations += "};";
  Random random(0);
  for (int i = 0; i < 64; ++i) probe.data[i] = std::bit_cast<std::uint32_t>(static_cast<float>(2 * random.normal()));

  const std::vector<std::uint32_t> results = probe.run();
  for (std::size_t i = 0; i < results.size(); ++i) {
    const std::size_t lane = i % 32;
    const double want = formulas[i / 32].evaluate({{"x", std::bit_cast<float>(probe.data[lane])},
                                                   {"y", std::bit_cast<float>(probe.data[32 + lane])},
                                                   {"n", static_cast<double>(lane) - 16}});
    const double got = std::bit_cast<float>(results[i]);
    ASSERT_TRUE(got == want || (std::isnan(got) && std::isnan(want)) || std::abs(got - want) <= 1e-6 * std::abs(want))
        << formulas[i / 32].to_string() << " gave " << got << ", not " << want;
  }
}

}  // namespace
}  // namespace warploom::test
