#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "warploom/error.hpp"

namespace warploom {

template <class... Values>
[[noreturn]] void fail(ErrorKind kind, fmt::format_string<Values...> format, Values&&... values) {
  throw Error(kind, fmt::format(format, std::forward<Values>(values)...));
}

template <class... Values>
[[noreturn]] void reject(fmt::format_string<Values...> format, Values&&... values) {
  fail(ErrorKind::invalid_argument, format, std::forward<Values>(values)...);
}

}  // namespace warploom
