#pragma once

#include <dlpack/dlpack.h>
#include <nanobind/nanobind.h>

#include "warploom/tensor.hpp"

namespace warploom::python {

namespace nb = nanobind;

/// What is known of one Python type of array. Looked up once and kept.
struct ArrayType {
  static const ArrayType& of(nb::handle array);

  /// Whether PyTorch is recording or intercepting calls in this thread. Only for its tensors.
  bool torch_is_watching() const;
  /// Whether this tensor means more to PyTorch than the values in its memory.
  bool torch_must_see(nb::handle tensor, const Tensor& view) const;

  /// The C table through which arrays are read without any Python call, if the type has one.
  const DLPackExchangeAPI* exchange = nullptr;
  /// The adapter from _frameworks.py, and what a warm call needs of it. Null for an unknown library.
  nb::handle framework, empty_like, finish, watchers, grad_enabled;
  bool is_torch = false, is_plain = false;
};

}  // namespace warploom::python
