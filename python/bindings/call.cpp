#include "call.hpp"

#include <algorithm>
#include <array>

namespace warploom::python {
namespace {

std::optional<DType> dtype_of(DLDataType type) {
  struct Match {
    int code;
    DType dtype;
  };
  constexpr std::array<Match, 12> kMatches{{{kDLBfloat, bf16},
                                            {kDLFloat, f16},
                                            {kDLFloat, f32},
                                            {kDLFloat, f64},
                                            {kDLInt, i32},
                                            {kDLInt, i64},
                                            {kDLUInt, u8},
                                            {kDLBool, boolean},
                                            {kDLInt, i8},
                                            {kDLFloat8_e4m3fn, e4m3},
                                            {kDLFloat8_e5m2, e5m2},
                                            {kDLFloat8_e8m0fnu, e8m0}}};
  for (const Match& match : kMatches) {
    if (type.code == match.code && type.bits == 8 * size_of(match.dtype) && type.lanes == 1) return match.dtype;
  }
  return std::nullopt;
}

bool is_gpu(int device_type) { return device_type == kDLCUDA || device_type == kDLCUDAManaged; }

}  // namespace

int place_among(const char* operation, const char* name, std::string_view text,
                std::initializer_list<std::string_view> choices) {
  const auto* found = std::find(choices.begin(), choices.end(), text);
  if (found == choices.end())
    reject("{}: {} is '{}'; expected '{}'", operation, name, text, fmt::join(choices, "' or '"));
  return static_cast<int>(found - choices.begin());
}

DType dtype_named(std::string_view name) {
  std::vector<std::string_view> names;
  for (int type = 0; type <= static_cast<int>(f64); ++type) {
    if (names.emplace_back(name_of(static_cast<DType>(type))) == name) return static_cast<DType>(type);
  }
  reject("the type is '{}'; expected one of {}", name, fmt::join(names, ", "));
}

std::optional<DType> quantized_type(const char* operation, std::optional<std::string_view> name) {
  if (!name) return std::nullopt;
  return place_among(operation, "quantize", *name, {"int8", "e4m3"}) == 0 ? i8 : e4m3;
}

Expr::Type type_named(std::string_view name) {
  return static_cast<Expr::Type>(place_among("Expr", "kind", name, {"bool", "int", "float"}));
}

Call::Call(const char* operation, const nb::tuple& arguments, bool dispatched, const char* first_name,
           std::size_t first_place)
    : operation_(operation),
      arguments_(arguments),
      first_place_(first_place),
      first_(arguments[first_place]),
      type_(ArrayType::of(first_)),
      may_dispatch_(!dispatched && type_.is_torch) {
  if (!type_.framework) wrong_type(first_name, first_, "a PyTorch, CuPy, JAX or NumPy array");
  needs_dispatcher_ = may_dispatch_ && type_.torch_is_watching();
  if (type_.exchange == nullptr && !needs_dispatcher_) {
    stream_ = static_cast<CUstream_st*>(PyLong_AsVoidPtr(type_.framework.attr("stream")(first_).ptr()));
  }
  first_view_ = view(first_name, first_);
  if (const Device device = first_view_.device(); type_.exchange != nullptr && device.is_gpu()) {
    if (type_.exchange->current_work_stream(kDLCUDA, device.gpu_index, reinterpret_cast<void**>(&stream_)) != 0)
      throw nb::python_error();
  }
}

nb::handle Call::next() {
  if (taken_ == first_place_) ++taken_;
  PyObject* argument = PyTuple_GetItem(arguments_.ptr(), static_cast<Py_ssize_t>(taken_++));
  if (argument == nullptr) throw nb::python_error();
  return argument;
}

bool Call::skip_none() {
  const bool none = next().is_none();
  if (!none) --taken_;
  return none;
}

void Call::wrong_type(const char* name, nb::handle argument, const char* expected) const {
  throw nb::type_error(
      fmt::format("{}: {} is of type {}; expected {}", operation_, name, nb::inst_name(argument).c_str(), expected)
          .c_str());
}

bool Call::flag(const char* name) {
  const nb::handle argument = next();
  if (PyBool_Check(argument.ptr())) return argument.ptr() == Py_True;
  if (!PyNumber_Check(argument.ptr())) wrong_type(name, argument, "True or False");
  return static_cast<bool>(nb::bool_(argument));
}

Tensor Call::view(const char* name, nb::handle array) {
  read_only_ = false;
  const ArrayType& type = array.type().is(first_.type()) ? type_ : ArrayType::of(array);
  if (!may_dispatch_ || !type.is_torch) return read(name, array, type);
  try {
    if (!needs_dispatcher_ && type.is_plain) {
      const Tensor tensor = read(name, array, type);
      if (!type.torch_must_see(array, tensor)) return tensor;
    }
  } catch (const nb::python_error&) {
    // Meta tensors, and those inside vmap, have no memory to show. Any other error comes again after the dispatcher.
  }
  needs_dispatcher_ = true;
  return {};
}

std::optional<Tensor> Call::optional_tensor(const char* name) {
  const nb::handle array = next();
  if (array.is_none()) return std::nullopt;
  return view(name, array);
}

std::vector<Tensor> Call::tensors(const char* name) {
  std::vector<Tensor> views;
  for (const nb::handle array : nb::cast<nb::list>(next())) views.push_back(view(name, array));
  return views;
}

Tensor Call::read(const char* name, nb::handle array, const ArrayType& type) {
  // Another library's array may be on another stream, which only `__dlpack__` orders against ours.
  if (type.exchange == nullptr || type.exchange != type_.exchange) return read_capsule(name, array);
  DLTensor tensor;
  if (type.exchange->dltensor_from_py_object_no_sync(array.ptr(), &tensor) != 0) throw nb::python_error();
  return convert(name, tensor);
}

Tensor Call::read_capsule(const char* name, nb::handle array) {
  if (!nb::hasattr(array, "__dlpack__")) wrong_type(name, array, "an array");
  nb::object stream = nb::none();
  // DLPack numbers the legacy default stream 1.
  if (is_gpu(nb::cast<int>(nb::int_(array.attr("__dlpack_device__")()[0])))) {
    stream = nb::int_(stream_ == nullptr ? 1 : reinterpret_cast<std::intptr_t>(stream_));
  }
  // The capsule is never marked as used, so dropping it gives the array back.
  PyObject* capsule = kept_
                          .emplace_back(array.attr("__dlpack__")(nb::arg("stream") = stream,
                                                                 nb::arg("max_version") = nb::make_tuple(1, 0)))
                          .ptr();
  if (PyCapsule_IsValid(capsule, "dltensor_versioned") != 0) {
    const auto* versioned = static_cast<DLManagedTensorVersioned*>(PyCapsule_GetPointer(capsule, "dltensor_versioned"));
    read_only_ = (versioned->flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0;
    return convert(name, versioned->dl_tensor);
  }
  const auto* managed = static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule, "dltensor"));
  if (managed == nullptr) throw nb::python_error();
  return convert(name, managed->dl_tensor);
}

