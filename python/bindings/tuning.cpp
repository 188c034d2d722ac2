#include "warploom/tuning.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"

namespace warploom::python {
namespace {

namespace nb = nanobind;

void make_options(PlanOptions* memory, std::string_view plan, std::size_t workspace, int shared_bytes,
                  int multiprocessors) {
  auto* options = new (memory) PlanOptions(PlanOptions::parse(plan));
  options->max_workspace = workspace;
  options->max_shared_bytes = shared_bytes;
  options->max_multiprocessors = multiprocessors;
}

/// Python says when a scope ends.
struct ClosableScope {
  ClosableScope(const std::string& family, const PlanOptions& options) : scope(std::in_place, family, options) {}
  std::optional<PlanScope> scope;
};

void bind_results(nb::module_& module) {
  nb::class_<Knob>(module, "Knob")
      .def_ro("name", &Knob::name)
      .def_ro("value", &Knob::value)
      .def_ro("low", &Knob::low)
      .def_ro("high", &Knob::high)
      .def_ro("step", &Knob::step);
  nb::class_<Candidate>(module, "Candidate")
      .def_ro("plan", &Candidate::plan)
      .def_ro("knobs", &Candidate::knobs)
      .def_ro("workspace_size", &Candidate::workspace_size)
      .def_ro("microseconds", &Candidate::microseconds)
      .def_ro("rejection", &Candidate::rejection)
      .def("__repr__", [](const Candidate& own) {
        return fmt::format("<{}{}>", own.plan,
                           !own.rejection.empty() ? ": " + own.rejection
                           : own.microseconds > 0 ? fmt::format(": {:.1f} us", own.microseconds)
                                                  : "");
      });
  nb::class_<Survey>(module, "Survey")
      .def_ro("operation", &Survey::operation)
      .def_ro("rows", &Survey::rows)
      .def_ro("sizes", &Survey::sizes)
      .def_ro("untuned", &Survey::untuned)
      .def_ro("candidates", &Survey::candidates)
      .def_ro("from_store", &Survey::from_store)
      .def("__repr__", [](const Survey& own) {
        return fmt::format("<{}, {} rows, sizes {}: {} candidates>", own.operation, own.rows, own.sizes,
                           own.candidates.size());
      });
}

}  // namespace

void bind_tuning(nb::module_& module) {
  bind_results(module);
  nb::class_<PlanOptions>(module, "PlanOptions")
      .def("__init__", make_options, nb::arg("plan"), nb::arg("max_workspace") = SIZE_MAX,
           nb::arg("max_shared_bytes") = 0, nb::arg("max_multiprocessors") = 0);
  nb::class_<ClosableScope>(module, "PlanScope")
      .def(nb::init<const std::string&, const PlanOptions&>())
      .def("close", [](ClosableScope& own) { own.scope.reset(); });
  module.def("list_plans",
             [](const nb::callable& calls, const PlanOptions& limits) { return list_plans([&] { calls(); }, limits); });
  module.def("tune", [](const nb::callable& calls, const PlanOptions& limits, bool again, bool store) {
    return tune([&] { calls(); }, {limits, again, store});
  });
  module.def("tuning_store", tuning_store, "The file that `tune` writes and all calls read.");
  module.def("use_tuning_store", use_tuning_store);
}

}  // namespace warploom::python
