// What every C function does: it turns C's arguments into C++'s, and exceptions into a status.
#pragma once

#include "expr/option_fields.hpp"
#include "warploom/warploom.h"

// NOLINTBEGIN(readability-identifier-naming)
struct wl_bytes {
  std::string bytes;
};
struct wl_expr {
  warploom::Expr value;
};
struct wl_rule {
  std::variant<warploom::ScoreMod, warploom::MaskMod> value;
};
// NOLINTEND(readability-identifier-naming)

namespace warploom::c_api {

/// Keeps the message of the exception that is being handled.
wl_status status_of_failure() noexcept;

template <class Body>
wl_status guarded(const Body& body) noexcept try {
  body();
  return WL_OK;
} catch (...) {
  return status_of_failure();
}

template <class T>
T* not_null(T* pointer, const char* name) {
  if (pointer == nullptr) reject("{} is NULL", name);
  return pointer;
}

Tensor tensor_from(const wl_tensor* given, const char* name);
std::optional<Tensor> optional_from(const wl_tensor* given, const char* name);
DType dtype_from(wl_dtype dtype, const char* name);
Dims dims_from(std::int32_t rank, const std::int64_t* values, const char* name);
/// Row-major.
wl_tensor layout_of(DType dtype, const Dims& shape, Device device = cpu, void* data = nullptr);

// Each names its argument in errors.
#define WL_AT(pointer) (*::warploom::c_api::not_null(pointer, #pointer))
#define WL_STRING(text) std::string(::warploom::c_api::not_null(text, #text))
#define WL_VIEW(given) ::warploom::c_api::tensor_from(given, #given)
#define WL_OPTIONAL(given) ::warploom::c_api::optional_from(given, #given)
/// The pointer is checked before the handle is made, and cleared in case that fails.
#define WL_GIVE(result, ...) \
  (WL_AT(result) = nullptr, *(result) = new std::remove_pointer_t<std::remove_pointer_t<decltype(result)>>{__VA_ARGS__})

Options options_from(const wl_option* list);

/// A C list of options, to be read.
class Given : Options, public OptionReader {
 public:
  Given(std::string_view operation, const wl_option* list)
      : Options(options_from(list)), OptionReader(operation, {data(), size()}) {}
  Given(const Given&) = delete;
  Given& operator=(const Given&) = delete;
  ~Given() = default;

  /// Reads the options that stand alone, and refuses any that are left.
  template <class T>
  T last(T start = {}) {
    T all = read("", std::move(start));
    finish();
    return all;
  }

  PlanOptions limits(PlanOptions start);
};

template <class Enumeration>
Enumeration value_named(const char* text, const char* name) {
  const Options option{{name, std::string(not_null(text, name))}};
  return OptionReader("Warploom", option).required<Enumeration>(name);
}

/// With this thread's allocator.
Stream stream_from(wl_stream stream);
/// Throws what `guarded` turns back into the callback's status.
void call_back(wl_calls calls, void* context, Stream stream);

}  // namespace warploom::c_api
