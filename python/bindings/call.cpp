#include "call.hpp"

#include <array>
#include <unordered_map>

#include "core/fail.hpp"

namespace warploom::python {
namespace {

/// The C table through which a type's arrays are read without any Python call, if it has one.
const DLPackExchangeAPI* exchange_api(nb::handle array) {
  static auto& known = *new std::unordered_map<PyObject*, const DLPackExchangeAPI*>;  // Guarded by the GIL.
  const nb::handle type = array.type();
  if (const auto found = known.find(type.ptr()); found != known.end()) return found->second;
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  const DLPackExchangeAPI* api = nullptr;
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") != 0) {
    api = static_cast<const DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    if (api->header.version.major != DLPACK_MAJOR_VERSION || api->dltensor_from_py_object_no_sync == nullptr) api = nullptr;
  }
  return known[type.inc_ref().ptr()] = api;
}

std::optional<DType> dtype_of(DLDataType type) {
  struct Match {
    int code;
    DType dtype;
  };
  constexpr std::array<Match, 8> kMatches{{{kDLBfloat, bf16}, {kDLFloat, f16}, {kDLFloat, f32}, {kDLFloat, f64},
                                           {kDLInt, i32}, {kDLInt, i64}, {kDLUInt, u8}, {kDLBool, boolean}}};
  for (const Match& match : kMatches) {
    if (type.code == match.code && type.bits == 8 * size_of(match.dtype) && type.lanes == 1) return match.dtype;
  }
  return std::nullopt;
}

bool is_gpu(int device_type) { return device_type == kDLCUDA || device_type == kDLCUDAManaged; }

}  // namespace

Call::Call(const char* operation, nb::handle framework, nb::handle leader)
    : operation_(operation), framework_(framework), leader_(leader), exchange_(exchange_api(leader)) {
  if (exchange_ == nullptr) {
    stream_ = static_cast<CUstream_st*>(PyLong_AsVoidPtr(framework.attr("stream")(leader).ptr()));
    return;
  }
  DLTensor tensor;
  if (exchange_->dltensor_from_py_object_no_sync(leader.ptr(), &tensor) != 0) throw nb::python_error();
  if (is_gpu(tensor.device.device_type) &&
      exchange_->current_work_stream(kDLCUDA, tensor.device.device_id, reinterpret_cast<void**>(&stream_)) != 0) {
    throw nb::python_error();
  }
}

Tensor Call::view(const char* name, nb::handle array) {
  // Another framework's array may be on another stream, which only `__dlpack__` orders against ours.
  if (exchange_ == nullptr || exchange_api(array) != exchange_) return view_through_capsule(name, array);
  DLTensor tensor;
  if (exchange_->dltensor_from_py_object_no_sync(array.ptr(), &tensor) != 0) throw nb::python_error();
  return convert(name, tensor);
}

std::optional<Tensor> Call::optional_view(const char* name, nb::handle array) {
  return array.is_none() ? std::nullopt : std::optional(view(name, array));
}

Tensor Call::view_through_capsule(const char* name, nb::handle array) {
  if (!nb::hasattr(array, "__dlpack__")) {
    throw nb::type_error(fmt::format("{}: {} is of type {}; expected an array", operation_, name, nb::inst_name(array).c_str()).c_str());
  }
  nb::object stream = nb::none();
  // DLPack numbers the legacy default stream 1.
  if (is_gpu(nb::cast<int>(nb::int_(array.attr("__dlpack_device__")()[0])))) {
    stream = nb::int_(stream_ == nullptr ? 1 : reinterpret_cast<std::intptr_t>(stream_));
  }
  // The capsule is never marked as used, so dropping it gives the array back.
  PyObject* capsule =
      kept_.emplace_back(array.attr("__dlpack__")(nb::arg("stream") = stream, nb::arg("max_version") = nb::make_tuple(1, 0))).ptr();
  if (PyCapsule_IsValid(capsule, "dltensor_versioned") != 0) {
    return convert(name, static_cast<DLManagedTensorVersioned*>(PyCapsule_GetPointer(capsule, "dltensor_versioned"))->dl_tensor);
  }
  const auto* managed = static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule, "dltensor"));
  if (managed == nullptr) throw nb::python_error();
  return convert(name, managed->dl_tensor);
}

Tensor Call::convert(const char* name, const DLTensor& tensor) const {
  const std::optional<DType> dtype = dtype_of(tensor.dtype);
  if (!dtype) {
    reject("{}: {} has an unsupported {}-bit type (DLPack code {}); expected a float, bool, uint8, int32 or int64 array",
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

Workspace Call::workspace_for(const Plan& plan) {
  const std::size_t bytes = plan.workspace_size();
  return {bytes == 0 ? nullptr : allocate(bytes, {}, stream_), bytes};
}

void* Call::allocate(std::size_t bytes, Device /*device*/, CUstream_st* /*stream*/) {
  const nb::gil_scoped_acquire gil;
  const nb::object scratch = framework_.attr("empty")(leader_, nb::make_tuple(bytes), "uint8");
  kept_.push_back(scratch);
  return view("workspace", scratch).data();
}

}  // namespace warploom::python
