#include "ops/attention/problem.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/arithmetic.hpp"
#include "ops/attention/arguments.cuh"
#include "ops/attention/short_tiles.hpp"
#include "runtime/kernel_views.hpp"
#include "runtime/tensor_map.hpp"

namespace warploom::attention_ops {
namespace {

constexpr std::int64_t kMaxRows = (std::int64_t{1} << 31) - 1;

void check_keys(const Checker& check, const Tensor& q, const Tensor& k, const Tensor& v, int batch,
                const AttentionOptions& options) {
  check.input("k", k, {q.dtype()});
  check.input("v", v, {q.dtype()});
  rope_ops::check_token_shape(check, "k", k, options.cu_seqlens_k.has_value(), "cu_seqlens_k");
  rope_ops::check_token_shape(check, "v", v, options.cu_seqlens_k.has_value(), "cu_seqlens_k");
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
  if (k.rank() == 4 && k.size(0) != batch) check.expected("k", k, "a batch of {}, as q has", batch);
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
Tensor broadcast_to_scores(const Checker& check, const char* name, const Tensor& tensor, Problem& problem,
                           int block = 1) {
  const auto extent = [&](Lengths& side, int axis) {
    if (!side.packed || tensor.rank() < -axis || tensor.size(axis) == 1)
      return divide_up<std::int64_t>(side.capacity, block);
    side.longest = static_cast<int>(std::min<std::int64_t>(side.longest, tensor.size(axis) * block));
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

  const auto check_type = [&](const char* name, const Tensor& tensor) {
    if (!is_code(problem.q.dtype())) return check.input(name, tensor, {problem.q.dtype(), f32});
    check.input(name, tensor, {f16, bf16, f32, tensor.device().is_gpu() ? f32 : f64});
  };
  if (options.bias) {
    check_type("bias", *options.bias);
    problem.bias = broadcast_to_scores(check, "bias", *options.bias, problem);
  }
  if (options.mask) {
    check.input("mask", *options.mask, {boolean});
    problem.mask = broadcast_to_scores(check, "mask", *options.mask, problem);
  }
  if (options.alibi_slopes) {
    check_type("alibi_slopes", *options.alibi_slopes);
    problem.alibi_slopes = check.broadcast("alibi_slopes", *options.alibi_slopes, {problem.batch, problem.heads});
  }
  if (options.sinks) {
    check_type("sinks", *options.sinks);
    check.input("sinks", *options.sinks, {options.sinks->dtype()}, {problem.heads});
    problem.sinks = options.sinks->unsqueeze(0);
  }
}

void check_rules(const Checker& check, const AttentionOptions& options, Problem& problem) {
  if (options.score_mod) add_tables(check, "score_mod", *options.score_mod, problem.tables);
  if (options.mask_mod) add_tables(check, "mask_mod", *options.mask_mod, problem.tables);
  if (!options.block_mask) return;
  check.input("block_mask", *options.block_mask, {u8, boolean});
  problem.block_mask = broadcast_to_scores(check, "block_mask", *options.block_mask, problem, kMaskBlock);
}

void check_dropout(const Checker& check, const AttentionOptions& options, Problem& problem) {
  problem.dropout = options.dropout;
  if (!(options.dropout >= 0 && options.dropout <= 1)) check.refuse("dropout is {}; expected 0 to 1", options.dropout);
  if (options.dropout_mask) {
    if (options.dropout_seed) check.refuse("dropout_seed and dropout_mask are both given; expected one of them");
    check.input("dropout_mask", *options.dropout_mask, {boolean});
    problem.dropout_mask = broadcast_to_scores(check, "dropout_mask", *options.dropout_mask, problem);
    problem.traits.dropout = device::kGiven;
  } else if (options.dropout > 0) {
    if (!options.dropout_seed)
      check.refuse("dropout is {}; expected a dropout_seed or a dropout_mask with it", options.dropout);
    check.input("dropout_seed", *options.dropout_seed, {i32, i64});
    if (options.dropout_seed->element_count() != 1)
      check.expected("dropout_seed", *options.dropout_seed, "one element");
    problem.dropout_seed = {{options.dropout_seed->data()}, options.dropout_seed->dtype() == i64 ? 1 : 0};
    problem.traits.dropout = device::kDrawn;
  }
}

void check_outputs(const Checker& check, const Tensor& out, const Tensor& q, const AttentionOptions& options,
                   Problem& problem) {
  const AttentionShapes shapes = result_shapes(q, problem.traits.value_channels);
  check_result_type(check, "out", out, q.dtype());
  check.output("out", out, out.dtype(), shapes.out);
  problem.out_scale = check_floats(check, "out_scale", options.out_scale, 1);
  problem.amax = check_floats(check, "amax", options.amax, 2);
  if (options.amax) check.output("amax", *options.amax, options.amax->dtype(), {2});
  problem.out = with_rank(out, 4);
  const auto statistic = [&](const char* name, const std::optional<Tensor>& tensor, std::optional<Tensor>& checked) {
    if (!tensor) return;
    check.output(name, *tensor, statistic_type(q, *tensor), shapes.statistics);
    checked = with_rank(*tensor, 3);
  };
  statistic("lse", options.lse, problem.lse);
  statistic("row_max", options.row_max, problem.row_max);
  statistic("row_sum", options.row_sum, problem.row_sum);

  check.outputs_apart({{"out", &out},
                       {"lse", given(options.lse)},
                       {"row_max", given(options.row_max)},
                       {"row_sum", given(options.row_sum)},
                       {"amax", given(options.amax)}},
                      {{"q", &q},
                       {"q_scales", given(options.q_scales)},
                       {"k_scales", given(options.k_scales)},
                       {"v_scales", given(options.v_scales)},
                       {"out_scale", given(options.out_scale)},
                       {"k", &problem.k},
                       {"v", &problem.v},
                       {"bias", given(options.bias)},
                       {"mask", given(options.mask)},
                       {"alibi_slopes", given(options.alibi_slopes)},
                       {"sinks", given(options.sinks)},
                       {"block_mask", given(options.block_mask)},
                       {"dropout_mask", given(options.dropout_mask)}});
  for (const Tensor& table : problem.tables) check.outputs_apart({{"out", &out}}, {{"a rule's tensor", &table}});
}

void set_traits(Traits& traits, const Problem& p, const AttentionOptions& options) {
  const auto type_of = [](const std::optional<Tensor>& tensor) { return tensor ? tensor->dtype() : f32; };
  traits.bias_type = type_of(p.bias);
  traits.slope_type = type_of(p.alibi_slopes);
  traits.sink_type = type_of(p.sinks);
  traits.has_bias = p.bias.has_value();
  traits.has_mask = p.mask.has_value();
  traits.has_softcap = options.softcap.has_value();
  traits.has_alibi = p.alibi_slopes.has_value();
  traits.has_sinks = p.sinks.has_value();
  traits.has_statistics = p.lse || p.row_max || p.row_sum;
  traits.has_left_window = options.window.left.has_value();
  traits.has_right_window = options.window.right || options.causal;
  traits.positive_scale = p.scale > 0;
  traits.ragged_queries = p.queries.lengths || p.queries.offsets;
  traits.ragged = traits.ragged_queries || p.keys.lengths || p.keys.offsets;
  traits.mappable_queries = traits.transforms_queries || fits_tensor_map(p.q);
  traits.aligned_queries = traits.mappable_queries || has_aligned_rows(p.q, 16);
  traits.chunked_output = is_chunked(p.out);
  traits.equal_groups = p.k.size(2) == p.v.size(2);
  traits.batch_invariant = options.batch_invariant;
  const auto is_worth_staging = [](const std::optional<Tensor>& x) {
    return x && size_of(x->dtype()) <= 2 && x->element_count() != 0 && x->stride(2) != 0 && x->size(2) > kFewQueries;
  };
  const auto is_stageable = [&](const std::optional<Tensor>& x) {
    return is_worth_staging(x) && fits_tensor_map(without_repeats(*x));
  };
  traits.unaligned_bias =
      is_worth_staging(p.bias) && !is_stageable(p.bias) && p.bias->stride(0) == 0 && p.bias->stride(3) != 0;
  traits.out_type = p.out.dtype();
  traits.has_amax = p.amax.has_value();
  traits.encodes = p.out_scale || p.amax;
  traits.has_keys = p.k.element_count() != 0 && p.v.element_count() != 0;
  traits.mappable_keys = fits_tensor_map(p.k) && fits_tensor_map(p.v) && traits.has_keys;
  traits.stageable = is_stageable(p.bias)   ? device::kStagedBias
                     : is_stageable(p.mask) ? device::kStagedMask
                                            : device::kStagedNothing;
  traits.has_block_mask = p.block_mask.has_value();
  traits.score_mod = RuleId(options.score_mod);
  traits.mask_mod = RuleId(options.mask_mod);
}

}  // namespace

Problem::Problem(const Tensor& out, const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options,
                 bool planning, const char* operation) {
  const Checker check(operation, q.device(), planning);
  check_queries(check, q, options);
  check_keys(check, q, k, v, batch, options);
  replace_inputs({this->q, with_rank(k, 4), with_rank(v, 4)});
  check_codes(check, {&q, &k, &v}, options);
  keys = check_lengths(check, k, batch, "kv_lengths", options.kv_lengths, "cu_seqlens_k", options.cu_seqlens_k);
  traits.key_channels = static_cast<std::uint16_t>(k.size(-1));
  traits.value_channels = static_cast<std::uint16_t>(v.size(-1));
  traits.element = q.dtype();
  traits.tokens.strided = q.stride(-1) != 1;
  traits.aligned = has_aligned_rows(k, 16) && has_aligned_rows(v, 16);
  check_options(check, out, q, options);
}

void Problem::replace_inputs(const std::array<Tensor, 3>& inputs) {
  q = inputs[0], k = inputs[1], v = inputs[2];
  pools.keys.rows = by_position(k);
  pools.values.rows = by_position(v);
  for (std::optional<Tensor>& own : scales) own.reset();
}

void Problem::interleave(std::int64_t input_stride, std::int64_t output_stride) {
  for (Tensor* x : {&q, &k, &v, &out})
    *x = {x->data(),
          x->dtype(),
          x->shape(),
          {0, device::kInterleavedRun, 0, x == &out ? output_stride : input_stride},
          x->device()};
  pools.keys.rows = by_position(k);
  pools.values.rows = by_position(v);
  traits.interleaved = traits.interleaved_output = true;
  traits.aligned &= input_stride % 16 == 0 && traits.key_channels % 16 == 0;
  traits.chunked_output &= output_stride % 16 == 0;
  traits.mappable_queries &= input_stride % 16 == 0 && traits.key_channels % device::kInterleavedRun == 0;
}

void Problem::check_codes(const Checker& check, const std::array<const Tensor*, 3>& inputs,
                          const AttentionOptions& options) {
  if (options.quantize) {
    if (*options.quantize != i8 && *options.quantize != e4m3)
      check.refuse("quantize is {}; expected int8 or float8_e4m3fn", name_of(*options.quantize));
    if (is_code(q.dtype())) check.expected("q", *inputs[0], "values to quantise, not codes");
    if (size_of(q.dtype()) == 2) traits.quantized_type = *options.quantize;
  }
  tiled_scales = options.tiled_scales;
  scales[0] = check_scales(check, "q_scales", options.q_scales, *inputs[0], tiled_scales);
  scales[1] = check_scales(check, "k_scales", options.k_scales, *inputs[1], tiled_scales);
  scales[2] = check_scales(check, "v_scales", options.v_scales, *inputs[2], tiled_scales);
  if (!is_code(q.dtype())) return;
  const bool by_head = input(0).is_scaled_by_head() && input(1).is_scaled_by_head() && input(2).is_scaled_by_head();
  traits.scaling = by_head ? device::kByHead : device::kFinely;
}

void Problem::check_queries(const Checker& check, const Tensor& given, const AttentionOptions& options) {
  check.input("q", given, {i8, e4m3, e5m2, f16, bf16, f32, given.device().is_gpu() ? f32 : f64});
  rope_ops::check_token_shape(check, "q", given, options.cu_seqlens_q.has_value(), "cu_seqlens_q");
  q = with_rank(given, 4);
  batch = rope_ops::count_sequences(check, given, "cu_seqlens_q", options.cu_seqlens_q);
  heads = static_cast<int>(q.size(2));
  // Tiles are counted in 32 bits. A packed sequence can add one that is nearly empty.
  if (std::max(q.element_count() / q.size(3), std::int64_t{batch} * heads) > kMaxRows)
    check.expected("q", given, "at most {} rows over all heads", kMaxRows);
  queries = check_lengths(check, given, batch, "q_lengths", options.q_lengths, "cu_seqlens_q", options.cu_seqlens_q);
}

void Problem::check_options(const Checker& check, const Tensor& given_out, const Tensor& given_q,
                            const AttentionOptions& options) {
  check_score_options(check, options, *this);
  check_rules(check, options, *this);
  check_dropout(check, options, *this);
  check_outputs(check, given_out, given_q, options, *this);
  set_traits(traits, *this, options);
}

std::optional<TuningSizes> Problem::tuning_sizes() const {
  if (traits.batch_invariant) return std::nullopt;
  const auto rounded = [](int size) { return std::bit_ceil<std::uint64_t>(size); };
  return TuningSizes{
      q.size(0) * q.size(1),
      {heads, k.size(2), static_cast<std::int64_t>(rounded(batch)), static_cast<std::int64_t>(rounded(keys.longest))}};
}

std::vector<Tensor> Problem::results() const {
  std::vector<Tensor> all{out};
  if (traits.interleaved_output) all = {runs_of(out)};
  for (const std::optional<Tensor>& statistic : {lse, row_max, row_sum}) {
    if (statistic) all.push_back(*statistic);
  }
  return all;
}

int Problem::size_class(const GpuInfo& gpu) const {
  if (queries.capacity <= kFewQueries) return kShort;
  if (!queries.lengths && !queries.offsets) return forward_size_class(*this, gpu);
  // Which kernel a sequence meets may then depend on its own length alone.
  if (traits.batch_invariant) return kMixed;
  if (queries.packed && queries.capacity <= 2 * batch) return kShort;
  // With no more keys than queries, the short sequences are too little work for two more launches.
  const auto total = [&](const Lengths& side) { return side.capacity * std::int64_t{side.packed ? 1 : batch}; };
  return total(keys) > 2 * total(queries) ? kMixed : forward_size_class(*this, gpu);
}

bool is_chunked(const Tensor& rows) {
  return size_of(rows.dtype()) <= 2 && rows.size(3) * size_of(rows.dtype()) % 16 == 0 && has_aligned_rows(rows, 16);
}

Tensor runs_of(const Tensor& interleaved) {
  constexpr int kRun = device::kInterleavedRun;
  return {interleaved.data(),
          interleaved.dtype(),
          {1, interleaved.size(1), interleaved.size(2) * interleaved.size(3) / kRun, kRun},
          {0, kRun, interleaved.stride(3), 1},
          interleaved.device()};
}

void add_tables(const Checker& check, const char* name, const Rule& rule, std::vector<Tensor>& tables) {
  for (const Tensor& table : rule.tensors()) {
    check.input(name, table, {boolean, u8, i8, i32, i64, f16, bf16, f32, table.device().is_gpu() ? f32 : f64});
    if (table.element_count() == 0 ||
        std::ranges::any_of(table.shape(), [](std::int64_t size) { return size > INT32_MAX; }))
      check.expected(name, table, "it to look up tensors with 1 to 2^31 - 1 places along each axis");
    tables.push_back(table);
  }
  if (std::ssize(tables) > device::kMostTables)
    check.refuse("the rules look up {} tensors; the limit is {}", tables.size(), device::kMostTables);
}

AttentionShapes result_shapes(const Tensor& q, std::int64_t value_channels) {
  AttentionShapes shapes{q.shape(), q.rank() == 3 ? Dims{q.size(1), q.size(0)} : Dims{q.size(0), q.size(2), q.size(1)},
                         q.dtype() == f64 ? f64 : f32};
  shapes.out[q.rank() - 1] = value_channels;
  return shapes;
}

DType statistic_type(const Tensor& q, const Tensor& statistic) {
  return q.dtype() == f64 || (is_code(q.dtype()) && !q.device().is_gpu() && statistic.dtype() == f64) ? f64 : f32;
}

std::string Problem::describe() const {
  std::string text = cache_ops::describe(traits);
  const auto note = [&](bool present, std::string_view what, std::string_view type = "") {
    if (present) text += fmt::format(", {}{}{}", type, type.empty() ? "" : " ", what);
  };
  note(traits.has_right_window, "causal or right window");
  note(traits.has_left_window, "left window");
  note(traits.has_softcap, "soft cap");
  note(traits.has_bias, "bias", name_of(traits.bias_type));
  note(traits.has_alibi, "ALiBi", name_of(traits.slope_type));
  note(traits.has_mask, "mask");
  if (traits.score_mod) note(true, traits.score_mod->key, "score_mod");
  if (traits.mask_mod) note(true, traits.mask_mod->key, "mask_mod");
  note(traits.stageable != device::kStagedNothing, "aligned rows of scores");
  note(traits.has_block_mask, "block mask");
  note(traits.dropout != device::kNoDropout, traits.dropout == device::kDrawn ? "dropout" : "dropout mask");
  note(traits.has_sinks, "sinks", name_of(traits.sink_type));
  note(traits.has_statistics, "statistics");
  note(traits.ragged, traits.ragged_queries ? "query lengths on the device" : "lengths on the device");
  note(traits.tokens.strided || traits.tokens.biased, "strided or biased tokens");
  note(!traits.positive_scale, "scale not positive");
  note(traits.appends, "append");
  note(traits.tokens.channels != 0, "rope");
  note(traits.transforms_queries, "steps on q");
  note(traits.batch_invariant, "batch invariant");
  note(!traits.equal_groups, "unequal head counts in k and v");
  const bool aligned = traits.aligned && traits.aligned_queries;
  note(!aligned, "unaligned inputs");
  note(aligned && !(traits.mappable_queries && traits.mappable_keys), "no keys or reversed strides");
  note(!traits.chunked_output && size_of(traits.out_type) <= 2, "unaligned output");
  note(traits.unaligned_bias, "unaligned bias");
  note(traits.out_type != traits.element, "output", name_of(traits.out_type));
  note(traits.quantized_type != boolean, "inside", name_of(traits.quantized_type));
  note(traits.scaling == device::kFinely, "scales within heads");
  note(traits.interleaved, "interleaved");
  note(traits.encodes, traits.has_amax ? "amax" : "output scale");
  return text;
}

}  // namespace warploom::attention_ops
