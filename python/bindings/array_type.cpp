#include "array_type.hpp"

#include <unordered_map>

namespace warploom::python {
namespace {

ArrayType examine(nb::handle array) {
  ArrayType type;
  const nb::object capsule = nb::getattr(array.type(), "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") != 0) {
    const auto* api = static_cast<const DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    if (api->header.version.major == DLPACK_MAJOR_VERSION && api->dltensor_from_py_object_no_sync != nullptr)
      type.exchange = api;
  }
  nb::object framework = nb::module_::import_("warploom._frameworks").attr("framework_of")(array);
  if (framework.is_none()) return type;
  const auto keep = [&](const char* name) { return nb::getattr(framework, name, nb::none()).release(); };
  type.empty_like = keep("empty_like");
  type.finish = keep("finish");
  type.watchers = keep("watchers");
  type.grad_enabled = keep("grad_enabled");
  type.is_torch = !type.watchers.is_none();
  type.is_plain = type.is_torch && PySequence_Contains(framework.attr("plain_types").ptr(), array.type().ptr()) == 1;
  type.framework = framework.release();
  return type;
}

bool is_true(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return PyObject_IsTrue(nb::steal(result).ptr()) != 0;
}

}  // namespace

const ArrayType& ArrayType::of(nb::handle array) {
  static auto& known = *new std::unordered_map<PyObject*, ArrayType>;  // Guarded by the GIL.
  if (const auto found = known.find(array.type().ptr()); found != known.end()) return found->second;
  return known.try_emplace(array.type().inc_ref().ptr(), examine(array)).first->second;
}

bool ArrayType::torch_is_watching() const {
  for (const nb::handle watcher : nb::borrow<nb::tuple>(watchers)) {
    if (is_true(PyObject_CallNoArgs(watcher.ptr()))) return true;
  }
  return false;
}

bool ArrayType::torch_must_see(nb::handle tensor, const Tensor& view) const {
  static PyObject* const requires_grad = PyUnicode_InternFromString("requires_grad");
  static PyObject* const is_neg = PyUnicode_InternFromString("is_neg");
  // A lazily negated tensor is the imaginary part of a conjugate, so its elements are never adjacent.
  const bool adjacent = view.rank() > 0 && view.size(-1) > 1 && view.stride(-1) == 1;
  return (is_true(PyObject_GetAttr(tensor.ptr(), requires_grad)) && is_true(PyObject_CallNoArgs(grad_enabled.ptr()))) ||
         (!adjacent && is_true(PyObject_CallMethodNoArgs(tensor.ptr(), is_neg)));
}

}  // namespace warploom::python
