#include "runtime/kernel_source.hpp"

#include <fmt/format.h>

#include "core/device_type.hpp"

namespace warploom {

KernelSource& KernelSource::constant(std::string_view field, int value) {
  return function(fmt::format("  static constexpr int {} = {};\n", field, value));
}

KernelSource& KernelSource::constant(std::string_view field, bool value) {
  return function(fmt::format("  static constexpr bool {} = {};\n", field, value));
}

KernelSource& KernelSource::type(std::string_view field, std::string_view device_type) {
  return function(fmt::format("  using {} = {};\n", field, device_type));
}

KernelSource& KernelSource::type(std::string_view field, DType element) { return type(field, device_type(element)); }

KernelSource& KernelSource::constant(std::string_view field, std::string_view type, int value) {
  return function(fmt::format("  static constexpr {0} {1} = static_cast<{0}>({2});\n", type, field, value));
}

KernelSource& KernelSource::nested(std::string_view field, const KernelSource& fields) {
  return function(fmt::format("  struct {} {{\n{}  }};\n", field, fields.members_));
}

KernelSource& KernelSource::function(std::string_view code) {
  members_ += code;
  return *this;
}

KernelSource& KernelSource::include(std::string_view file) {
  includes_ += fmt::format("#include \"{}\"\n", file);
  return *this;
}

std::string KernelSource::text() const {
  return fmt::format(
      "#include \"device/math.cuh\"\n{}\nnamespace warploom::device {{\nstruct Config {{\n{}}};\n}}\n\n#include "
      "\"{}\"\n",
      includes_, members_, file_);
}

}  // namespace warploom
