#include "warploom/attention.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include "bindings.hpp"
#include "call.hpp"
#include "core/fail.hpp"

namespace warploom::python {
namespace {

Alignment alignment_named(std::string_view name) {
  if (name == "bottom_right") return Alignment::bottom_right;
  if (name == "top_left") return Alignment::top_left;
  reject("attention: alignment is '{}'; expected 'bottom_right' or 'top_left'", name);
}

nb::object run_attention(nb::handle q, nb::handle k, nb::handle v, nb::handle bias, nb::handle mask,
                         nb::handle alibi_slopes, nb::handle sinks, nb::handle q_lengths, nb::handle kv_lengths,
                         nb::handle cu_seqlens_q, nb::handle cu_seqlens_k, bool causal, std::optional<double> scale,
                         std::optional<std::int64_t> window_left, std::optional<std::int64_t> window_right,
                         std::string_view alignment, std::optional<double> softcap, std::string_view engine,
                         bool return_lse, bool return_max_sum, bool dispatched) {
  Call call("attention", dispatched, "q", q);
  const Tensor &queries = call.first(), keys = call.view("k", k), values = call.view("v", v);
  AttentionOptions options{.causal = causal,
                           .scale = scale,
                           .window = {window_left, window_right},
                           .alignment = alignment_named(alignment),
                           .bias = call.optional_view("bias", bias),
                           .mask = call.optional_view("mask", mask),
                           .softcap = softcap,
                           .alibi_slopes = call.optional_view("alibi_slopes", alibi_slopes),
                           .sinks = call.optional_view("sinks", sinks),
                           .q_lengths = call.optional_view("q_lengths", q_lengths),
                           .kv_lengths = call.optional_view("kv_lengths", kv_lengths),
                           .cu_seqlens_q = call.optional_view("cu_seqlens_q", cu_seqlens_q),
                           .cu_seqlens_k = call.optional_view("cu_seqlens_k", cu_seqlens_k)};
  if (call.needs_dispatcher()) return nb::none();

  const AttentionShapes shapes = attention_shapes(queries, values);
  const Result out = call.result(shapes.out, queries.dtype());
  nb::list results;
  results.append(out.array);
  const auto statistic = [&](bool wanted, std::optional<Tensor>& option) {
    if (!wanted) return;
    const Result result = call.result(shapes.statistics, shapes.statistics_type);
    results.append(result.array);
    option = result.view;
  };
  statistic(return_lse, options.lse);
  statistic(return_max_sum, options.row_max);
  statistic(return_max_sum, options.row_sum);

  if (const nb::gil_scoped_release unlocked; engine.empty()) {
    attention(out.view, queries, keys, values, options, call.stream());
  } else {
    const AttentionPlan plan(out.view, queries, keys, values, options, PlanOptions::parse(engine));
    plan.run(out.view, queries, keys, values, options, call.workspace_for(plan), call.stream());
  }
  call.finish();
  return results;
}

}  // namespace

void bind_attention(nb::module_& module) {
  const auto optional = [](const char* name) { return nb::arg(name).none(); };
  module.def("attention", run_attention, optional("q"), optional("k"), optional("v"), optional("bias"),
             optional("mask"), optional("alibi_slopes"), optional("sinks"), optional("q_lengths"),
             optional("kv_lengths"), optional("cu_seqlens_q"), optional("cu_seqlens_k"), nb::arg("causal"),
             optional("scale"), optional("window_left"), optional("window_right"), nb::arg("alignment"),
             optional("softcap"), nb::arg("engine"), nb::arg("return_lse"), nb::arg("return_max_sum"),
             nb::arg("dispatched") = false);
}

}  // namespace warploom::python
