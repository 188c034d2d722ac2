#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "cli/commands.hpp"
#include "warploom/warploom.hpp"

namespace warploom::python {
namespace {

namespace nb = nanobind;

void raise_in_python(const std::exception_ptr& exception, void* /*payload*/) {
  try {
    std::rethrow_exception(exception);
  } catch (const Error& error) {
    const char* name = error.kind() == ErrorKind::invalid_argument ? "InvalidArgumentError"
                       : error.kind() == ErrorKind::unavailable    ? "UnavailableError"
                                                                   : "Error";
    const nb::object message = nb::bytes(error.what()).attr("decode")("utf-8", "replace");
    PyErr_SetObject(nb::module_::import_("warploom._errors").attr(name).ptr(), message.ptr());
  }
}

Device device_numbered(std::optional<int> index) { return index ? gpu(*index) : cpu; }

void bind_system(nb::module_& module) {
  const auto unlocked = nb::call_guard<nb::gil_scoped_release>();
  module.def("version", version);
  nb::list names;
  for (int type = 0; type <= static_cast<int>(f64); ++type) names.append(name_of(static_cast<DType>(type)));
  module.attr("DTYPE_NAMES") = nb::tuple(names);
  module.def("gpu_count", gpu_count, unlocked, "How many NVIDIA GPUs this process sees; zero if there is no driver.");
  module.def("add_library_directory", add_library_directory);
  module.def(
      "synchronize_default_stream", [](int index) { synchronize(gpu(index)); }, unlocked);
  module.def(
      "take_index_error", [](std::optional<int> index) { return take_index_error(device_numbered(index)); },
      nb::arg("gpu").none(),
      "Whether a finished operation on that GPU (None: the CPU) met a bad index or length since the last call.\n\n"
      "Clears the flag. It does not wait for queued work.");
  module.def(
      "load_bundle", [](const std::filesystem::path& path) { return load_bundle(path).kernels; }, nb::arg("path"),
      unlocked,
      "Takes kernels from this file from now on, and says how many it has. A bundle is code: load only one that you "
      "trust.");
  module.def("forbid_compiling", forbid_compiling, nb::arg("forbidden") = true,
             "Makes a call fail if it needs a kernel that is neither loaded nor in a bundle.");
  module.def("run_command", cli::run, unlocked);
}

}  // namespace
}  // namespace warploom::python

NB_MODULE(_core, module) {
  nanobind::set_leak_warnings(false);  // Plans are cached for the life of the process.
  nanobind::register_exception_translator(warploom::python::raise_in_python);
  warploom::python::bind_system(module);
  warploom::python::bind_attention(module);
  warploom::python::bind_serving(module);
  warploom::python::bind_expressions(module);
  warploom::python::bind_rules(module);
  warploom::python::bind_graphs(module);
  warploom::python::bind_sparse(module);
  warploom::python::bind_tuning(module);
  warploom::python::bind_distributed(module);
}
