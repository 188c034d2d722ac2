// Causal attention at Llama-3-8B's shape on the GPU, checked against the CPU. With no GPU it runs a small shape on the
// CPU and compiles the H100 kernel.
#include <cmath>
#include <cstdio>
#include <warploom/warploom.hpp>

#include "random_array.hpp"

namespace wl = warploom;

namespace {

constexpr int kHeads = 32, kKeyHeads = 8, kChannels = 128;

/// The error in the last position, which sees every key, against a separate call on the CPU.
double last_row_error(const wl::Array& out, const wl::Array& q, const wl::Array& k, const wl::Array& v) {
  const wl::Array expected(wl::bf16, {1, 1, kHeads, kChannels});
  wl::attention(expected, q.slice(1, q.size(1) - 1, q.size(1)), k, v);
  const std::vector<double> want = expected.values(), got = out.values();
  double error = 0, norm = 0;
  for (std::size_t i = 0; i < want.size(); ++i) {
    error = std::hypot(error, got[got.size() - want.size() + i] - want[i]);
    norm = std::hypot(norm, want[i]);
  }
  return error / norm;
}

}  // namespace

int main() try {
  const wl::Device device = wl::gpu_count() > 0 ? wl::gpu() : wl::cpu;
  const int length = device.is_gpu() ? 8192 : 128;
  const wl::Array host_q = random_array({1, length, kHeads, kChannels});
  const wl::Array host_k = random_array({1, length, kKeyHeads, kChannels}), host_v = random_array(host_k.shape());
  const wl::Array q = host_q.to(device), k = host_k.to(device), v = host_v.to(device), out(wl::bf16, q.shape(), device);

  wl::attention(out, q, k, v, {.causal = true});

  const double error = last_row_error(out, host_q, host_k, host_v);
  const double microseconds =
      wl::time_calls(device, 4, [&](int, wl::Stream stream) { wl::attention(out, q, k, v, {.causal = true}, stream); });
  std::printf("Ran causal attention on %s: %d tokens, %d/%d heads of %d, bfloat16.\n",
              device.is_gpu() ? wl::gpu_info(device).name.c_str() : "the CPU, since there is no GPU", length, kHeads,
              kKeyHeads, kChannels);
  std::printf("  %.0f us a call, %.3g TFLOP/s; relative error %.1e\n", microseconds,
              2e-6 * kHeads * kChannels * length * length / microseconds, error);

  if (!device.is_gpu()) {
    const wl::AttentionPlan plan(out, q, k, v, {.causal = true}, {.target = 90});
    const wl::KernelInfo& kernel = plan.kernels()[0];
    std::printf("%s the H100 kernel, without running it:\n  %s; %d bytes spilled\n",
                kernel.origin == "compiled" ? "Compiled" : "Found in the cache", plan.to_string().c_str(),
                kernel.spilled_bytes);
  }
  return error < 1e-2 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
