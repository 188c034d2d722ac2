// Kernels compile for every target, and the tuned ones keep everything in registers. Needs no GPU.
#include "support/support.hpp"

namespace warploom::test {
namespace {

KernelInfo compiled(int target, DType dtype, int channels, int value_channels, const AttentionOptions& options) {
  const Tensor q(nullptr, dtype, {2, 4096, 8, channels}), v(nullptr, dtype, {2, 4096, 8, value_channels});
  return AttentionPlan(v, q, q, v, options, {.target = target}).kernels()[0];
}

testing::AssertionResult is_clean(const KernelInfo& kernel) {
  if (kernel.registers > 0 && kernel.spilled_bytes == 0 && !kernel.serialised_wgmma) return testing::AssertionSuccess();
  return testing::AssertionFailure() << kernel.name << ": " << kernel.registers << " registers, "
                                     << kernel.spilled_bytes << " bytes spilled"
                                     << (kernel.serialised_wgmma ? ", wgmma serialised" : "");
}

class TunedHeadSize : public testing::TestWithParam<std::pair<int, int>> {};
INSTANTIATE_TEST_SUITE_P(, TunedHeadSize,
                         testing::Values(std::pair{64, 64}, std::pair{96, 96}, std::pair{128, 128}, std::pair{192, 128},
                                         std::pair{256, 256}));

TEST_P(TunedHeadSize, CompilesCleanly) {
  for (const bool causal : {false, true})
    EXPECT_TRUE(is_clean(compiled(90, bf16, GetParam().first, GetParam().second, {.causal = causal})));
}

TEST_P(TunedHeadSize, GradientsCompileCleanly) {
  const Tensor q(nullptr, bf16, {2, 4096, 8, GetParam().first}), v(nullptr, bf16, {2, 4096, 8, GetParam().second});
  for (const bool deterministic : {false, true}) {
    const AttentionOptions options{
        .causal = true, .lse = Tensor(nullptr, f32, {2, 8, 4096}), .deterministic = deterministic};
    const AttentionBackwardPlan plan({q, q, v}, v, v, q, q, v, options, {.target = 90});
    for (const KernelInfo& kernel : plan.kernels()) EXPECT_TRUE(is_clean(kernel));
  }
}

TEST(TunedVariants, CompileCleanly) {
  EXPECT_TRUE(is_clean(compiled(90, f16, 128, 128, {.causal = true, .window = {.left = 1023}})));
  EXPECT_TRUE(is_clean(compiled(90, bf16, 128, 128, {.causal = true, .softcap = 50})));
  EXPECT_TRUE(is_clean(compiled(90, bf16, 128, 128, {.causal = true, .alibi_slopes = Tensor(nullptr, f32, {8})})));
  EXPECT_TRUE(is_clean(compiled(90, bf16, 128, 128, {.bias = Tensor(nullptr, bf16, {4096, 4096})})));
  EXPECT_TRUE(is_clean(compiled(90, bf16, 128, 128,
                                {.kv_lengths = Tensor(nullptr, i32, {2}), .lse = Tensor(nullptr, f32, {2, 8, 4096})})));
}

std::vector<KernelInfo> compiled_paged(int target, const CacheSpec& spec, int queries) {
  const KVCache cache(Tensor(nullptr, u8, {64, spec.page_bytes()}), spec);
  const auto tokens = [&](int heads, int channels) {
    return Tensor(nullptr, spec.dtype, {2, queries, heads, channels});
  };
  PagedAttentionOptions options{.k = tokens(spec.kv_heads, spec.head_dim),
                                .rope = Rope{.first_channel = spec.values_in_keys ? 512 : 0}};
  if (!spec.values_in_keys) options.v = options.k;
  const PagedAttentionPlan plan(tokens(16, cache.spec().value_dim), tokens(16, spec.head_dim), cache,
                                Tensor(nullptr, i32, {2, 32}), Tensor(nullptr, i32, {2}), options, {.target = target});
  return {plan.kernels().begin(), plan.kernels().end()};
}

class TunedFormat : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(, TunedFormat, testing::Range(0, 4));

TEST_P(TunedFormat, CompilesCleanly) {
  for (const int queries : {1, 512}) {
    for (const KernelInfo& kernel :
         compiled_paged(90, {64, 4, 128, bf16, static_cast<CacheFormat>(GetParam())}, queries))
      EXPECT_TRUE(is_clean(kernel));
  }
}

TEST(TunedVariants, LatentDecodeCompilesCleanly) {
  EXPECT_TRUE(is_clean(compiled_paged(90, {64, 1, 576, bf16, {}, 512, true}, 1)[0]));
}

class Target : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(, Target, testing::Values(80, 86, 89, 100, 120));

TEST_P(Target, HasGradients) {
  for (const auto& [dtype, channels] : {std::pair{bf16, 576}, {f32, 384}}) {
    const Tensor x(nullptr, dtype, {1, 512, 2, channels});
    EXPECT_EQ(AttentionBackwardPlan({x, x, x}, x, x, x, x, x, {.lse = Tensor(nullptr, f32, {1, 2, 512})},
                                    {.target = GetParam()})
                  .engine(),
              "portable");
  }
}

TEST_P(Target, CompilesCleanly) {
  for (const int channels : {64, 128})
    EXPECT_TRUE(is_clean(compiled(GetParam(), bf16, channels, channels, {.causal = true})));
  EXPECT_TRUE(is_clean(compiled(GetParam(), f32, 64, 64, {})));
  EXPECT_TRUE(is_clean(compiled_paged(GetParam(), {64, 4, 128, bf16, CacheFormat::int4}, 1)[0]));
}

}  // namespace
}  // namespace warploom::test
