// Prefills a prompt into a 4-bit paged cache and decodes one more token, with RoPE and append fused into each call.
// The step is checked against plain attention over what the cache then holds.
#include <cmath>
#include <cstdio>
#include <warploom/warploom.hpp>

#include "random_array.hpp"

namespace wl = warploom;

int main() try {
  constexpr int kHeads = 32, kKeyHeads = 8, kChannels = 128, kPrompt = 100;
  const wl::Device device = wl::gpu_count() > 0 ? wl::gpu() : wl::cpu;
  const auto tokens = [&](int count, int heads) { return random_array({1, count, heads, kChannels}).to(device); };
  const auto integers = [&](const wl::Dims& shape, const std::vector<double>& values) {
    return wl::Array(wl::i32, shape, values, device);
  };

  const wl::CacheSpec spec{
      .page_size = 64, .kv_heads = kKeyHeads, .head_dim = kChannels, .format = wl::CacheFormat::int4};
  const wl::Array storage(wl::u8, {4, spec.page_bytes()}, device), pages = integers({1, 2}, {3, 1});
  const wl::KVCache cache(storage, spec);
  const wl::Rope rope{.base = 500'000};

  const wl::Array q = tokens(kPrompt + 1, kHeads), k = tokens(kPrompt + 1, kKeyHeads),
                  v = tokens(kPrompt + 1, kKeyHeads);
  const wl::Array out(wl::bf16, q.shape(), device);
  const wl::Array prompt_length = integers({1}, {kPrompt}), full_length = integers({1}, {kPrompt + 1});
  const auto step = [&](int begin, int end, const wl::Tensor& length) {
    wl::paged_attention(out.slice(1, begin, end), q.slice(1, begin, end), cache, pages, length,
                        {.k = k.slice(1, begin, end), .v = v.slice(1, begin, end), .rope = rope});
  };
  step(0, kPrompt, prompt_length);
  step(kPrompt, kPrompt + 1, full_length);

  const wl::Array rotated(wl::bf16, q.shape(), device), expected(wl::bf16, q.shape(), device);
  cache.gather(k, v, pages, full_length);
  wl::apply_rope(rotated, q, rope);
  wl::attention(expected, rotated, k, v, {.causal = true});
  const std::vector<double> got = out.values(), want = expected.values();
  double error = 0;
  for (std::size_t i = 0; i < got.size(); ++i) error = std::hypot(error, got[i] - want[i]);
  error /= std::sqrt(static_cast<double>(got.size()));
  std::printf("Served %d tokens from a 4-bit cache on %s; RMS error %.1e\n", kPrompt + 1, to_string(device).c_str(),
              error);
  return error < 5e-3 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
