#include "ops/attention/scenario.hpp"

#include <cmath>
#include <numeric>

namespace warploom::test {

double Scenario::coarseness() const {
  const DType inner = options.quantize.value_or(dtype), out = out_type();
  const double inside = size_of(inner) > 1 ? 0 : (inner == i8 ? 0x1p-5 : 0x1p-4) * (options.quantize ? 3 : 1);
  return inside + (out == e5m2 ? 0x1p-3 : size_of(out) == 1 ? 0x1p-4 : 0);
}

void AttentionCall::add_scales(const char* name, const Dims& shape, DType codes, Random& random) {
  const auto scale = [&](const Dims& /*index*/) { return random.between(50, 125) / (100 * code_spread(codes)); };
  buffers.emplace(name, Buffer(scenario.scale_type, shape, scale));
}

AttentionCall::AttentionCall(const Scenario& scenario) : scenario(scenario) {
  const Scenario& s = scenario;
  Random random(s.seed);
  const Buffer::Filler normal = [&](const Dims& /*index*/) { return random.normal(); };
  const int key_heads = s.key_heads != 0 ? s.key_heads : s.heads,
            value_heads = s.value_heads != 0 ? s.value_heads : key_heads;
  const int value_channels = s.value_channels != 0 ? s.value_channels : s.channels;

  const auto add = [&](const char* name, bool is_key, int heads, int channels, const Buffer::Filler& values,
                       Layout layout) {
    const std::vector<int>& lengths = is_key ? s.key_lengths : s.query_lengths;
    const bool packed = is_key ? s.packed_keys : s.packed_queries;
    const int total = std::accumulate(lengths.begin(), lengths.end(), 0);
    const Buffer::Filler poisoned = [&](const Dims& index) {
      const bool real = lengths.empty() || (packed ? index[0] < total : index[1] < lengths[index[0]]);
      return real ? values(index) * code_spread(s.dtype) : NAN;
    };
    if (packed) layout.order.clear();
    const Dims shape = packed ? Dims{total + s.spare_tokens, heads, channels}
                              : Dims{s.batch, is_key ? s.keys : s.queries, heads, channels};
    buffers.emplace(name, values ? Buffer(s.dtype, shape, poisoned, layout) : Buffer(s.out_type(), shape, {}, layout));
    return shape;
  };
  const Dims q = add("q", false, s.heads, s.channels, s.q_values ? s.q_values : normal, s.input_layout);
  add("k", true, key_heads, s.channels, s.k_values ? s.k_values : normal, s.input_layout);
  add("v", true, value_heads, value_channels, normal, s.input_layout);
  add("out", false, s.heads, value_channels, {}, s.output_layout);
  add_side("q_lengths", "cu_seqlens_q", s.query_lengths, s.packed_queries);
  add_side("kv_lengths", "cu_seqlens_k", s.key_lengths, s.packed_keys);

  for (int i = 0; const char* name : {"q_scales", "k_scales", "v_scales"}) {
    if (s.has_codes()) add_scales(name, s.scales[i++], s.dtype, random);
  }
  if (size_of(s.out_type()) == 1)
    buffers.emplace("out_scale", Buffer(f32, {}, [](const Dims& /*index*/) { return 0.021; }));
  if (s.amax) buffers.emplace("amax", Buffer(f32, {2}, {}, {.offset = 3}));

  const Buffer::Filler mostly_true = [&](const Dims& /*index*/) { return random.chance(0.7) ? 1 : 0; };
  if (s.bias)
    buffers.emplace("bias", Buffer(s.float32_bias  ? f32
                                   : s.has_codes() ? bf16
                                                   : s.dtype,
                                   *s.bias, s.bias_values ? s.bias_values : normal, s.score_layout));
  if (s.mask)
    buffers.emplace("mask", Buffer(boolean, *s.mask, s.mask_values ? s.mask_values : mostly_true, s.score_layout));
  if (s.dropout_mask) {
    buffers.emplace("dropout_mask", Buffer(boolean, *s.dropout_mask, mostly_true, s.score_layout));
  } else if (s.options.dropout > 0) {
    buffers.emplace("dropout_seed", Buffer(i64, {1}, [&](const Dims& /*index*/) { return 0x1p40 * s.seed + 12345; }));
  }
  if (s.block_mask)
    buffers.emplace("block_mask",
                    Buffer(u8, *s.block_mask, [&](const Dims& /*index*/) { return random.between(0, 2); }));
  for (const Scenario::Table& table : s.tables)
    tables.emplace_back(table.dtype, table.shape, table.values ? table.values : normal);
  if (s.alibi)
    buffers.emplace("alibi_slopes", Buffer(f32, {s.heads}, [](const Dims& at) { return std::exp2(-3 - at[0] % 6); }));
  if (s.sinks)
    buffers.emplace("sinks", Buffer(f32, {s.heads}, [&](const Dims& /*index*/) { return 2 + 2 * random.normal(); }));
  if (!s.statistics) return;
  for (const char* name : {"lse", "row_max", "row_sum"}) {
    buffers.emplace(name, Buffer(f32, s.packed_queries ? Dims{s.heads, q[0]} : Dims{s.batch, s.heads, s.queries}, {},
                                 {.offset = 8}));
  }
}

void AttentionCall::add_side(const char* lengths_name, const char* offsets_name, const std::vector<int>& lengths,
                             bool packed) {
  if (lengths.empty()) return;
  std::vector<int> offsets(lengths.size() + 1);
  std::partial_sum(lengths.begin(), lengths.end(), offsets.begin() + 1);
  set_indices(packed ? offsets_name : lengths_name, packed ? offsets : lengths);
}

void AttentionCall::set_indices(const char* name, const std::vector<int>& values) {
  buffers.insert_or_assign(name, Buffer(i32, {std::ssize(values)}, [&](const Dims& at) { return values[at[0]]; }));
}

AttentionOptions AttentionCall::options(Side side) {
  AttentionOptions all = scenario.options;
  for (const auto& [name, option] : std::map<const char*, std::optional<Tensor>*>{{"bias", &all.bias},
                                                                                  {"mask", &all.mask},
                                                                                  {"block_mask", &all.block_mask},
                                                                                  {"dropout_seed", &all.dropout_seed},
                                                                                  {"dropout_mask", &all.dropout_mask},
                                                                                  {"alibi_slopes", &all.alibi_slopes},
                                                                                  {"sinks", &all.sinks},
                                                                                  {"q_lengths", &all.q_lengths},
                                                                                  {"kv_lengths", &all.kv_lengths},
                                                                                  {"cu_seqlens_q", &all.cu_seqlens_q},
                                                                                  {"cu_seqlens_k", &all.cu_seqlens_k},
                                                                                  {"q_scales", &all.q_scales},
                                                                                  {"k_scales", &all.k_scales},
                                                                                  {"v_scales", &all.v_scales},
                                                                                  {"out_scale", &all.out_scale},
                                                                                  {"amax", &all.amax},
                                                                                  {"lse", &all.lse},
                                                                                  {"row_max", &all.row_max},
                                                                                  {"row_sum", &all.row_sum}}) {
    if (buffers.contains(name)) *option = tensor(name, side);
  }
  std::vector<Tensor> views;
  views.reserve(tables.size());
  for (Buffer& table : tables) views.push_back(table.on(side));
  if (scenario.rules) scenario.rules(all, views);
  return all;
}

void AttentionCall::run(const std::string& engine, Stream stream) {
  const Tensor out = tensor("out"), q = tensor("q"), k = tensor("k"), v = tensor("v");
  const AttentionOptions all = options(Side::device);
  if (engine.empty()) return attention(out, q, k, v, all, stream);
  const AttentionPlan plan(out, q, k, v, all, PlanOptions::parse(engine));
  Buffer workspace(u8, {static_cast<std::int64_t>(plan.workspace_size())});
  plan.run(out, q, k, v, all, {workspace.on(Side::device).data(), plan.workspace_size()}, stream);
  synchronize(gpu(), stream);
}

testing::AssertionResult AttentionCall::matches_reference() {
  const Side exact = Side::exact;
  attention(tensor("out", exact), tensor("q", exact), tensor("k", exact), tensor("v", exact), options(exact));
  // Two units in the last place for the 16-bit types: the weights are rounded, and then the result.
  const double coarseness = scenario.coarseness(), tolerance = (scenario.dtype == bf16  ? 0x1p-7
                                                                : scenario.dtype == f16 ? 0x1p-10
                                                                                        : 1e-5) +
                                                               coarseness;
  // Codes that are widened to bfloat16 are rounded once more.
  const double of_statistics = scenario.options.quantize ? 2 * coarseness : scenario.has_codes() ? 0x1p-5 : 2e-4;
  for (const std::string name : {"out", "lse", "row_max", "row_sum", "amax"}) {
    if (!buffers.contains(name)) continue;
    Buffer& buffer = buffers.at(name);
    const std::vector<double> got = buffer.values(Side::device), want = buffer.values(exact);
    auto result = name == "out"    ? rows_match(got, want, tensor("out").size(-1), tolerance,
                                             buffers.contains("out_scale") ? 50 : 0.5)
                  : name == "amax" ? rows_match(got, want, 1, tolerance, 0)
                                   : rows_match(got, want, 1, of_statistics, 1);
    if (result) result = buffer.guards_intact();
    if (!result) return result << " (in " << name << ")";
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult is_right(const Scenario& scenario, const std::string& engine) {
  AttentionCall call(scenario);
  call.run(engine);
  return call.matches_reference() << " with " << engine << ", q " << to_string(call.tensor("q")) << ", v "
                                  << to_string(call.tensor("v")) << ", seed " << scenario.seed;
}

}  // namespace warploom::test
