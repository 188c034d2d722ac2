#include "bindings.hpp"
#include "call.hpp"
#include "warploom/weights.hpp"

namespace warploom::python {
namespace {

nb::object run_sparsify(const nb::tuple& arguments, bool dispatched) {
  Call call("sparsify", arguments, dispatched, "weight");
  if (call.needs_dispatcher()) return nb::none();
  const Tensor bytes = call.result({sparse_weight_size(call.first())}, u8);
  return call.run([&] { sparsify(bytes, call.first(), call.stream()); });
}

nb::object run_sparse_linear(const nb::tuple& arguments, bool dispatched) {
  Call call("sparse_linear", arguments, dispatched, "x");
  const Tensor &x = call.first(), bytes = call.tensor("the sparse weight");
  const auto rows = call.value<std::int64_t>("rows");
  if (call.needs_dispatcher()) return nb::none();
  if (x.rank() != 2) reject("sparse_linear: x is {}; expected a matrix", to_string(x));
  const Tensor out = call.result({x.size(0), rows}, x.dtype() == i8 ? i32 : x.dtype(), false);
  return call.run([&] { sparse_linear(out, x, {bytes, x.dtype(), rows, x.size(1)}, call.stream()); });
}

}  // namespace

void bind_sparse(nb::module_& module) {
  module.def("sparsify", run_sparsify);
  module.def("sparse_linear", run_sparse_linear);
}

}  // namespace warploom::python
