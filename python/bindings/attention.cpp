#include "bindings.hpp"
#include "rules.hpp"
#include "serving.hpp"
#include "warploom/attention_backward.hpp"
#include "warploom/paged_attention.hpp"
#include "warploom/qkv_attention.hpp"

namespace warploom::python {
namespace {

Alignment read_alignment(Call& call) {
  return static_cast<Alignment>(call.choice("alignment", {"bottom_right", "top_left"}));
}

Window read_window(Call& call) {
  return {call.optional<std::int64_t>("the window's left side"),
          call.optional<std::int64_t>("the window's right side")};
}

template <class Options>
void read_rules(Call& call, Options& options) {
  Rules rules(call);
  options.score_mod = std::move(rules.score_mod);
  options.mask_mod = std::move(rules.mask_mod);
}

/// Runs eagerly, or through a plan if an engine is named.
template <class Plan, class Eager, class... Arguments>
nb::object run(Call& call, std::string_view engine, Eager eager, const Arguments&... arguments) {
  return call.run([&] {
    if (engine.empty()) return eager(arguments..., call.stream());
    const Plan plan(arguments..., PlanOptions::parse(engine));
    plan.run(arguments..., call.workspace_for(plan), call.stream());
  });
}

AttentionOptions read_options(Call& call) {
  AttentionOptions options{.causal = call.flag("causal"),
                           .scale = call.optional<double>("scale"),
                           .window = read_window(call),
                           .alignment = read_alignment(call),
                           .bias = call.optional_tensor("bias"),
                           .mask = call.optional_tensor("mask"),
                           .softcap = call.optional<double>("softcap"),
                           .alibi_slopes = call.optional_tensor("alibi_slopes"),
                           .sinks = call.optional_tensor("sinks")};
  read_rules(call, options);
  options.block_mask = call.optional_tensor("block_mask");
  options.dropout = call.value<double>("dropout");
  options.dropout_seed = call.optional_tensor("dropout_seed");
  options.dropout_mask = call.optional_tensor("dropout_mask");
  options.q_lengths = call.optional_tensor("q_lengths");
  options.kv_lengths = call.optional_tensor("kv_lengths");
  options.cu_seqlens_q = call.optional_tensor("cu_seqlens_q");
  options.cu_seqlens_k = call.optional_tensor("cu_seqlens_k");
  options.q_scales = call.optional_tensor("q_scales");
  options.k_scales = call.optional_tensor("k_scales");
  options.v_scales = call.optional_tensor("v_scales");
  options.tiled_scales = call.flag("tiled_scales");
  options.quantize = quantized_type(call.operation(), call.optional<std::string_view>("quantize"));
  options.out_scale = call.optional_tensor("out_scale");
  options.batch_invariant = call.flag("batch_invariant");
  options.deterministic = call.flag("deterministic");
  return options;
}

DType read_type(Call& call, const char* name, DType usual) {
  const auto text = call.optional<std::string_view>(name);
  return text && !call.needs_dispatcher() ? dtype_named(*text) : usual;
}

nb::object run_attention(const nb::tuple& arguments, bool dispatched) {
  Call call("attention", arguments, dispatched, "q");
  const Tensor &q = call.first(), k = call.tensor("k"), v = call.tensor("v");
  AttentionOptions options = read_options(call);
  const auto engine = call.value<std::string_view>("engine");
  const DType type = read_type(call, "out_dtype", q.dtype());
  if (call.needs_dispatcher()) return nb::none();

  const AttentionShapes shapes = attention_shapes(q, v);
  const Tensor out = call.result(shapes.out, type);
  if (call.flag("return_amax")) options.amax = call.result({2}, f32, false);
  if (call.flag("return_lse")) options.lse = call.result(shapes.statistics, shapes.statistics_type);
  if (call.flag("return_max_sum")) {
    options.row_max = call.result(shapes.statistics, shapes.statistics_type);
    options.row_sum = call.result(shapes.statistics, shapes.statistics_type);
  }
  return run<AttentionPlan>(call, engine, attention, out, q, k, v, options);
}

nb::object run_interleaved(const nb::tuple& arguments, bool dispatched) {
  Call call("qkv_attention", arguments, dispatched, "qkv");
  const Tensor& qkv = call.first();
  const auto heads = call.value<int>("heads");
  const AttentionOptions options{.scale = call.optional<double>("scale"),
                                 .cu_seqlens_q = call.optional_tensor("cu_seqlens"),
                                 .q_scales = call.optional_tensor("qkv_scale"),
                                 .out_scale = call.optional_tensor("out_scale")};
  const auto engine = call.value<std::string_view>("engine");
  if (call.needs_dispatcher()) return nb::none();
  const Tensor out = call.result(qkv_attention_shape(qkv), qkv.dtype(), false);
  return run<QkvAttentionPlan>(call, engine, qkv_attention, out, qkv, heads, options);
}

nb::object run_backward(const nb::tuple& arguments, bool dispatched) {
  Call call("attention_backward", arguments, dispatched, "q");
  const Tensor &q = call.first(), k = call.tensor("k"), v = call.tensor("v");
  AttentionOptions options = read_options(call);
  const auto engine = call.value<std::string_view>("engine");
  const Tensor out = call.tensor("out");
  options.lse = call.optional_tensor("lse");
  options.row_max = call.optional_tensor("row_max");
  options.row_sum = call.optional_tensor("row_sum");
  AttentionSeeds seeds{call.tensor("grad"), call.optional_tensor("grad_lse")};
  seeds.out_scales = call.optional_tensor("the scales of grad");
  const std::optional<Tensor> scales = call.optional_tensor("result_scales");
  const DType type = read_type(call, "result_dtype", q.dtype());
  const bool has_amax = call.flag("return_amax");
  auto wanted = call.value<unsigned>("wanted");
  if (call.needs_dispatcher()) return nb::none();

  const auto like = [&](const Tensor& x) { return call.result(x.shape(), x.dtype(), false); };
  const auto if_wanted = [&](const std::optional<Tensor>& x) {
    return (std::exchange(wanted, wanted >> 1) & 1) != 0 && x ? std::optional(like(*x)) : std::nullopt;
  };
  AttentionGradients gradients{call.result(q.shape(), type),        call.result(k.shape(), type, false),
                               call.result(v.shape(), type, false), if_wanted(options.bias),
                               if_wanted(options.alibi_slopes),     if_wanted(options.sinks)};
  for (const Tensor& table : options.score_mod ? options.score_mod->tensors() : std::span<const Tensor>())
    gradients.looked_up.push_back(if_wanted(table));
  gradients.scales = scales;
  if (has_amax) gradients.amax = call.result({4}, f32, false);
  return run<AttentionBackwardPlan>(call, engine, attention_backward, gradients, seeds, out, q, k, v, options);
}

nb::object run_block_mask(const nb::tuple& arguments, bool dispatched) {
  Call call("block_mask", arguments, dispatched, "like");
  const auto batch = call.value<std::int64_t>("batch"), heads = call.value<std::int64_t>("heads"),
             queries = call.value<std::int64_t>("queries"), keys = call.value<std::int64_t>("keys");
  const BlockMaskOptions options{call.optional_tensor("mask"), Rules(call).mask_mod};
  if (call.needs_dispatcher()) return nb::none();
  const Tensor out = call.result(
      {batch, heads, (queries + kMaskBlock - 1) / kMaskBlock, (keys + kMaskBlock - 1) / kMaskBlock}, u8, false);
  return call.run([&] { block_mask(out, queries, keys, options, call.stream()); });
}

nb::object run_paged_attention(const nb::tuple& arguments, bool dispatched) {
  Call call("paged_attention", arguments, dispatched, "q");
  const Tensor& q = call.first();
  const CacheArgument cache(call);
  const PageTable table = read_page_table(call);
  const Tensor lengths = call.tensor("kv_lengths");
  PagedAttentionOptions options{.k = call.optional_tensor("k"),
                                .v = call.optional_tensor("v"),
                                .q_lengths = call.optional_tensor("q_lengths"),
                                .cu_seqlens_q = call.optional_tensor("cu_seqlens_q"),
                                .q_bias = call.optional_tensor("q_bias"),
                                .k_bias = call.optional_tensor("k_bias"),
                                .v_bias = call.optional_tensor("v_bias"),
                                .rope = read_rope(call),
                                .logn_length = call.optional<int>("logn_length").value_or(0),
                                .read_only_lengths = call.optional_tensor("read_only_lengths"),
                                .causal = call.flag("causal"),
                                .scale = call.optional<double>("scale"),
                                .window = read_window(call),
                                .alignment = read_alignment(call),
                                .softcap = call.optional<double>("softcap"),
                                .alibi_slopes = call.optional_tensor("alibi_slopes"),
                                .sinks = call.optional_tensor("sinks"),
                                .batch_invariant = call.flag("batch_invariant")};
  read_rules(call, options);
  const auto engine = call.value<std::string_view>("engine");
  if (call.needs_dispatcher()) return nb::none();

  const KVCache view = cache.view(options.k.has_value());
  const AttentionShapes shapes = attention_shapes(q, view);
  const Tensor out = call.result(shapes.out, q.dtype());
  if (call.flag("return_lse")) options.lse = call.result(shapes.statistics, shapes.statistics_type);
  return run<PagedAttentionPlan>(call, engine, paged_attention, out, q, view, table, lengths, options);
}

nb::object run_merge(const nb::tuple& arguments, bool dispatched) {
  Call call("merge_attention", arguments, dispatched, "the first output");
  const AttentionState first{call.first(), call.tensor("the first lse")},
      second{call.tensor("the second output"), call.tensor("the second lse")};
  if (call.needs_dispatcher()) return nb::none();
  const AttentionState merged{call.result(first.out.shape(), first.out.dtype()),
                              call.result(first.lse.shape(), first.lse.dtype())};
  return call.run([&] { merge_attention(merged, first, second, call.stream()); });
}

}  // namespace

void bind_attention(nb::module_& module) {
  module.def("attention", run_attention);
  module.def("attention_backward", run_backward);
  module.def("interleaved_attention", run_interleaved);
  module.def("block_mask", run_block_mask);
  module.def("paged_attention", run_paged_attention);
  module.def("merge_attention", run_merge);
}

}  // namespace warploom::python
