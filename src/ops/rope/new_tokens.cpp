#include "ops/rope/new_tokens.hpp"

#include <algorithm>
#include <numbers>
#include <numeric>

#include "core/arithmetic.hpp"
#include "plan/single_kernel.hpp"
#include "runtime/kernel_views.hpp"

namespace warploom::rope_ops {
namespace {

void set_scaling(const Checker& check, const Rope& rope, int channels, device::RopeArguments& out) {
  const auto positive = [&](const char* name, double value) {
    if (!(value > 0) || !std::isfinite(value))
      check.refuse("the rope's {} is {}; expected a positive number", name, value);
    return value;
  };
  out.log2_base = std::log2(positive("base", rope.base));
  out.magnitude =
      static_cast<float>(rope.attention_factor == 0 ? 1 : positive("attention_factor", rope.attention_factor));
  if (rope.scaling == RopeScaling::none) {
    if (rope.factor != 1) check.refuse("the rope's factor is {}, but it has no scaling to use it", rope.factor);
    return;
  }
  out.slowdown = 1 - 1 / positive("factor", rope.factor);
  if (rope.scaling == RopeScaling::linear) {
    out.ramp = 1;
    return;
  }
  out.original_length = positive("original_length", rope.original_length);
  if (rope.scaling == RopeScaling::dynamic) {
    if (rope.bases) check.refuse("the rope has both dynamic scaling and bases; expected one way to choose a base");
    out.dynamic_factor = rope.factor;
  } else if (rope.scaling == RopeScaling::llama3) {
    const double width =
        positive("high_freq_factor less its low_freq_factor", rope.high_freq_factor - rope.low_freq_factor);
    out.ramp = rope.high_freq_factor / width;
    out.ramp_per_turn = -rope.original_length / width;
  } else {
    const auto pair_with = [&](double turns) {
      return channels * std::log2(rope.original_length / (2 * std::numbers::pi * turns)) /
             (2 * positive("base's logarithm", out.log2_base));
    };
    const double fast = pair_with(positive("beta_fast", rope.beta_fast)),
                 slow = pair_with(positive("beta_slow", rope.beta_slow));
    const double low = std::max(rope.truncate ? std::floor(fast) : fast, 0.0);
    const double high = std::min(rope.truncate ? std::ceil(slow) : slow, channels - 1.0);
    out.ramp_per_pair = 1 / (high == low ? 1e-3 : high - low);
    out.ramp = -low * out.ramp_per_pair;
    if (rope.attention_factor == 0) out.magnitude = static_cast<float>(0.1 * std::log(std::max(rope.factor, 1.0)) + 1);
  }
}

}  // namespace

void check_activation_type(const Checker& check, const char* name, const Tensor& tensor) {
  if (tensor.device().is_gpu()) {
    check.input(name, tensor, {f16, bf16, f32});
  } else {
    check.input(name, tensor, {f16, bf16, f32, f64});
  }
}

void check_token_shape(const Checker& check, const char* name, const Tensor& tensor, bool may_be_packed,
                       const char* offsets_name) {
  if (tensor.rank() != 4 && (tensor.rank() != 3 || !may_be_packed)) {
    check.expected(name, tensor, "[batch, position, head, channel], or [token, head, channel] with {}", offsets_name);
  }
  if (tensor.size(-1) < 1 || tensor.size(-1) > kMaxChannels)
    check.expected(name, tensor, "1 to {} channels", kMaxChannels);
  if (std::max({tensor.size(0), tensor.size(-3), tensor.size(-2)}) > kMaxLength) {
    check.expected(name, tensor, "at most {} positions, sequences or heads", kMaxLength);
  }
}

int count_sequences(const Checker& check, const Tensor& tokens, const char* offsets_name,
                    const std::optional<Tensor>& offsets) {
  if (tokens.rank() == 4) return static_cast<int>(tokens.size(0));
  if (!offsets) return 1;
  check.input(offsets_name, *offsets, {i32});
  if (offsets->rank() != 1 || offsets->size(0) < (tokens.size(0) == 0 ? 1 : 2) || offsets->size(0) > kMaxLength) {
    check.expected(offsets_name, *offsets, "shape [batch + 1], with 1 to {} sequences", kMaxLength - 1);
  }
  return static_cast<int>(offsets->size(0) - 1);
}

device::TokenBatch token_batch(const Tensor& tokens, int sequences, const std::optional<Tensor>& offsets,
                               const std::optional<Tensor>& anchors) {
  return {.offsets = int_vector(offsets),
          .anchors = int_vector(anchors),
          .entries = tokens.rank() == 4 ? static_cast<int>(tokens.size(0)) : 1,
          .rows = static_cast<int>(tokens.size(-3)),
          .sequences = sequences,
          .capacity = INT32_MAX};
}

device::Indices per_token_indices(const Checker& check, const char* name, const Tensor& indices, const Tensor& tokens,
                                  int leading) {
  check.input(name, indices, {i32, i64});
  const std::array<std::int64_t, 3> sizes{3, tokens.size(0), tokens.size(1)};
  const Dims shape{std::span{sizes}.subspan(1 - leading, tokens.rank() - 2 + leading)};
  if (leading > 0 && indices.rank() != shape.size()) check.expected(name, indices, "shape {}", to_string(shape));
  const Tensor full = check.broadcast(name, indices, shape);
  return {{.data = full.data(),
           .batch = tokens.rank() == 4 ? full.stride(-2) : 0,
           .head = leading > 0 ? full.stride(0) : 0,
           .row = full.stride(-1)},
          full.dtype() == i64 ? 1 : 0};
}

CheckedRope::CheckedRope(const Checker& check, const Rope& rope, const Tensor& tokens, int sequences) {
  const std::int64_t available = tokens.size(-1) - rope.first_channel,
                     channels = rope.channels != 0 ? rope.channels : available;
  if (rope.first_channel < 0 || channels < 2 || channels > available || channels % 2 != 0) {
    check.refuse("the rope turns {} channels from channel {}; expected an even number within the head's {}", channels,
                 rope.first_channel, tokens.size(-1));
  }
  shape = {static_cast<device::u16>(channels), static_cast<device::u16>(rope.first_channel), rope.interleaved,
           rope.bases || rope.scaling == RopeScaling::dynamic, rope.positions.has_value()};
  set_scaling(check, rope, shape.channels, arguments);

  const bool sectioned = rope.sections != std::array{0, 0, 0};
  if (sectioned) {
    const std::int64_t pairs = std::accumulate(rope.sections.begin(), rope.sections.end(), std::int64_t{0});
    if (pairs != channels / 2 || *std::min_element(rope.sections.begin(), rope.sections.end()) < 0) {
      check.refuse("the rope's sections are {}; expected counts that add up to its {} pairs", rope.sections,
                   channels / 2);
    }
    std::copy(rope.sections.begin(), rope.sections.end(), arguments.sections);
    arguments.sections_interleaved = rope.sections_interleaved ? 1 : 0;
  }
  if (rope.positions)
    arguments.positions = per_token_indices(check, "positions", *rope.positions, tokens, sectioned ? 1 : 0);
  if (rope.bases) {
    check.input("bases", *rope.bases, {f32}, {sequences});
    arguments.bases = static_cast<const float*>(rope.bases->data());
    arguments.bases_stride = rope.bases->stride(0);
  }
}

void note_rows(device::TokenTraits& traits, const device::TokenRows& rows) {
  const bool biased = rows.bias.column != 0 || rows.bias.data != nullptr;
  traits.biased |= biased;
  traits.strided |= rows.heads != 0 && (rows.rows.column != 1 || (biased && rows.bias.column != 1));
}

KernelSource& add_rope_config(KernelSource& source, device::TokenTraits shape) {
  return source.constant("kRopeChannels", shape.channels)
      .constant("kRopeFirstChannel", shape.first_channel)
      .constant("kRopeInterleaved", shape.interleaved)
      .constant("kRopeBaseVaries", shape.base_varies)
      .constant("kRopePositioned", shape.positioned)
      .constant("kBiasedTokens", shape.biased)
      .constant("kStridedTokens", shape.strided);
}

KernelSource rotate_source(DType type, int channels, device::TokenTraits shape, bool spread) {
  KernelSource source("rope", "ops/rope/rotate_kernel.cuh");
  return add_rope_config(source, shape)
      .type("Element", type)
      .constant("kKeyChannels", channels)
      .constant("kSpreadOutliers", spread);
}

void launch_rotate(const Kernel& kernel, const device::RotateArguments& arguments, Device device, cuda::Stream stream) {
  const std::int64_t tokens = std::int64_t{arguments.tokens.entries} * arguments.tokens.rows;
  kernel.launch(
      warp_per_task(tokens * divide_up(arguments.source.heads, device::kHeadsPerTask), device, kRopeTableBytes),
      arguments, stream);
}

}  // namespace warploom::rope_ops
