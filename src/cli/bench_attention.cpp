#include "cli/bench_attention.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <random>

#include "warploom/warploom.hpp"

namespace warploom::cli {
namespace {

Array random_array(DType dtype, const Dims& shape, std::mt19937& generator) {
  Array array(dtype, shape);
  std::normal_distribution<float> normal;
  for (std::int64_t i = 0; i < array.element_count(); ++i) {
    store_element(dtype, static_cast<std::byte*>(array.data()) + i * size_of(dtype), normal(generator));
  }
  return array;
}

struct Call {
  Array out, q, k, v, slopes;
  AttentionOptions options;

  Call to(Device device) const {
    Call copy{
        Array(out.dtype(), out.shape(), device), q.to(device), k.to(device), v.to(device), slopes.to(device), options};
    if (options.alibi_slopes) copy.options.alibi_slopes = copy.slopes;
    return copy;
  }

  double bytes() const {
    return static_cast<double>(out.element_count() + q.element_count() + k.element_count() + v.element_count()) *
           size_of(q.dtype());
  }

  /// Counts only the scores that the masks keep.
  double flops() const {
    const std::int64_t queries = q.size(1), keys = k.size(1), everything = queries + keys;
    const std::int64_t left = std::min(options.window.left.value_or(everything), everything);
    const std::int64_t right = options.causal ? 0 : std::min(options.window.right.value_or(everything), everything);
    std::int64_t scores = 0;
    for (std::int64_t diagonal = keys - queries; diagonal < keys; ++diagonal) {
      scores +=
          std::max<std::int64_t>(std::min(diagonal + right + 1, keys) - std::max<std::int64_t>(diagonal - left, 0), 0);
    }
    return 2 * static_cast<double>(scores) * static_cast<double>(q.size(0) * q.size(2) * (q.size(3) + v.size(3)));
  }
};

Call make_call(const AttentionCase& spec) {
  const DType dtype = spec.dtype == "float32" ? f32 : spec.dtype == "float16" ? f16 : bf16;
  const int kv_heads = spec.kv_heads.value_or(spec.heads), keys = spec.kv_length.value_or(spec.length);
  const int value_size = spec.value_size.value_or(spec.head_size);
  const Dims out{spec.batch, spec.length, spec.heads, value_size},
      q{spec.batch, spec.length, spec.heads, spec.head_size};
  const Dims k{spec.batch, keys, kv_heads, spec.head_size}, v{spec.batch, keys, kv_heads, value_size};
  const AttentionOptions options{
      .causal = spec.causal, .window = {spec.window_left, spec.window_right}, .softcap = spec.softcap};
  // A wrong shape is refused before any memory is filled.
  const AttentionPlan checked({nullptr, dtype, out}, {nullptr, dtype, q}, {nullptr, dtype, k}, {nullptr, dtype, v},
                              options);

  std::mt19937 generator(spec.seed);
  std::vector<double> slopes(spec.heads);
  for (int head = 0; head < spec.heads; ++head) slopes[head] = std::exp2(-8.0 * (head + 1) / spec.heads);
  Call call{Array(dtype, out),
            random_array(dtype, q, generator),
            random_array(dtype, k, generator),
            random_array(dtype, v, generator),
            Array(f32, {spec.heads}, slopes),
            options};
  if (spec.alibi) call.options.alibi_slopes = call.slopes;
  return call;
}

/// The worst relative error among a sample of rows, each worked out again here from its definition.
double worst_row_error(const Call& call, const Tensor& result, int seed) {
  const auto at = [](const Tensor& tensor, const Dims& index) {
    std::int64_t offset = 0;
    for (int axis = 0; axis < index.size(); ++axis) offset += index[axis] * tensor.stride(axis);
    return load_element(tensor.dtype(), static_cast<std::byte*>(tensor.data()) + offset * size_of(tensor.dtype()));
  };
  const AttentionOptions& options = call.options;
  const std::int64_t queries = call.q.size(1), keys = call.k.size(1), depth = call.q.size(3);
  std::mt19937 generator(seed);
  double worst = 0;
  for (int sample = 0; sample < 32; ++sample) {
    const auto pick = [&](std::int64_t count) {
      return sample == 0 ? 0 : sample == 1 ? count - 1 : static_cast<std::int64_t>(generator() % count);
    };
    const std::int64_t batch = pick(call.q.size(0)), row = pick(queries), head = pick(call.q.size(2));
    const std::int64_t kv_head = head / (call.q.size(2) / call.k.size(2));
    std::vector<double> expected(call.v.size(3));
    double sum = 0;
    for (std::int64_t key = 0; key < keys; ++key) {
      const std::int64_t distance = key - (row + keys - queries);
      if (distance > (options.causal ? 0 : options.window.right.value_or(distance))) break;
      if (-distance > options.window.left.value_or(-distance)) continue;
      double score = 0;
      for (std::int64_t c = 0; c < depth; ++c)
        score += at(call.q, {batch, row, head, c}) * at(call.k, {batch, key, kv_head, c});
      score /= std::sqrt(depth);
      if (options.softcap) score = *options.softcap * std::tanh(score / *options.softcap);
      // Measured from the row's nearest key, so that a row far from every key does not underflow.
      const std::int64_t gap = std::abs(distance) - std::max<std::int64_t>(queries - keys - row, 0);
      if (options.alibi_slopes) score -= at(call.slopes, {head}) * static_cast<double>(gap);
      const double weight = std::exp(score);
      sum += weight;
      for (std::int64_t c = 0; c < call.v.size(3); ++c) expected[c] += weight * at(call.v, {batch, key, kv_head, c});
    }
    double difference = 0, norm = 0;
    for (std::int64_t c = 0; c < call.v.size(3); ++c) {
      const double want = sum == 0 ? 0 : expected[c] / sum;
      difference = std::hypot(difference, at(result, {batch, row, head, c}) - want);
      norm = std::hypot(norm, want);
    }
    // Values of unit size can cancel, and the error then stays as large as for a typical row.
    const double error = difference / std::max(norm, 1 / std::sqrt(keys));
    worst = std::isnan(error) ? INFINITY : std::max(worst, error);
  }
  return worst;
}

template <class Work>
double host_microseconds(int repeats, const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < repeats; ++i) work();
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count() / repeats;
}

/// The time at the card's measured limits, which are known for 16-bit work on the H100 SXM alone.
std::optional<double> microseconds_at_limit(const Call& call, Device device) {
  if (!device.is_gpu() || gpu_info(device).name != "NVIDIA H100 80GB HBM3" || call.q.dtype() == f32)
    return std::nullopt;
  return std::max(call.flops() / 800e6, call.bytes() / 3.17e6);
}

}  // namespace

