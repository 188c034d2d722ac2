// The kernel against the reference. tests/python checks the reference's formulas against transformers.
#include <cmath>

#include "ops/kv_cache/paged_scenario.hpp"

namespace warploom::test {
namespace {

using Choose = std::function<void(Rope&, RopeOptions&, const std::function<Tensor(const Array&)>& place)>;

testing::AssertionResult matches(DType dtype, const Dims& shape, const Choose& choose, const Layout& layout = {}) {
  Random random(0);
  Buffer x(
      dtype, shape, [&](const Dims&) { return random.normal(); }, layout),
      out(dtype, shape, {}, layout);
  std::vector<Array> kept;
  for (const Side side : {Side::device, Side::exact}) {
    Rope rope;
    RopeOptions options;
    choose(rope, options, [&](const Array& array) { return kept.emplace_back(array.to(x.on(side).device())); });
    apply_rope(out.on(side), x.on(side), rope, options);
  }
  const auto result = rows_match(out.values(Side::device), out.values(Side::exact), shape[shape.size() - 1],
                                 dtype == f32 ? 2e-6 : 0x1p-8, 0.5);
  return result ? out.guards_intact() : result;
}

TEST(Rope, EveryScalingIsAccurateAtPositionOneMillion) {
  for (const Rope& chosen : {Rope{}, Rope{.scaling = RopeScaling::linear, .factor = 4},
                             Rope{.scaling = RopeScaling::dynamic, .factor = 2, .original_length = 4096},
                             Rope{.scaling = RopeScaling::yarn, .factor = 32, .original_length = 4096},
                             Rope{.base = 5e5, .scaling = RopeScaling::llama3, .factor = 8, .original_length = 8192}}) {
    EXPECT_TRUE(matches(f32, {2, 3, 2, 128}, [&](Rope& rope, RopeOptions& options, const auto& place) {
      rope = chosen;
      options.starts = place(int_array({1000000, 5}));
    }));
  }
}

TEST(Rope, TurnsTheFirstPairByThePosition) {
  const Array x(f32, {1, 1, 1, 2}, std::vector<double>{1, 0}, gpu()), out(f32, x.shape(), gpu());
  apply_rope(out, x, {}, {.starts = int_array({1000000}, gpu())});
  EXPECT_TRUE(rows_match(out.values(), {std::cos(1e6), std::sin(1e6)}, 2, 1e-6, 1));
}

TEST(Rope, PartialInterleavedAndStrided) {
  for (const Layout& layout : {Layout{.padding = 2, .offset = 2}, Layout{.order = {3, 0, 2, 1}, .offset = 1}}) {
    EXPECT_TRUE(matches(
        bf16, {2, 5, 19, 90},
        [](Rope& rope, RopeOptions&, const auto&) {
          rope = {.channels = 48, .first_channel = 30, .interleaved = true};
        },
        layout));
  }
}

TEST(Rope, PackedTokensWithTheirOwnBases) {
  EXPECT_TRUE(matches(bf16, {9, 2, 64}, [](Rope& rope, RopeOptions& options, const auto& place) {
    rope.bases = place(Array(f32, {3}, std::vector<double>{1e4, 1, 5e5}));
    options.cu_seqlens = place(int_array({1, 4, 4, 8}));
  }));
}

TEST(Rope, SectionsFollowTheirOwnPositions) {
  for (const bool in_turn : {false, true}) {
    EXPECT_TRUE(matches(bf16, {2, 3, 64}, [&](Rope& rope, RopeOptions&, const auto& place) {
      rope = {.sections = {12, 10, 10},
              .sections_interleaved = in_turn,
              .positions = place(Array(i64, {3, 2}, std::vector<double>{7, 900, 3, 11, 40, 2}))};
    }));
  }
}

TEST(Rope, GivenPositionsReachPagedAttention) {
  for (const int count : {2, 30}) {
    PagedCall call(
        {.lengths = {90, 40},
         .queries = count,
         .options = {
             .rope =
                 Rope{.scaling = RopeScaling::dynamic, .factor = 2, .original_length = 64, .sections = {8, 12, 12}}}});
    std::vector<double> positions(6 * count);
    for (std::size_t i = 0; i < positions.size(); ++i) positions[i] = static_cast<double>(i * 7919 % 1000003);
    call.arrays["positions"] = Array(i32, {3, 2, count}, positions);
    call.run();
    EXPECT_TRUE(call.matches_reference());
  }
}

}  // namespace
}  // namespace warploom::test
