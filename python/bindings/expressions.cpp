// `Expr`, as the bare `Node` that warploom/expr.py wraps.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "call.hpp"
#include "warploom/graph.hpp"

namespace warploom::python {
namespace {

using X = const Expr&;

void bind_pointwise(nb::module_& module) {
  const std::map<const char*, Expr (*)(X)> unary{{"negate", operator- },
                                                  {"logical_not", operator!},
                                                   {"stop_gradient", stop_gradient},
                                                   {"abs", abs},
                                                   {"floor", floor},
                                                   {"ceil", ceil},
                                                   {"round", round},
                                                   {"sqrt", sqrt},
                                                   {"rsqrt", rsqrt},
                                                   {"reciprocal", reciprocal},
                                                   {"exp", exp},
                                                   {"expm1", expm1},
                                                   {"log", log},
                                                   {"log1p", log1p},
                                                   {"sin", sin},
                                                   {"cos", cos},
                                                   {"tan", tan},
                                                   {"tanh", tanh},
                                                   {"erf", erf},
                                                   {"erfc", erfc},
                                                   {"sigmoid", sigmoid},
                                                   {"gelu", gelu},
                                                   {"gelu_tanh", gelu_tanh},
                                                   {"pack_bits", pack_bits}};
  const std::map<const char*, Expr (*)(X, X)> binary{{"add", operator+ },
                                                      {"subtract", operator- },
                                                       {"multiply", operator* },
                                                        {"divide", operator/ },
                                                         {"fmod", operator% }, {"floor_divide", floor_divide},
                                                          {"equal", operator== },
                                                           {"not_equal", operator!= },
                                                            {"less", operator<},
                                                             {"less_equal", operator<= },
                                                              {"and", operator& },
                                                               {"or", operator| },
                                                                {"xor", operator^ },
                                                                 {"shift_left", operator<< },
                                                                  {"shift_right", operator>> },
                                                                   {"pow", pow},
                                                                   {"minimum", minimum},
                                                                   {"maximum", maximum},
                                                                   {"add_square", add_square},
                                                                   {"elu", elu},
                                                                   {"softplus", softplus},
                                                                   {"silu", silu},
                                                                   {"broadcast", broadcast},
                                                                   {"unpack_bits", unpack_bits}};
  const std::map<const char*, Expr (*)(X, X, X)> ternary{
      {"where", where}, {"fma", fma}, {"clamp", clamp}, {"gradient", gradient}};
  for (const auto& [name, function] : unary) module.def(name, function);
  for (const auto& [name, function] : binary) module.def(name, function);
  for (const auto& [name, function] : ternary) module.def(name, function);
  module.def("relu", relu, nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none());
  module.def("cast", [](X x, std::string_view dtype) { return cast(x, dtype_named(dtype)); });
}

void bind_structure(nb::module_& module) {
  using Bound = std::optional<std::int64_t>;
  module.def("index", static_cast<Expr (*)(X, int)>(index));
  module.def("size", static_cast<Expr (*)(X, int)>(size));
  module.def("permute", permute);
  module.def("transpose", static_cast<Expr (*)(X, int, int)>(transpose));
  module.def("reshape", [](X x, const std::vector<std::int64_t>& shape) { return reshape(x, Dims(shape)); });
  module.def(
      "slice",
      [](X x, int axis, Bound start, Bound stop, std::int64_t step) {
        return slice(x, axis, {start, stop, step});
      },
      nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg());
  module.def("split", split);
  module.def("concatenate", concatenate);
  module.def("reduce", [](X x, std::string_view mode, const std::vector<int>& axes, bool keep_axes) {
    const int place = place_among(
        "reduce", "mode", mode, {"sum", "product", "min", "max", "amax", "mean", "norm1", "norm2", "product_no_zeros"});
    return reduce(x, static_cast<Reduction>(place), axes, keep_axes);
  });
  module.def("attention", [](X q, X k, X v, const nb::dict& given) {
    const auto node = [&](const char* name) { return nb::cast<std::optional<Expr>>(given[name]); };
    const auto number = [&](const char* name) { return nb::cast<std::optional<double>>(given[name]); };
    const int alignment = place_among("attention", "alignment", nb::cast<std::string_view>(given["alignment"]),
                                      {"bottom_right", "top_left"});
    return attention(
        q, k, v,
        {.causal = nb::cast<bool>(given["causal"]),
         .scale = number("scale"),
         .window = {nb::cast<Bound>(given["left"]), nb::cast<Bound>(given["right"])},
         .alignment = static_cast<Alignment>(alignment),
         .bias = node("bias"),
         .mask = node("mask"),
         .softcap = number("softcap"),
         .alibi_slopes = node("alibi_slopes"),
         .sinks = node("sinks"),
         .block_mask = node("block_mask"),
         .dropout = nb::cast<double>(given["dropout"]),
         .dropout_seed = node("dropout_seed"),
         .dropout_mask = node("dropout_mask"),
         .q_lengths = node("q_lengths"),
         .kv_lengths = node("kv_lengths"),
         .cu_seqlens_q = node("cu_seqlens_q"),
         .cu_seqlens_k = node("cu_seqlens_k"),
         .q_scales = node("q_scales"),
         .k_scales = node("k_scales"),
         .v_scales = node("v_scales"),
         .quantize = quantized_type("attention", nb::cast<std::optional<std::string_view>>(given["quantize"])),
         .batch_invariant = nb::cast<bool>(given["batch_invariant"])});
  });
}

}  // namespace

void bind_expressions(nb::module_& module) {
  nb::class_<Expr>(module, "Node")
      .def(nb::init<bool>(), nb::arg().noconvert())
      .def(nb::init<int>(), nb::arg().noconvert())
      .def(nb::init<double>())
      .def_static("variable",
                  [](const std::string& name, std::string_view type) { return Expr::variable(name, type_named(type)); })
      .def_prop_ro("dtype", [](X x) { return name_of(x.dtype()); })
      .def_prop_ro("shape",
                   [](X x) {
                     const Dims shape = x.shape();
                     return std::vector(shape.begin(), shape.end());
                   })
      .def("is_same", [](X x, X y) { return &x.node() == &y.node(); })
      .def("evaluate", &Expr::evaluate)
      .def("__str__", &Expr::to_string);
  nb::module_ functions = module.def_submodule("functions");
  bind_pointwise(functions);
  bind_structure(functions);
}

}  // namespace warploom::python
