// A gated MLP over 4-bit weights, beside the same over the weights that they came from.
#include <cmath>
#include <cstdio>
#include <warploom/warploom.hpp>

#include "random_array.hpp"

namespace wl = warploom;

int main() try {
  constexpr int kTokens = 4, kHidden = 512, kInner = 256;
  const wl::Device device = wl::gpu_count() > 0 ? wl::gpu() : wl::cpu;
  const wl::Array x = random_array({kTokens, kHidden}).to(device),
                  weight = random_array({2 * kInner, kHidden}).to(device);

  const wl::Factor<wl::Tensor> layout = wl::weight_layout(weight.shape(), wl::bf16, {.bits = 4, .group = 32});
  const auto allocate = [&](const wl::Tensor& like) { return wl::Array(like.dtype(), like.shape(), device); };
  const wl::Array codes = allocate(layout.data), scales = allocate(*layout.scales), zeros = allocate(*layout.zeros);
  const wl::Factor<wl::Tensor> packed(codes, layout.format, scales, zeros);
  wl::quantize_weight(packed, weight);

  const wl::Array exact(wl::bf16, {kTokens, kInner}, device), approximate = allocate(exact);
  const wl::LinearOptions swiglu{.activation = wl::Activation::silu, .gated = true};
  wl::linear(exact, x, weight, swiglu);
  wl::linear(approximate, x, packed, swiglu);

  const std::vector<double> wanted = exact.values(), got = approximate.values();
  double error = 0, norm = 0;
  for (std::size_t i = 0; i < got.size(); ++i) {
    error = std::hypot(error, got[i] - wanted[i]);
    norm = std::hypot(norm, wanted[i]);
  }
  std::printf("With 4-bit weights the result differs by %.0f%%.\n", 100 * error / norm);
  return error < 0.2 * norm ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
