#include "device/philox.cuh"
#include "ops/attention/scenario.hpp"

namespace warploom::test {
namespace {

Expr window(const Expr& /*batch*/, const Expr& head, const Expr& query, const Expr& key) {
  return query >= key && query - key < 150 + 200 * head;
}

TEST(BlockMask, FindsEmptyPartialAndFullBlocks) {
  Buffer blocks(u8, {2, 2, 4, 5}, {}, {.offset = 3});
  Buffer mask(boolean, {2, 1, 1, 520}, [](const Dims& at) { return at[0] == 0 || at[3] >= 128 ? 1 : 0; });
  for (const Side side : {Side::device, Side::host}) block_mask(blocks.on(side), 400, 520, {mask.on(side), window});
  const std::vector<double> got = blocks.values(Side::device);
  EXPECT_EQ(got, blocks.values(Side::host));
  EXPECT_EQ(std::vector(got.begin() + 20, got.begin() + 40),
            (std::vector<double>{1, 0, 0, 0, 0, 2, 1, 0, 0, 0, 1, 2, 1, 0, 0, 1, 2, 2, 1, 0}));
  EXPECT_TRUE(blocks.guards_intact());
}

TEST(Dropout, DrawsArePhiloxAsPublished) {
  const device::Philox zeros(0, 0, 0, 0, 0), ones(~0ULL, ~0U, ~0U, ~0U, ~0U);
  EXPECT_EQ(std::to_array(zeros.words), (std::array{0x5f6fb709U, 0x0d893f64U, 0x4f121f81U, 0x4f730a48U}));
  EXPECT_EQ(std::to_array(ones.words), (std::array{0x5207ddc2U, 0x45165e59U, 0x4d8ee751U, 0x8c52f662U}));
}

TEST(Rules, APlanTakesOtherTensorsButNoOtherFormula) {
  const auto scaled = [](const Tensor& table, double factor) -> ScoreMod {
    return [&, factor](const Expr& score, const Expr& /*batch*/, const Expr& head, const Expr& /*query*/,
                       const Expr& /*key*/) { return score * lookup(table, {head}) * factor; };
  };
  const Array x(f32, {1, 4, 2, 8}), out(f32, {1, 4, 2, 8}), first(f32, {2}), second(f32, {5});
  const AttentionPlan plan(out, x, x, x, {.score_mod = scaled(first, 2)});
  EXPECT_NO_THROW(plan.run(out, x, x, x, {.score_mod = scaled(second, 2)}));
  EXPECT_TRUE(fails_with("the plan was made for", [&] { plan.run(out, x, x, x, {.score_mod = scaled(first, 3)}); }));
}

TEST(Rules, ALookupIsRefusedElsewhere) {
  const Array table(f32, {2});
  Graph graph;
  graph.output("y", graph.input("x", f32, {4}) + lookup(table, {1}));
  EXPECT_TRUE(fails_with("only attention's rules", [&] { graph.compile(); }));
  EXPECT_TRUE(fails_with("only attention's rules", [&] { lookup(table, {1}).evaluate(); }));
}

}  // namespace
}  // namespace warploom::test
