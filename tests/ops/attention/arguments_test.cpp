// Wrong calls are refused by name, before anything is written.
#include <cmath>

#include "support/support.hpp"

namespace warploom::test {
namespace {

struct Call {
  Array out{f32, {2, 5, 4, 8}, std::vector<double>(320, 7)}, q{f32, {2, 5, 4, 8}}, k{f32, {2, 6, 2, 8}},
      v{f32, {2, 6, 2, 8}};
  Tensor out_view = out, q_view = q, k_view = k, v_view = v;
  AttentionOptions options;
};

testing::AssertionResult refused(std::string_view text, const std::function<void(Call&)>& spoil) {
  Call call;
  spoil(call);
  auto result =
      fails_with(text, [&] { attention(call.out_view, call.q_view, call.k_view, call.v_view, call.options); });
  if (call.out.values() != std::vector<double>(320, 7)) return testing::AssertionFailure() << "the output was written";
  return result;
}

/// Never read, since each call is refused.
Tensor fake(DType dtype, const Dims& shape, Device device = cpu) {
  alignas(16) static const char kByte = 0;
  return {&kByte, dtype, shape, device};
}

TEST(AttentionArguments, Tensors) {
  EXPECT_TRUE(refused("attention: k is float16 [2, 6, 2, 8] on cpu; expected float32", [](Call& c) {
    c.k_view = fake(f16, {2, 6, 2, 8});
  }));
  EXPECT_TRUE(refused("q is int32", [](Call& c) { c.q_view = fake(i32, {2, 5, 4, 8}); }));
  EXPECT_TRUE(refused("v is float32 [2, 6, 2, 8] on gpu:0; expected it on cpu", [](Call& c) {
    c.v_view = fake(f32, {2, 6, 2, 8}, gpu());
  }));
  EXPECT_TRUE(refused("with cu_seqlens_q", [](Call& c) { c.q_view = c.q.select(0, 0); }));
  EXPECT_TRUE(refused("8 channels, as q has", [](Call& c) { c.k_view = c.k.slice(3, 0, 4); }));
  EXPECT_TRUE(refused("a head count that divides q's 4", [](Call& c) { c.v_view = fake(f32, {2, 6, 3, 8}); }));
  EXPECT_TRUE(refused("a head count that divides q's 4", [](Call& c) { c.k_view = fake(f32, {2, 6, 0, 8}); }));
  EXPECT_TRUE(refused("positions of k", [](Call& c) { c.v_view = c.v.slice(1, 0, 5); }));
  EXPECT_TRUE(refused("a batch of 2", [](Call& c) { c.k_view = c.v_view = c.k.slice(0, 0, 1); }));
  EXPECT_TRUE(refused("k has a null address", [](Call& c) { c.k_view = Tensor(nullptr, f32, c.k.shape()); }));
  EXPECT_TRUE(refused("multiple of its element size",
                      [](Call& c) { c.k_view = Tensor(static_cast<char*>(c.k.data()) + 1, f32, c.k.shape()); }));
}

TEST(AttentionArguments, Limits) {
  EXPECT_TRUE(refused("1 to 576 channels", [](Call& c) { c.q_view = fake(f32, {2, 5, 4, 577}); }));
  EXPECT_TRUE(refused("at most 536869888 positions", [](Call& c) { c.k_view = fake(f32, {2, 1LL << 29, 2, 8}); }));
  EXPECT_TRUE(refused("rows over all heads", [](Call& c) { c.q_view = fake(f32, {2, 1 << 28, 4, 8}); }));
  EXPECT_TRUE(refused("float16 or float32", [](Call& c) { c.q_view = fake(f64, {2, 5, 4, 8}, gpu()); }));
}

TEST(AttentionArguments, Outputs) {
  EXPECT_TRUE(refused("out is float32 [2, 4, 4, 8] on cpu; expected shape [2, 5, 4, 8]",
                      [](Call& c) { c.out_view = c.out.slice(1, 0, 4); }));
  EXPECT_TRUE(refused("do not overlap", [](Call& c) {
    c.out_view = Tensor(c.out.data(), f32, c.out.shape(), {0, 32, 8, 1});
  }));
  EXPECT_TRUE(refused("do not overlap", [](Call& c) {
    c.out_view = Tensor(c.out.data(), f32, c.out.shape(), {160, 32, 4, 1});
  }));
  EXPECT_TRUE(refused("out overlaps q", [](Call& c) { c.q_view = c.out; }));
  EXPECT_TRUE(refused("lse overlaps out", [](Call& c) {
    c.options.lse = Tensor(c.out.slice(0, 1, 2).data(), f32, {2, 4, 5});
  }));
  EXPECT_TRUE(refused("expected shape [2, 4, 5]", [](Call& c) { c.options.lse = fake(f32, {2, 5, 4}); }));
}

TEST(AttentionArguments, Options) {
  EXPECT_TRUE(refused("scale is nan", [](Call& c) { c.options.scale = NAN; }));
  EXPECT_TRUE(refused("softcap is 0", [](Call& c) { c.options.softcap = 0; }));
  EXPECT_TRUE(refused("left side is -1", [](Call& c) { c.options.window.left = -1; }));
  EXPECT_TRUE(refused("broadcasts to [2, 4, 5, 6]", [](Call& c) { c.options.bias = fake(f32, {2, 5, 6}); }));
  EXPECT_TRUE(refused("mask is uint8 [5, 6] on cpu; expected bool", [](Call& c) {
    c.options.mask = fake(u8, {5, 6});
  }));
  EXPECT_TRUE(refused("alibi_slopes", [](Call& c) { c.options.alibi_slopes = fake(f32, {3}); }));
  EXPECT_TRUE(refused("sinks", [](Call& c) { c.options.sinks = fake(f32, {2}); }));
  EXPECT_TRUE(refused("kv_lengths is int64 [2] on cpu; expected int32",
                      [](Call& c) { c.options.kv_lengths = fake(i64, {2}); }));
  EXPECT_TRUE(refused("cu_seqlens_k is int32 [2] on cpu; expected shape [3]",
                      [](Call& c) { c.options.cu_seqlens_k = fake(i32, {2}); }));
}

TEST(AttentionArguments, InterleavedViewsOfOneBufferAreAccepted) {
  const Array all(f64, {1, 1, 2, 4, 2}, std::vector<double>{1, 1, 1, 1, 3, 4, 0, 0, 1, 1, 1, 1, 5, 6, 0, 0});
  attention(all.select(3, 3), all.select(3, 0), all.select(3, 1), all.select(3, 2));
  EXPECT_EQ(all.values(), (std::vector<double>{1, 1, 1, 1, 3, 4, 3, 4, 1, 1, 1, 1, 5, 6, 5, 6}));
}

}  // namespace
}  // namespace warploom::test
