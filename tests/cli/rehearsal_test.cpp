#include "cli/rehearsal.hpp"

#include <set>

#include "runtime/kernel_request.hpp"
#include "support/support.hpp"

namespace warploom::test {
namespace {

std::set<std::string> keys_of(const std::function<void()>& calls) {
  std::set<std::string> keys;
  for (const KernelRequest& request : rehearsed_kernels(calls)) keys.insert(request.stem + " " + request.key());
  return keys;
}

class ModelBundle : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(, ModelBundle, testing::Values(86, 90));

TEST_P(ModelBundle, CoversALayerAsAnEngineWouldWriteIt) {
  const Device target = target_gpu(typical_gpu(GetParam()));
  const cli::Model model{.kind = "llama", .layers = {32, 8, 64, 2048, 8192}, .vocabulary = 128256};
  const std::set<std::string> bundled = keys_of([&] { cli::rehearse_model(model, 1, 600, target); });
  EXPECT_LT(bundled.size(), 150);

  const auto tensor = [&](const Dims& shape, DType type = bf16) { return Tensor(nullptr, type, shape, target); };
  const CacheSpec spec{.kv_heads = 8, .head_dim = 64};
  const KVCache cache(tensor({999, spec.page_bytes()}, u8), spec);
  const Rope rope{.base = 5e5, .scaling = RopeScaling::llama3, .factor = 32, .original_length = 8192};
  for (const auto& [batch, length] : {std::pair{1, 1}, {7, 1}, {200, 1}, {1, 577}, {3, 130}, {16, 4}}) {
    const Tensor x = tensor({batch, length, 2048}), qkv = tensor({batch, length, 48, 64}),
                 hidden = tensor({batch, length, 8192});
    for (const std::string& key : keys_of([&, batch = batch, length = length] {
           rms_norm(x, x, tensor({2048}), {}, {.eps = 1e-5});
           linear(tensor({batch, length, 3072}), x, tensor({3072, 2048}));
           paged_attention(tensor({batch, length, 32, 64}), qkv.slice(2, 0, 32), cache, tensor({batch, 100}, i32),
                           tensor({batch}, i32), {.k = qkv.slice(2, 32, 40), .v = qkv.slice(2, 40, 48), .rope = rope});
           linear(x, x, tensor({2048, 2048}), {.residual = x});
           linear(hidden, x, tensor({16384, 2048}), {.activation = Activation::silu, .gated = true});
           linear(x, hidden, tensor({2048, 8192}), {.residual = x});
           linear(tensor({batch, 128256}), tensor({batch, 2048}), tensor({128256, 2048}));
         }))
      EXPECT_TRUE(bundled.contains(key)) << key << " at " << batch << " x " << length;
  }
}

}  // namespace
}  // namespace warploom::test
