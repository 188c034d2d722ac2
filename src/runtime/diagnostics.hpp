#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <chrono>
#include <string>
#include <string_view>

namespace warploom {

/// The value of an environment variable, or "".
std::string environment(const char* name);

/// Whether WARPLOOM_LOG asks for each choice to be written to standard error.
bool logging();

template <class... Values>
void log_line(fmt::format_string<Values...> format, Values&&... values) {
  if (logging())
    std::fputs(("warploom: " + fmt::format(format, std::forward<Values>(values)...) + "\n").c_str(), stderr);
}

/// A range on a profiler's timeline. Next to free when no profiler is attached.
class ProfilerRange {
 public:
  explicit ProfilerRange(const char* name);
  ~ProfilerRange();
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;
};

class Stopwatch {
 public:
  /// Microseconds since the last lap, or since construction.
  double lap() {
    const auto previous = start_;
    start_ = std::chrono::steady_clock::now();
    return std::chrono::duration<double, std::micro>(start_ - previous).count();
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace warploom
