// A residual add, an RMS norm and FP8 quantisation of each row, fused into one kernel for any number of rows.
#include <cmath>
#include <cstdio>
#include <warploom/warploom.hpp>

#include "random_array.hpp"

namespace wl = warploom;

int main() try {
  constexpr int kWidth = 4096;
  wl::Graph graph;
  const wl::Expr x = graph.input("x", wl::bf16, {wl::dynamic, kWidth});
  const wl::Expr sum = cast(x + graph.input("residual", wl::bf16, {wl::dynamic, kWidth}), wl::bf16);
  const auto fp8 = wl::quantize(wl::rms_norm(sum, {}, graph.scalar("eps")), {.granularity = wl::Granularity::row});
  graph.output("sum", sum);
  graph.output("codes", fp8.data);
  graph.output("scales", fp8.scales);
  const wl::GraphPlan plan = graph.compile();
  std::printf("%s", plan.explain().c_str());

  const wl::Device device = wl::gpu_count() > 0 ? wl::gpu() : wl::cpu;
  const wl::Array input = random_array({8, kWidth}).to(device), residual = random_array(input.shape()).to(device);
  const wl::Array codes(wl::e4m3, input.shape(), device), scales(wl::f32, {8, 1}, device);
  // The sum goes back into the residual.
  plan.run(
      {{"x", input}, {"residual", residual}, {"eps", 1e-6}, {"sum", residual}, {"codes", codes}, {"scales", scales}});

  const wl::Array restored(wl::f32, input.shape(), device);
  wl::dequantize(restored, {fp8.how, codes, scales});
  double norm = 0;
  for (const double value : restored.values()) norm = std::hypot(norm, value);
  const double rms = norm / std::sqrt(static_cast<double>(restored.element_count()));
  std::printf("The result's root mean square is %.3f.\n", rms);
  return std::abs(rms - 1) < 0.01 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