Tensor Call::convert(const char* name, const DLTensor& tensor) const {
  const std::optional<DType> dtype = dtype_of(tensor.dtype);
  if (!dtype) {
    reject(
        "{}: {} has an unsupported {}-bit type (DLPack code {}); expected a float, bool, uint8, int8, int32 or int64 "
        "array",
        operation_, name, tensor.dtype.bits, tensor.dtype.code);
  }
  const int place = tensor.device.device_type;
  if (!is_gpu(place) && place != kDLCPU && place != kDLCUDAHost) {
    reject("{}: {} is on DLPack device type {}; expected the CPU or an NVIDIA GPU", operation_, name, place);
  }
  const Device device = is_gpu(place) ? gpu(tensor.device.device_id) : cpu;
  const void* data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  const Dims shape(std::span(tensor.shape, tensor.ndim));
  if (tensor.strides == nullptr) return {data, *dtype, shape, device};
  return {data, *dtype, shape, Dims(std::span(tensor.strides, tensor.ndim)), device};
}

nb::object Call::make_array(const Dims& shape, DType dtype) const {
  nb::list sizes;
  for (const std::int64_t size : shape) sizes.append(size);
  return type_.framework.attr("empty")(first_, sizes, name_of(dtype).data());
}

Tensor Call::result(const Dims& shape, DType dtype, bool keep_order) {
  nb::object& array = results_.emplace_back();
  array = keep_order && shape == first_view_.shape() && dtype == first_view_.dtype() ? type_.empty_like(first_)
                                                                                     : make_array(shape, dtype);
  return read("a result", array, type_);
}

nb::object Call::finish() {
  if (!type_.finish.is_none()) type_.finish(first_);
  if (results_.size() == 1) return std::move(results_[0]);
  nb::list all;
  for (const nb::object& result : results_) all.append(result);
  return nb::tuple(all);
}

Workspace Call::workspace_for(const Plan& plan) {
  const std::size_t bytes = plan.workspace_size();
  return {bytes == 0 ? nullptr : allocate(bytes, {}, stream_), bytes};
}

void* Call::allocate(std::size_t bytes, Device /*device*/, CUstream_st* /*stream*/) {
  const nb::gil_scoped_acquire gil;
  const nb::handle scratch = kept_.emplace_back(make_array({static_cast<std::int64_t>(bytes)}, u8));
  return read("the workspace", scratch, type_).data();
}

}  // namespace warploom::python
