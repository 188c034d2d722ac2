#include "ops/attention/problem.hpp"

#include <algorithm>
#include <cmath>

#include "core/checker.hpp"
#include "ops/attention/arguments.cuh"
#include "runtime/tensor_map.hpp"

namespace warploom::attention_ops {
namespace {

constexpr std::int64_t kMaxRows = (std::int64_t{1} << 31) - 1;

Tensor with_batch_axis(const Tensor& tensor, int rank) { return tensor.rank() == rank ? tensor : tensor.unsqueeze(0); }

void check_rank(const Checker& check, const char* name, const Tensor& tensor, bool has_offsets,
                const char* offsets_name) {
  if (tensor.rank() != 4 && (tensor.rank() != 3 || !has_offsets)) {
    check.expected(name, tensor, "[batch, position, head, channel], or [token, head, channel] with {}", offsets_name);
  }
  if (tensor.size(-1) < 1 || tensor.size(-1) > kMaxChannels)
    check.expected(name, tensor, "1 to {} channels", kMaxChannels);
  if (tensor.size(-3) > kMaxLength) check.expected(name, tensor, "at most {} positions", kMaxLength);
}

void check_inputs(const Checker& check, const Tensor& q, const Tensor& k, const Tensor& v,
                  const AttentionOptions& options) {
  if (q.device().is_gpu()) {
    check.input("q", q, {f16, bf16, f32});
  } else {
    check.input("q", q, {f16, bf16, f32, f64});
  }
  check.input("k", k, {q.dtype()});
  check.input("v", v, {q.dtype()});
  check_rank(check, "q", q, options.cu_seqlens_q.has_value(), "cu_seqlens_q");
  check_rank(check, "k", k, options.cu_seqlens_k.has_value(), "cu_seqlens_k");
  check_rank(check, "v", v, options.cu_seqlens_k.has_value(), "cu_seqlens_k");
  if (k.size(-1) != q.size(-1)) check.expected("k", k, "{} channels, as q has", q.size(-1));
  if (v.rank() != k.rank() || v.size(0) != k.size(0) || v.size(-3) != k.size(-3)) {
    check.expected("v", v, "the batch size and positions of k, which is {}", to_string(k.shape()));
  }
  const auto check_heads = [&](const char* name, const Tensor& tensor) {
    if (tensor.size(-2) == 0 ? q.size(-2) != 0 : q.size(-2) % tensor.size(-2) != 0) {
      check.expected(name, tensor, "a head count that divides q's {}; the axes are [batch, position, head, channel]",
                     q.size(-2));
    }
  };
  check_heads("k", k);
  check_heads("v", v);
}

std::int64_t batch_size(const Checker& check, const Tensor& q, const Tensor& k, const AttentionOptions& options) {
  std::int64_t batch = q.size(0);
  if (q.rank() == 3) {
    const Tensor& offsets = *options.cu_seqlens_q;
    if (offsets.rank() != 1 || offsets.size(0) < (q.size(0) == 0 ? 1 : 2)) {
      check.expected("cu_seqlens_q", offsets, "shape [batch + 1], with at least one sequence");
    }
    batch = offsets.size(0) - 1;
  }
  if (k.rank() == 4 && k.size(0) != batch) check.expected("k", k, "a batch of {}, as q has", batch);
  // Tiles are counted in 32 bits. A packed sequence can add one that is nearly empty.
  const double rows = static_cast<double>(q.element_count()) / static_cast<double>(q.size(-1));
  if (std::max(rows, static_cast<double>(batch) * static_cast<double>(q.size(-2))) > kMaxRows || batch > kMaxLength) {
    check.expected("q", q, "at most {} rows over all heads", kMaxRows);
  }
  return batch;
}

Lengths check_lengths(const Checker& check, const Tensor& tensor, int batch, const char* lengths_name,
                      const std::optional<Tensor>& lengths, const char* offsets_name,
                      const std::optional<Tensor>& offsets) {
  if (lengths) check.input(lengths_name, *lengths, {i32}, {batch});
  if (offsets) check.input(offsets_name, *offsets, {i32}, {batch + 1});
  const int capacity = static_cast<int>(tensor.size(-3));
  return {lengths, offsets, tensor.rank() == 3, capacity, capacity};
}

/// A packed side has no length of its own, so a bias or a mask sets how long its sequences may be.
Tensor broadcast_to_scores(const Checker& check, const char* name, const Tensor& tensor, Problem& problem) {
  const auto extent = [&](Lengths& side, int axis) {
    if (!side.packed || tensor.rank() < -axis || tensor.size(axis) == 1) return std::int64_t{side.capacity};
    side.longest = static_cast<int>(std::min<std::int64_t>(side.longest, tensor.size(axis)));
    return tensor.size(axis);
  };
  return check.broadcast(name, tensor,
                         {problem.batch, problem.heads, extent(problem.queries, -2), extent(problem.keys, -1)});
}

int window_side(const Checker& check, const char* side, std::optional<std::int64_t> keys) {
  if (keys && *keys < 0)
    check.refuse("the window's {} side is {}; expected zero or more keys, or none for no limit", side, *keys);
  return static_cast<int>(std::min<std::int64_t>(keys.value_or(device::kNoLimit), device::kNoLimit));
}

void check_score_options(const Checker& check, const AttentionOptions& options, Problem& problem) {
  // Kernels hold these, their quotient and their product with log2(e) in floats.
  const auto in_range = [](double value) { return value >= 1e-18 && value <= 1e18; };
  problem.scale = options.scale.value_or(1 / std::sqrt(static_cast<double>(problem.q.size(3))));
  if (problem.scale != 0 && !in_range(std::abs(problem.scale))) {
    check.refuse("scale is {}; expected zero, or a magnitude from 1e-18 to 1e18", problem.scale);
  }
  problem.softcap = options.softcap.value_or(1);
  if (!in_range(problem.softcap))
    check.refuse("softcap is {}; expected 1e-18 to 1e18, or none for no cap", problem.softcap);

  problem.window_left = window_side(check, "left", options.window.left);
  problem.window_right = window_side(check, "right", options.window.right);
  if (options.causal) problem.window_right = 0;
  problem.top_left = options.alignment == Alignment::top_left;

  const DType type = problem.q.dtype();
  if (options.bias) {
    check.input("bias", *options.bias, {type, f32});
    problem.bias = broadcast_to_scores(check, "bias", *options.bias, problem);
  }
  if (options.mask) {
    check.input("mask", *options.mask, {boolean});
    problem.mask = broadcast_to_scores(check, "mask", *options.mask, problem);
  }
  if (options.alibi_slopes) {
    check.input("alibi_slopes", *options.alibi_slopes, {type, f32});
    problem.alibi_slopes = check.broadcast("alibi_slopes", *options.alibi_slopes, {problem.batch, problem.heads});
  }
  if (options.sinks) {
    check.input("sinks", *options.sinks, {type, f32}, {problem.heads});
    problem.sinks = options.sinks->unsqueeze(0);
  }
}

void check_outputs(const Checker& check, const Tensor& out, const Tensor& q, const AttentionOptions& options,
                   Problem& problem) {
  const AttentionShapes shapes = attention_shapes(q, problem.v);
  check.output("out", out, q.dtype(), shapes.out);
  problem.out = with_batch_axis(out, 4);
  const auto statistic = [&](const char* name, const std::optional<Tensor>& tensor, std::optional<Tensor>& checked) {
    if (!tensor) return;
    check.output(name, *tensor, shapes.statistics_type, shapes.statistics);
    checked = with_batch_axis(*tensor, 3);
  };
  statistic("lse", options.lse, problem.lse);
  statistic("row_max", options.row_max, problem.row_max);
  statistic("row_sum", options.row_sum, problem.row_sum);

  const auto given = [](const std::optional<Tensor>& tensor) { return tensor ? &*tensor : nullptr; };
  check.outputs_apart({{"out", &out},
                       {"lse", given(options.lse)},
                       {"row_max", given(options.row_max)},
                       {"row_sum", given(options.row_sum)}},
                      {{"q", &q},
                       {"k", &problem.k},
                       {"v", &problem.v},
                       {"bias", given(options.bias)},
                       {"mask", given(options.mask)},
                       {"alibi_slopes", given(options.alibi_slopes)},
                       {"sinks", given(options.sinks)}});
}

Traits traits_of(const Problem& p, const AttentionOptions& options) {
  const auto type_of = [](const std::optional<Tensor>& tensor) { return tensor ? tensor->dtype() : f32; };
  const auto all_inputs = [&](const auto& test) { return test(p.q) && test(p.k) && test(p.v); };
  return {
      .key_channels = static_cast<std::uint16_t>(p.k.size(3)),
      .value_channels = static_cast<std::uint16_t>(p.v.size(3)),
      .element = p.q.dtype(),
      .bias_type = type_of(p.bias),
      .slope_type = type_of(p.alibi_slopes),
      .sink_type = type_of(p.sinks),
      .has_bias = p.bias.has_value(),
      .has_mask = p.mask.has_value(),
      .has_softcap = options.softcap.has_value(),
      .has_alibi = p.alibi_slopes.has_value(),
      .has_sinks = p.sinks.has_value(),
      .has_statistics = p.lse || p.row_max || p.row_sum,
      .has_left_window = options.window.left.has_value(),
      .has_right_window = options.window.right || options.causal,
      .positive_scale = p.scale > 0,
      .ragged = p.queries.lengths || p.queries.offsets || p.keys.lengths || p.keys.offsets,
      .aligned_inputs = all_inputs([](const Tensor& tensor) { return has_aligned_rows(tensor, 16); }),
      .mappable_inputs = all_inputs(fits_tensor_map) && p.k.element_count() != 0,
      .chunked_output = size_of(p.out.dtype()) == 2 && p.out.size(3) % 8 == 0 && has_aligned_rows(p.out, 16),
  };
}

}  // namespace

Problem::Problem(const Tensor& out, const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options,
                 bool planning) {
  const Checker check("attention", q.device(), planning);
  check_inputs(check, q, k, v, options);
  this->q = with_batch_axis(q, 4);
  this->k = with_batch_axis(k, 4);
  this->v = with_batch_axis(v, 4);
  batch = static_cast<int>(batch_size(check, q, k, options));
  heads = static_cast<int>(q.size(-2));
  queries = check_lengths(check, q, batch, "q_lengths", options.q_lengths, "cu_seqlens_q", options.cu_seqlens_q);
  keys = check_lengths(check, k, batch, "kv_lengths", options.kv_lengths, "cu_seqlens_k", options.cu_seqlens_k);
  check_score_options(check, options, *this);
  check_outputs(check, out, q, options, *this);
  traits = traits_of(*this, options);
}

std::string Problem::describe() const {
  std::string text =
      fmt::format("{}, {}/{} channels", name_of(traits.element), traits.key_channels, traits.value_channels);
  const auto note = [&](bool present, std::string_view what, std::string_view type = "") {
    if (present) text += fmt::format(", {}{}{}", type, type.empty() ? "" : " ", what);
  };
  note(traits.has_right_window, "causal or right window");
  note(traits.has_left_window, "left window");
  note(traits.has_softcap, "soft cap");
  note(traits.has_bias, "bias", name_of(traits.bias_type));
  note(traits.has_alibi, "ALiBi", name_of(traits.slope_type));
  note(traits.has_mask, "mask");
  note(traits.has_sinks, "sinks", name_of(traits.sink_type));
  note(traits.has_statistics, "statistics");
  note(traits.ragged, "lengths on the device");
  note(!traits.positive_scale, "scale not positive");
  note(!traits.aligned_inputs, "unaligned inputs");
  note(traits.aligned_inputs && !traits.mappable_inputs, "no keys or reversed strides");
  note(!traits.chunked_output && size_of(traits.element) == 2, "unaligned output");
  return text;
}

}  // namespace warploom::attention_ops

warploom::AttentionShapes warploom::attention_shapes(const Tensor& q, const Tensor& v) {
  const Checker check("attention", q.device());
  attention_ops::check_rank(check, "q", q, true, "cu_seqlens_q");
  attention_ops::check_rank(check, "v", v, true, "cu_seqlens_k");
  AttentionShapes shapes{q.shape(), q.rank() == 3 ? Dims{q.size(1), q.size(0)} : Dims{q.size(0), q.size(2), q.size(1)},
                         q.dtype() == f64 ? f64 : f32};
  shapes.out[q.rank() - 1] = v.size(-1);
  return shapes;
}
