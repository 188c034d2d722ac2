// A little of each family. `make test` runs these on every architecture that the simulator can pose as.
#include "ops/attention/backward_call.hpp"
#include "ops/kv_cache/paged_scenario.hpp"
#include "ops/matmul/product_check.hpp"

namespace warploom::test {
namespace {

TEST(EveryGpu, Prefill) {
  EXPECT_TRUE(is_right({.dtype = f16,
                        .queries = 70,
                        .keys = 100,
                        .heads = 1,
                        .channels = 128,
                        .options = {.causal = true, .softcap = 20}},
                       ""));
  EXPECT_TRUE(is_right({.dtype = i8, .queries = 20, .keys = 150, .heads = 1, .result_type = i8}, ""));
}

TEST(EveryGpu, Gradients) {
  EXPECT_TRUE(
      has_right_gradients({.queries = 40, .keys = 70, .heads = 1, .channels = 32, .options = {.window = {30, 9}}}, ""));
}

TEST(EveryGpu, Decode) {
  for (const CacheFormat format : {CacheFormat::plain, CacheFormat::int8, CacheFormat::int4})
    EXPECT_TRUE(is_right({.spec = {16, 1, 128, f16, format}, .lengths = {1, 300}, .options = {.rope = Rope{}}}));
}

TEST(EveryGpu, Products) {
  const FactorCase half{f16}, int8{i8}, fp8{e4m3}, int4{u8, {Packing::uint4, 1, 128}, f16, true};
  EXPECT_TRUE(
      product_matches({.rows = 130, .columns = 40, .depth = 72, .a = half, .b = {.dtype = f16, .transposed = true}}));
  EXPECT_TRUE(product_matches({.a = int8, .b = int8}));
  EXPECT_TRUE(product_matches({.a = fp8, .b = fp8, .tolerance = 0x1p-10}));
  EXPECT_TRUE(product_matches({.rows = 3, .depth = 256, .a = half, .b = int4, .tolerance = 0x1p-11}));
}

TEST(EveryGpu, Rows) {
  Graph graph;
  const Expr x = graph.input("x", bf16, {dynamic, 256});
  graph.output("y", softmax(gelu(layer_norm(x, {}, {}))));
  EXPECT_TRUE(matches_reference(lazily(graph), {.tensors = {{"x", {{9, 256}}}}, .tolerance = 1e-3}));
}

}  // namespace
}  // namespace warploom::test
