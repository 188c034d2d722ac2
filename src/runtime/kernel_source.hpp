#pragma once

#include <string>
#include <string_view>

#include "warploom/dtype.hpp"

namespace warploom {

/// The generated part of a kernel: a `Config` struct with named fields, followed by an include of the template.
class KernelSource {
 public:
  /// `file` is an embedded file that defines the entry point WL_KERNEL_NAME in terms of `Config`.
  KernelSource(std::string_view name, std::string_view file) : name_(name), file_(file) {}

  /// For `nested`.
  KernelSource() = default;

  KernelSource& constant(std::string_view field, int value);
  /// An enumerator of `type`.
  KernelSource& constant(std::string_view field, std::string_view type, int value);
  KernelSource& constant(std::string_view field, bool value);
  KernelSource& type(std::string_view field, std::string_view device_type);
  KernelSource& type(std::string_view field, DType element);
  /// A member function, as `ExprProgram::device_function` prints it.
  KernelSource& function(std::string_view code);

  /// An embedded file that the fields need.
  KernelSource& include(std::string_view file);
  /// A struct inside the config, with the fields of `fields`.
  KernelSource& nested(std::string_view field, const KernelSource& fields);

  const std::string& name() const { return name_; }
  std::string text() const;

 private:
  std::string name_, file_, includes_, members_;
};

}  // namespace warploom