Report bench_attention(const AttentionCase& spec) {
  const Device device = spec.cpu || (!spec.gpu && gpu_count() == 0) ? cpu : gpu(spec.gpu.value_or(0));
  const Call host = make_call(spec);
  // Enough copies that each call finds its inputs outside L2.
  const int copies =
      device.is_gpu() ? std::clamp(static_cast<int>(std::ceil(4.0 * gpu_info(device).l2_bytes / host.bytes())), 2, 64)
                      : 1;
  std::vector<Call> calls(copies);
  for (Call& call : calls) call = host.to(device);
  const Call& first = calls[0];

  const AttentionPlan plan(first.out, first.q, first.k, first.v, first.options, PlanOptions::parse(spec.engine));
  const Array workspace(u8, {static_cast<std::int64_t>(plan.workspace_size())}, device);
  const auto run = [&](int index, Stream stream) {
    const Call& call = calls[index % copies];
    plan.run(call.out, call.q, call.k, call.v, call.options, {workspace.data(), plan.workspace_size()}, stream);
  };

  Report stages;
  const auto on_cpu = [](const Tensor& tensor) { return Tensor(nullptr, tensor.dtype(), tensor.shape()); };
  stages["check arguments"] =
      host_microseconds(100, [&] { AttentionPlan(on_cpu(host.out), host.q, host.k, host.v, host.options); });
  for (const StageTime& stage : plan.stage_times()) stages[stage.stage] = stage.microseconds;
  stages["first call"] = host_microseconds(1, [&] { run(0, {}); });
  if (device.is_gpu()) stages["warm call"] = host_microseconds(20, [&] { run(0, {}); });
  const double error = worst_row_error(host, first.out.to(cpu), spec.seed);
  const double tolerance = host.q.dtype() == bf16 ? 1e-2 : host.q.dtype() == f16 ? 2e-3 : 2e-5;
  const double microseconds = time_calls(device, device.is_gpu() ? std::max(copies, 6) : 1, run);
  const std::optional<double> limit = microseconds_at_limit(host, device);

  Report report{{"device", device.is_gpu() ? gpu_info(device).name : "CPU"},
                {"q", to_string(first.q)},
                {"k", to_string(first.k)},
                {"v", to_string(first.v)},
                {"plan", plan.to_string()},
                {"kernels_from", plan.kernels().empty() ? Report() : Report(plan.kernels()[0].origin)},
                {"workspace_bytes", plan.workspace_size()},
                {"correct", error <= tolerance},
                {"worst_row_error", error},
                {"time_us", microseconds},
                {"tflop_per_s", host.flops() / microseconds / 1e6},
                {"gb_per_s", host.bytes() / microseconds / 1e3},
                {"percent_of_limit", limit ? Report(100 * *limit / microseconds) : Report()},
                {"host_time_us", stages}};
  return report;
}

}  // namespace warploom::cli
