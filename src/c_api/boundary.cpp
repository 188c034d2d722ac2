#include "c_api/boundary.hpp"

#include <utility>

namespace warploom::c_api {
namespace {

static_assert(WL_F64 == static_cast<int>(f64) && WL_MAX_RANK == Dims::kMaxRank && WL_DYNAMIC == dynamic);
static_assert(WL_DRIVER_FAILED == 1 + static_cast<int>(ErrorKind::driver));

// A fixed buffer, since the failure may be that memory has run out.
thread_local std::array<char, 4096> last_error{};

wl_status noted(wl_status status, const char* message) noexcept {
  std::snprintf(last_error.data(), last_error.size(), "%s", message);
  return status;
}

struct Hook final : Allocator {
  void* allocate(std::size_t bytes, Device device, wl_stream stream) override {
    return functions.allocate(functions.context, bytes, device.gpu_index, stream);
  }
  void release(void* memory, Device device, wl_stream stream) noexcept override {
    functions.release(functions.context, memory, device.gpu_index, stream);
  }

  wl_allocator functions{};
};

thread_local Hook hook;
/// That of a callback's stream, which a `wl_stream` has no room for.
thread_local Allocator* lent_allocator = nullptr;

/// Its message has been kept already.
struct CallbackFailure {
  wl_status status;
};

decltype(Option::value) value_from(const wl_option& option) {
  switch (option.kind) {
    case WL_FLAG: return option.integer != 0;
    case WL_INTEGER: return option.integer;
    case WL_REAL: return option.real;
    case WL_TEXT: return std::string(not_null(static_cast<const char*>(option.pointer), option.name));
    case WL_INTEGERS: {
      const auto* first = static_cast<const std::int64_t*>(option.pointer);
      const Dims list =
          dims_from(static_cast<int>(std::clamp<std::int64_t>(option.integer, -1, INT32_MAX)), first, option.name);
      return Option::Integers(list.begin(), list.end());
    }
    case WL_TENSOR: return tensor_from(static_cast<const wl_tensor*>(option.pointer), option.name);
    case WL_EXPR: return static_cast<const wl_expr*>(option.pointer)->value;
    case WL_RULE:
      return std::visit([](const auto& rule) { return decltype(Option::value)(rule); },
                        static_cast<const wl_rule*>(option.pointer)->value);
    default: reject("the option {:.60} is of kind {}; expected one from WL_FLAG to WL_RULE", option.name, option.kind);
  }
}

}  // namespace

wl_status status_of_failure() noexcept try { throw; } catch (const CallbackFailure& failure) {
  return failure.status;
} catch (const Error& error) {
  return noted(static_cast<wl_status>(1 + static_cast<int>(error.kind())), error.what());
} catch (const std::bad_alloc&) {
  return noted(WL_OUT_OF_MEMORY, "The host has run out of memory");
} catch (const std::exception& error) {
  return noted(WL_INTERNAL_ERROR, error.what());
} catch (...) {
  return noted(WL_INTERNAL_ERROR, "A callback threw an exception");
}

DType dtype_from(wl_dtype dtype, const char* name) {
  if (dtype < WL_BOOL || dtype > WL_F64)
    reject("the type of {} is {}; expected one from WL_BOOL to WL_F64", name, dtype);
  return static_cast<DType>(dtype);
}

Dims dims_from(std::int32_t rank, const std::int64_t* values, const char* name) {
  if (rank < 0 || rank > WL_MAX_RANK) reject("{} has {} axes; expected 0 to {}", name, rank, +WL_MAX_RANK);
  return rank == 0 ? Dims() : Dims(std::span(not_null(values, name), rank));
}

Tensor tensor_from(const wl_tensor* given, const char* name) {
  const DType dtype = dtype_from(not_null(given, name)->dtype, name);
  const Dims shape = dims_from(given->rank, given->shape, name);
  if (given->device < WL_CPU) reject("the device of {} is {}; expected a GPU's number or WL_CPU", name, given->device);
  if (given->strides == nullptr) return {given->data, dtype, shape, Device{given->device}};
  return {given->data, dtype, shape, dims_from(given->rank, given->strides, name), Device{given->device}};
}

std::optional<Tensor> optional_from(const wl_tensor* given, const char* name) {
  return given == nullptr ? std::nullopt : std::optional(tensor_from(given, name));
}

wl_tensor layout_of(DType dtype, const Dims& shape, Device device, void* data) {
  wl_tensor layout{data, static_cast<wl_dtype>(dtype), device.gpu_index, shape.size(), {}, nullptr};
  std::ranges::copy(shape, layout.shape);
  return layout;
}

Options options_from(const wl_option* list) {
  std::size_t count = 0;
  while (list != nullptr && list[count].name != nullptr) ++count;
  Options options;
  options.reserve(count);
  for (const wl_option& option : std::span(list, count)) {
    const bool is_left_out = option.pointer == nullptr && option.kind >= WL_TENSOR && option.kind <= WL_RULE;
    if (!is_left_out) options.push_back({option.name, value_from(option)});
  }
  return options;
}

PlanOptions Given::limits(PlanOptions start) {
  start.max_workspace = read("max_workspace", start.max_workspace);
  start.max_shared_bytes = read("max_shared_bytes", start.max_shared_bytes);
  start.max_multiprocessors = read("max_multiprocessors", start.max_multiprocessors);
  return start;
}

Stream stream_from(wl_stream stream) {
  return {stream, lent_allocator != nullptr ? lent_allocator : hook.functions.allocate != nullptr ? &hook : nullptr};
}

void call_back(wl_calls calls, void* context, Stream stream) {
  const std::shared_ptr<Allocator> outer(std::exchange(lent_allocator, stream.allocator),
                                         [](Allocator* before) { lent_allocator = before; });
  if (const wl_status status = WL_AT(calls)(context, stream.handle); status != WL_OK) throw CallbackFailure{status};
}

}  // namespace warploom::c_api

using namespace warploom::c_api;

const char* wl_last_error() { return last_error.data(); }

const char* wl_bytes_data(const wl_bytes* bytes) { return bytes == nullptr ? "" : bytes->bytes.c_str(); }
size_t wl_bytes_size(const wl_bytes* bytes) { return bytes == nullptr ? 0 : bytes->bytes.size(); }
void wl_bytes_destroy(wl_bytes* bytes) { delete bytes; }

wl_status wl_use_allocator(const wl_allocator* allocator) {
  return guarded([&] {
    if (allocator != nullptr && (allocator->allocate == nullptr || allocator->release == nullptr))
      warploom::reject("wl_use_allocator: a function is NULL");
    hook.functions = allocator == nullptr ? wl_allocator{} : *allocator;
  });
}
