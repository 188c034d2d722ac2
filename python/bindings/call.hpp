#pragma once

#include <optional>
#include <vector>

#include "array_type.hpp"
#include "warploom/plan.hpp"
#include "warploom/stream.hpp"

namespace warploom::python {

/// A new array, and a view of it.
struct Result {
  nb::object array;
  Tensor view;
};

/// Lends one call views of Python arrays. Results, scratch memory and the stream come from the library of the first.
class Call final : public Allocator {
 public:
  /// `dispatched` says that the call has already been through PyTorch's dispatcher.
  Call(const char* operation, bool dispatched, const char* first_name, nb::handle first);

  const Tensor& first() const { return first_view_; }
  Tensor view(const char* name, nb::handle array);
  /// Nothing for None.
  std::optional<Tensor> optional_view(const char* name, nb::handle array);
  /// Whether PyTorch has to see this call as an operator; the views are then meaningless. That costs 10 us or more,
  /// so plain eager calls avoid it.
  bool needs_dispatcher() const { return needs_dispatcher_; }

  /// Keeps the order of the first array's axes in memory, if the shape and type are its own.
  Result result(const Dims& shape, DType dtype);
  Stream stream() { return {stream_, this}; }
  Workspace workspace_for(const Plan& plan);
  /// Makes the results safe for the library to use.
  void finish() const;

  void* allocate(std::size_t bytes, Device device, CUstream_st* stream) override;
  /// The memory goes back to the library, in stream order, when the call ends.
  void release(void* /*memory*/, Device /*device*/, CUstream_st* /*stream*/) noexcept override {}

 private:
  Tensor read(const char* name, nb::handle array, const ArrayType& type);
  Tensor read_capsule(const char* name, nb::handle array);
  Tensor convert(const char* name, const DLTensor& tensor) const;

  const char* operation_;
  nb::handle first_;
  const ArrayType& type_;
  bool may_dispatch_, needs_dispatcher_ = false;
  CUstream_st* stream_ = nullptr;
  std::vector<nb::object> kept_;
  Tensor first_view_;
};

}  // namespace warploom::python
