#pragma once

#include <dlpack/dlpack.h>
#include <nanobind/nanobind.h>

#include <optional>
#include <vector>

#include "warploom/plan.hpp"
#include "warploom/stream.hpp"

namespace warploom::python {

namespace nb = nanobind;

/// Lends one call views of Python arrays, with the stream and the allocator of the array that leads the call.
class Call final : public Allocator {
 public:
  /// `framework` is the leader's adapter from _frameworks.py.
  Call(const char* operation, nb::handle framework, nb::handle leader);

  Tensor view(const char* name, nb::handle array);
  /// Nothing for None.
  std::optional<Tensor> optional_view(const char* name, nb::handle array);
  Stream stream() { return {stream_, this}; }
  Workspace workspace_for(const Plan& plan);

  void* allocate(std::size_t bytes, Device device, CUstream_st* stream) override;
  /// The memory goes back to the framework, in stream order, when the call ends.
  void release(void* /*memory*/, Device /*device*/, CUstream_st* /*stream*/) noexcept override {}

 private:
  Tensor convert(const char* name, const DLTensor& tensor) const;
  Tensor view_through_capsule(const char* name, nb::handle array);

  const char* operation_;
  nb::handle framework_, leader_;
  const DLPackExchangeAPI* exchange_;
  CUstream_st* stream_ = nullptr;
  std::vector<nb::object> kept_;
};

}  // namespace warploom::python
