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

void run_attention(nb::handle framework, nb::handle out, nb::handle lse, nb::handle row_max, nb::handle row_sum, nb::handle q,
                   nb::handle k, nb::handle v, nb::handle bias, nb::handle mask, nb::handle alibi_slopes, nb::handle sinks,
                   nb::handle q_lengths, nb::handle kv_lengths, nb::handle cu_seqlens_q, nb::handle cu_seqlens_k, bool causal,
                   std::optional<double> scale, std::optional<std::int64_t> window_left,
                   std::optional<std::int64_t> window_right, std::string_view alignment, std::optional<double> softcap,
                   std::string_view engine) {
  Call call("attention", framework, q);
  const Tensor q_view = call.view("q", q), k_view = call.view("k", k), v_view = call.view("v", v), out_view = call.view("out", out);
  const AttentionOptions options{.causal = causal,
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
                                 .cu_seqlens_k = call.optional_view("cu_seqlens_k", cu_seqlens_k),
                                 .lse = call.optional_view("lse", lse),
                                 .row_max = call.optional_view("row_max", row_max),
                                 .row_sum = call.optional_view("row_sum", row_sum)};
  const nb::gil_scoped_release unlocked;
  if (engine.empty()) return attention(out_view, q_view, k_view, v_view, options, call.stream());
  const AttentionPlan plan(out_view, q_view, k_view, v_view, options, PlanOptions::parse(engine));
  plan.run(out_view, q_view, k_view, v_view, options, call.workspace_for(plan), call.stream());
}

}  // namespace

void bind_attention(nb::module_& module) {
  const auto optional = [](const char* name) { return nb::arg(name).none(); };
  module.def("attention", run_attention, nb::arg("framework"), nb::arg("out"), optional("lse"), optional("row_max"),
             optional("row_sum"), optional("q"), optional("k"), optional("v"), optional("bias"), optional("mask"),
             optional("alibi_slopes"), optional("sinks"), optional("q_lengths"), optional("kv_lengths"),
             optional("cu_seqlens_q"), optional("cu_seqlens_k"), nb::arg("causal"), optional("scale"),
             optional("window_left"), optional("window_right"), nb::arg("alignment"), optional("softcap"), nb::arg("engine"));
}

}  // namespace warploom::python
