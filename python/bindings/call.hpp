#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include <optional>
#include <vector>

#include "array_type.hpp"
#include "core/fail.hpp"
#include "warploom/expr.hpp"
#include "warploom/plan.hpp"
#include "warploom/stream.hpp"

namespace warploom::python {

/// Which of `choices` the text is.
int place_among(const char* operation, const char* name, std::string_view text,
                std::initializer_list<std::string_view> choices);

DType dtype_named(std::string_view name);
/// For attention's `quantize`.
std::optional<DType> quantized_type(const char* operation, std::optional<std::string_view> name);
/// From the name of a Python type.
Expr::Type type_named(std::string_view name);

/// One call from Python. Its arguments come as a tuple, in the order of the operator's schema in _torch_ops.py, and
/// each reading method takes the next. Results, scratch memory and the stream come from the library of the first.
class Call final : public Allocator {
 public:
  /// `dispatched` says that the call has already been through PyTorch's dispatcher.
  /// The first array is at `first_place`, which the reading methods pass over.
  Call(const char* operation, const nb::tuple& arguments, bool dispatched, const char* first_name,
       std::size_t first_place = 0);

  const char* operation() const { return operation_; }
  const Tensor& first() const { return first_view_; }
  Tensor tensor(const char* name) { return view(name, next()); }
  std::optional<Tensor> optional_tensor(const char* name);
  /// From a list.
  std::vector<Tensor> tensors(const char* name);
  bool last_was_read_only() const { return read_only_; }
  /// Takes the next argument only if it is None.
  bool skip_none();
  bool flag(const char* name);
  int choice(const char* name, std::initializer_list<std::string_view> choices) {
    return place_among(operation_, name, value<std::string_view>(name), choices);
  }

  template <class T>
  T value(const char* name) {
    return cast<T>(name, next());
  }

  template <class T>
  std::optional<T> optional(const char* name) {
    const nb::handle argument = next();
    return argument.is_none() ? std::nullopt : std::optional(cast<T>(name, argument));
  }

  /// Whether PyTorch has to see this call as an operator; the views are then meaningless. That costs 10 us or more,
  /// so plain eager calls avoid it.
  bool needs_dispatcher() const { return needs_dispatcher_; }

  /// Whether the two could share their launches and scratch memory.
  bool is_like(const Call& other) const {
    return &type_ == &other.type_ && stream_ == other.stream_ && first().device() == other.first().device();
  }

  /// Adds a result. With the first array's shape and type, it may keep that array's order of axes in memory.
  Tensor result(const Dims& shape, DType dtype, bool keep_order = true);
  Stream stream() { return {stream_, this}; }
  Workspace workspace_for(const Plan& plan);

  /// Does the work without the GIL. Gives the one result, a tuple of any other number, or None for the dispatcher.
  template <class Work>
  nb::object run(const Work& work) {
    if (needs_dispatcher_) return nb::none();
    {
      const nb::gil_scoped_release unlocked;
      work();
    }
    return finish();
  }

  nb::object finish();

  void* allocate(std::size_t bytes, Device device, CUstream_st* stream) override;
  /// The memory goes back to the library, in stream order, when the call ends.
  void release(void* /*memory*/, Device /*device*/, CUstream_st* /*stream*/) noexcept override {}

 private:
  nb::handle next();

  template <class T>
  T cast(const char* name, nb::handle argument) const {
    T value{};
    if (nb::try_cast(argument, value) || needs_dispatcher_) return value;
    wrong_type(name, argument,
               std::is_integral_v<T>                 ? "an integer"
               : std::is_floating_point_v<T>         ? "a number"
               : std::is_same_v<T, std::string_view> ? "text"
                                                     : "numbers");
  }

  [[noreturn]] void wrong_type(const char* name, nb::handle argument, const char* expected) const;
  Tensor view(const char* name, nb::handle array);
  Tensor read(const char* name, nb::handle array, const ArrayType& type);
  Tensor read_capsule(const char* name, nb::handle array);
  Tensor convert(const char* name, const DLTensor& tensor) const;
  nb::object make_array(const Dims& shape, DType dtype) const;

  const char* operation_;
  const nb::tuple& arguments_;
  std::size_t first_place_, taken_ = 0;
  nb::handle first_;
  const ArrayType& type_;
  bool may_dispatch_, needs_dispatcher_ = false, read_only_ = false;
  CUstream_st* stream_ = nullptr;
  std::vector<nb::object> kept_;
  std::vector<nb::object> results_;
  Tensor first_view_;
};

}  // namespace warploom::python
