// Short sequences, and the layouts that hold Q, K and V in one tensor.
#include "ops/attention/scenario.hpp"

namespace warploom::test {
namespace {

/// Enough heads that each block gets several tiles, however many share a multiprocessor.
int many_heads() { return gpu_info(gpu()).multiprocessors * 3 + 1; }

TEST(Encoder, EachLength) {
  for (const int length : {17, 49, 64, 100, 128, 197, 257, 384, 512}) {
    const int heads = length <= 128 || !simulated() ? many_heads() : 3;
    EXPECT_TRUE(is_right({.batch = 3, .queries = length, .keys = length, .heads = heads}, ""));
    EXPECT_TRUE(
        is_right({.dtype = i8, .batch = 2, .queries = length, .keys = length, .heads = heads, .result_type = i8}, ""));
  }
}

TEST(Encoder, WindowsWithAnUnalignedBias) {
  for (const Dims& bias : {Dims{1, 3, 49, 49}, Dims{49, 49}, Dims{30, 3, 49, 49}})
    EXPECT_TRUE(
        is_right({.dtype = f16, .batch = 30, .queries = 49, .keys = 49, .heads = 3, .channels = 32, .bias = bias}, ""));
}

TEST(Encoder, Padding) {
  for (const bool packed : {false, true}) {
    const std::vector lengths{128, 1, 0, 77, 64, 65};
    EXPECT_TRUE(is_right({.batch = 6,
                          .queries = 128,
                          .keys = 128,
                          .heads = many_heads(),
                          .query_lengths = packed ? lengths : std::vector<int>(),
                          .key_lengths = lengths,
                          .packed_queries = packed,
                          .packed_keys = packed},
                         ""));
  }
  EXPECT_TRUE(is_right({.batch = 3, .queries = 100, .keys = 100, .mask = Dims{3, 1, 1, 100}}, ""));
}

TEST(Encoder, SmallBlocksOfEveryShape) {
  if (!on_hopper()) GTEST_SKIP() << "needs a Hopper GPU";
  for (const char* knobs : {"warpgroups=1,resident_blocks=4,block_keys=64,overlaps=0,query_stages=3",
                            "warpgroups=1,resident_blocks=2,query_stages=5", "warpgroups=2,overlaps=0,schedule=3",
                            "warpgroups=2,overlaps=1,schedule=2"}) {
    for (const DType type : {bf16, e4m3}) {
      EXPECT_TRUE(
          is_right({.dtype = type, .batch = 3, .queries = 140, .keys = 140, .heads = many_heads(), .channels = 32},
                   std::string("hopper:") + knobs));
    }
  }
}

enum class QkvLayout { fixed, packed, interleaved };

/// Lays a scenario's inputs out as the plugin does, and must then give the same bits as `attention`.
void check_layout(QkvLayout layout, DType type, int heads, int channels, const std::string& engine = "") {
  const std::vector lengths{70, 0, 150, 1};
  const bool is_fixed = layout == QkvLayout::fixed;
  const int tokens = is_fixed ? 4 * 150 : 221, width = heads * channels;
  AttentionCall call({.dtype = type,
                      .batch = 4,
                      .queries = 150,
                      .keys = 150,
                      .heads = heads,
                      .channels = channels,
                      .result_type = type,
                      .query_lengths = is_fixed ? std::vector<int>() : lengths,
                      .key_lengths = lengths,
                      .packed_queries = !is_fixed,
                      .packed_keys = !is_fixed});
  call.run(engine);
  ASSERT_TRUE(call.matches_reference());

  const auto shape_for = [&](int parts) {
    const Dims fixed{150, 4, heads, parts, channels}, packed{tokens, heads, parts, channels};
    return is_fixed ? fixed : layout == QkvLayout::packed ? packed : Dims{parts * width / 32, tokens, 32};
  };
  const auto laid_out = [&](const std::vector<std::vector<double>>& parts) {
    return Buffer(type, shape_for(static_cast<int>(parts.size())), [&](const Dims& at) {
      if (is_fixed) return parts[at[3]][(at[1] * 150 + at[0]) * width + at[2] * channels + at[4]];
      if (layout == QkvLayout::packed) return parts[at[2]][at[0] * width + at[1] * channels + at[3]];
      const std::int64_t channel = at[0] * 32 + at[2];
      return parts[channel / width][at[1] * width + channel % width];
    });
  };
  Buffer qkv = laid_out({call.result("q"), call.result("k"), call.result("v")});
  Buffer out(type, qkv_attention_shape(qkv.on(Side::device)), {}, {.offset = 64});
  const AttentionOptions options = call.options(Side::device);
  const QkvAttentionPlan plan(out.on(Side::device), qkv.on(Side::device), heads, options, PlanOptions::parse(engine));
  Buffer workspace(u8, {static_cast<std::int64_t>(plan.workspace_size())});
  plan.run(out.on(Side::device), qkv.on(Side::device), heads, options,
           {workspace.on(Side::device).data(), plan.workspace_size()});
  synchronize(gpu());
  EXPECT_TRUE(out.guards_intact());
  // An interleaved head may have to be widened where a plain one is not.
  const bool is_alike =
      layout != QkvLayout::interleaved || channels % 32 == 0 || (on_hopper() && engine.empty()) == (channels % 16 != 0);
  EXPECT_TRUE(rows_match(out.values(Side::device), laid_out({call.result()}).values(Side::device), 32,
                         is_alike ? 0 : 0.08, 50));

  qkv_attention(out.on(Side::exact), qkv.on(Side::exact), heads, call.options(Side::exact));
  EXPECT_TRUE(rows_match(out.values(Side::exact),
                         laid_out({call.buffers.at("out").values(Side::exact)}).values(Side::exact), 32, 0x1p-10, 0));
}

TEST(QkvLayouts, Fixed) {
  check_layout(QkvLayout::fixed, f16, 3, 64);
  check_layout(QkvLayout::fixed, i8, 3, 64);
}

TEST(QkvLayouts, Packed) {
  check_layout(QkvLayout::packed, f16, 16, 26);
  check_layout(QkvLayout::packed, i8, 3, 32);
}

TEST(QkvLayouts, Interleaved) {
  for (const auto& [heads, channels] : {std::pair{3, 64}, {2, 32}, {1, 96}, {2, 48}, {16, 26}})
    check_layout(QkvLayout::interleaved, i8, heads, channels);
  for (const int channels : {48, 64}) check_layout(QkvLayout::interleaved, i8, 2, channels, "portable");
}

TEST(QkvLayouts, AreChecked) {
  const auto refuses = [](const char* text, DType type, const Dims& shape, int heads) {
    return fails_with(text, [&] { QkvAttentionPlan({nullptr, type, {2, 9, 32}}, {nullptr, type, shape}, heads); });
  };
  EXPECT_TRUE(refuses("expected [position, batch, head, 3, channel]", i8, {7, 9, 32}, 1));
  EXPECT_TRUE(refuses("heads is 3; expected a divisor of Q's 64 channels", i8, {6, 9, 32}, 3));
  EXPECT_TRUE(refuses("qkv is float16", f16, {6, 9, 32}, 1));
  EXPECT_TRUE(refuses("expected shape [3, 9, 32]", i8, {9, 9, 32}, 1));
  EXPECT_TRUE(refuses("cu_seqlens_q", i8, {6, 9, 32}, 1));
}

}  // namespace
}  // namespace warploom::test
