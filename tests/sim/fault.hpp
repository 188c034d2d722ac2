#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <stdexcept>

namespace sim {

/// Something that the hardware or the driver forbids, or that the simulator does not know.
struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <class... Values>
[[noreturn]] void fault(fmt::format_string<Values...> format, Values&&... values) {
  throw Fault(fmt::format(format, std::forward<Values>(values)...));
}

template <class... Values>
void require(bool condition, fmt::format_string<Values...> format, Values&&... values) {
  if (!condition) fault(format, std::forward<Values>(values)...);
}

}  // namespace sim
