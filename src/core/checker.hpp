#pragma once

#include <initializer_list>
#include <optional>
#include <string_view>

#include "core/fail.hpp"
#include "warploom/tensor.hpp"

namespace warploom {

/// Checks one call's arguments. Each message names the operation, the argument, what came and what was expected.
/// A check that passes builds no text.
class Checker {
 public:
  struct Named {
    const char* name;
    const Tensor* tensor;  ///< Null if the argument was not given.
  };

  /// With `planning`, or on a target, addresses may be null.
  Checker(std::string_view operation, Device device, bool planning = false)
      : operation_(operation), device_(device), planning_(planning || device.is_target()) {}

  template <class... Values>
  [[noreturn]] void refuse(fmt::format_string<Values...> format, Values&&... values) const {
    reject("{}: {}", operation_, fmt::format(format, std::forward<Values>(values)...));
  }

  template <class... Values>
  [[noreturn]] void expected(std::string_view name, const Tensor& got, fmt::format_string<Values...> format,
                             Values&&... values) const {
    refuse("{} is {}; expected {}", name, to_string(got), fmt::format(format, std::forward<Values>(values)...));
  }

  /// Checks the device, the address and the type.
  void input(std::string_view name, const Tensor& tensor, std::initializer_list<DType> types) const;
  void input(std::string_view name, const Tensor& tensor, std::initializer_list<DType> types, const Dims& shape) const;
  /// Also checks that no two elements share an address.
  void output(std::string_view name, const Tensor& tensor, DType type, const Dims& shape) const;
  /// Refuses an output that is certain to overwrite another argument. Views that interleave are let through.
  void outputs_apart(std::initializer_list<Named> outputs, std::initializer_list<Named> inputs) const;
  /// A view of `tensor` with `shape`, by NumPy's rules.
  Tensor broadcast(std::string_view name, const Tensor& tensor, const Dims& shape) const;

 private:
  std::string_view operation_;
  Device device_;
  bool planning_;
};

/// For `Checker::Named`.
inline const Tensor* given(const std::optional<Tensor>& tensor) { return tensor ? &*tensor : nullptr; }

/// The addresses from a tensor's lowest element to the end of its highest. It must not be empty.
std::pair<std::intptr_t, std::intptr_t> byte_range(const Tensor& tensor);

/// Whether the address and every stride but the last are multiples of `bytes`, and the last axis is contiguous.
bool has_aligned_rows(const Tensor& tensor, int bytes);

}  // namespace warploom
