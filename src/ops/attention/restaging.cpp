#include "ops/attention/restaging.hpp"

#include "core/arithmetic.hpp"
#include "runtime/kernel_views.hpp"

namespace warploom::attention_ops {
namespace {

using device::kScaleBlock;

constexpr int kThreads = 256;

Tensor aligned_bias(const Tensor& bias, Restager& restager) {
  const Tensor copy = restager.widen({without_repeats(bias)}, bias.dtype());
  Dims strides = copy.strides();
  if (copy.size(1) == 1) strides[1] = 0;
  return {copy.data(), copy.dtype(), bias.shape(), strides, copy.device()};
}

}  // namespace

void* Restager::take(std::size_t bytes) {
  const std::uintptr_t address = base_ + bytes_;
  bytes_ += round_up(bytes, 256);
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr): the base may be null.
}

Tensor Restager::take_rows(const Dims& shape, DType type, Device device) {
  const std::int64_t row = round_up(shape[3], 16 / size_of(type)), position = shape[2] * row,
                     batch = shape[1] * position;
  // Packed tensors rely on a batch stride of zero.
  return {take(shape[0] * batch * size_of(type)), type, shape, {shape[0] == 1 ? 0 : batch, position, row, 1}, device};
}

KernelSource Restager::clear_source() { return {"attention_clear", "ops/attention/clear_kernel.cuh"}; }

void Restager::clear(const Tensor& floats) {
  if (const Kernel* kernel = next_kernel()) {
    kernel->launch({.threads = static_cast<int>(floats.size(0))},
                   device::ClearArguments{static_cast<device::u32*>(floats.data()), floats.stride(0)}, stream_);
  }
}

KernelSource Restager::widen_source(DType from, DType to) {
  return KernelSource("attention_widen", "ops/attention/widen_kernel.cuh").type("From", from).type("To", to);
}

Tensor Restager::widen(const Coded& from, DType to) {
  const Tensor& codes = from.codes;
  const Tensor copy = take_rows(codes.shape(), to, codes.device());
  const Kernel* kernel = next_kernel();
  if (kernel == nullptr || codes.element_count() == 0) return copy;
  device::WidenArguments arguments{from.view(), by_position(copy),
                                   codes.size(0) * divide_up(codes.size(1), device::kWidenedPositions) * codes.size(2) *
                                       divide_up(codes.size(3), 8)};
  const bool is_aligned = has_aligned_rows(from.interleaved ? runs_of(codes) : codes, 8 * size_of(codes.dtype()));
  arguments.is_chunked = is_aligned && codes.size(3) % 8 == 0 && arguments.from.shifts[3] >= 3 ? 1 : 0;
  kernel->launch({static_cast<int>(divide_up(arguments.tasks, kThreads)), kThreads}, arguments, stream_);
  return copy;
}

std::vector<KernelSource> Restager::quantize_sources(const Traits& traits) {
  return {queue_source(traits), KernelSource("attention_quantize", "ops/attention/quantize_kernel.cuh")
                                    .type("Element", traits.element)
                                    .type("Code", traits.quantized_type)
                                    .constant("kKeyChannels", traits.key_channels)
                                    .constant("kValueChannels", traits.value_channels)
                                    .constant("kRagged", traits.ragged)};
}

void Restager::quantize(Problem& problem) {
  constexpr TileShape kTile{.rows = kScaleBlock};
  const Kernel *queue_kernel = next_kernel(), *kernel = next_kernel();
  const Problem by_keys = transposed(problem);
  device::QuantizeArguments arguments{};
  std::array<Tensor, 3> codes, scales;
  int blocks = 0;
  for (int which = 0; which < 3; ++which) {
    const Tensor from = problem.input(which).codes;
    const Problem& side = which == 0 ? problem : by_keys;
    const std::int64_t heads = from.size(2), positions = from.size(1);
    codes[which] = take_rows(from.shape(), problem.traits.quantized_type, from.device());
    // A query has a scale and a shift. Packed keys leave a spare scale after each sequence, which may end within a
    // block.
    const std::int64_t step = which == 0 ? 2 : 1, own = which == 0 ? 2 * positions : positions / kScaleBlock + 1,
                       per_batch = !side.queries.packed ? own
                                   : which == 0         ? 0
                                                        : 1,
                       per_head = own + per_batch * (problem.batch - 1);
    scales[which] = {
        take(heads * per_head * sizeof(float)), f32, {1, 1, heads, 1}, {per_batch, step, per_head, 1}, from.device()};
    void* queue = nullptr;
    if (problem.traits.ragged && which < 2) {
      queue = take(queue_bytes(side, kTile));
      if (kernel != nullptr) prepare_queue(*queue_kernel, side, kTile, queue, stream_, true);
    }
    arguments.sides[which] = {by_position(from),
                              by_position(codes[which]),
                              by_position(scales[which]),
                              which < 2 ? static_cast<device::WorkQueue*>(queue) : arguments.sides[1].queue,
                              static_cast<int>(heads),
                              static_cast<int>(positions),
                              static_cast<int>(tile_count(side, kTile) / side.heads * heads)};
    blocks += arguments.sides[which].blocks;
  }
  const int shared_bytes =
      32 * round_up<int>(std::max(problem.traits.key_channels, problem.traits.value_channels), 64) + 32;
  if (kernel != nullptr) kernel->launch({blocks, kThreads, shared_bytes}, arguments, stream_);
  problem.replace_inputs(codes);
  std::ranges::copy(scales, problem.scales.begin());
}

Traits widened(Traits traits) {
  traits.element = bf16;
  traits.scaling = device::kUnscaled;
  traits.interleaved = traits.tokens.strided = false;
  traits.aligned = traits.aligned_queries = traits.mappable_queries = true;
  traits.mappable_keys = traits.has_keys;
  return traits;
}

Traits ForwardSteps::after(Traits traits) const {
  if (widens) traits = widened(traits);
  if (quantizes) traits.element = traits.quantized_type, traits.scaling = device::kByBlock;
  if (aligns_bias) traits.stageable = device::kStagedBias;
  return traits;
}

std::unique_ptr<Launcher> ForwardSteps::before(std::unique_ptr<Launcher> forward, const Traits& traits) const {
  std::vector<KernelSource> sources;
  if (traits.has_amax) sources.push_back(Restager::clear_source());
  if (aligns_bias) sources.push_back(Restager::widen_source(traits.bias_type, traits.bias_type));
  if (widens) sources.insert(sources.end(), 3, Restager::widen_source(traits.element, bf16));
  if (quantizes) std::ranges::copy(Restager::quantize_sources(traits), std::back_inserter(sources));
  if (sources.empty()) return with_token_steps(std::move(forward), traits);

  const auto restage = [steps = *this](Problem problem, Restager& restager) {
    if (problem.amax) restager.clear(*problem.amax);
    // Nothing else is left to write.
    if (problem.out.element_count() == 0) problem.amax.reset();
    if (problem.empty()) return problem;
    if (steps.aligns_bias) problem.bias = aligned_bias(*problem.bias, restager);
    const auto wide = [&](int which) { return restager.widen(problem.input(which), bf16); };
    if (steps.widens) problem.replace_inputs({wide(0), wide(1), wide(2)});
    if (steps.quantizes) restager.quantize(problem);
    problem.traits = steps.after(problem.traits);
    return problem;
  };
  return std::make_unique<RestagedLauncher<Problem>>(std::move(forward), std::move(sources), restage);
}

}  // namespace warploom::attention_ops
