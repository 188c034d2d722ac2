#pragma once

#include <nanobind/nanobind.h>

namespace warploom::python {

void bind_attention(nanobind::module_& module);
void bind_rules(nanobind::module_& module);
void bind_serving(nanobind::module_& module);
void bind_expressions(nanobind::module_& module);
void bind_graphs(nanobind::module_& module);
void bind_sparse(nanobind::module_& module);
void bind_distributed(nanobind::module_& module);
void bind_tuning(nanobind::module_& module);

}  // namespace warploom::python
