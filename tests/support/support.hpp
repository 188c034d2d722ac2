#pragma once

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <functional>
#include <random>

#include "warploom/warploom.hpp"

namespace warploom::test {

bool simulated();
bool on_hopper();

/// Succeeds if `call` throws an `Error` of this kind whose message holds `text`.
testing::AssertionResult fails_with(std::string_view text, const std::function<void()>& call,
                                    ErrorKind kind = ErrorKind::invalid_argument);

/// Compiles `body` as a kernel's statements and runs it. It sees `u32* data`, `map`, `shared` (1 KiB-aligned bytes),
/// `thread` and every device header. Returns `data` afterwards.
struct Probe {
  std::string body;
  std::vector<std::uint32_t> data = std::vector<std::uint32_t>(32);
  int threads = 32, cluster_size = 1;
  std::optional<Tensor> mapped{};  ///< What `map` describes, in boxes of `box_rows` by 128 bytes.
  int box_rows = 8;
  std::string declarations{};

  std::vector<std::uint32_t> run() const;
};

class Random {
 public:
  explicit Random(unsigned seed) : generator_(seed) {}

  int between(int low, int high) { return low + static_cast<int>(generator_() % (high - low + 1)); }
  bool chance(double probability) { return between(0, 999) < 1000 * probability; }
  double normal() { return normal_(generator_); }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[between(0, static_cast<int>(choices.size()) - 1)];
  }

  /// Changes, cuts, repeats or inserts a few bytes.
  std::string damaged(std::string bytes) {
    const auto at = static_cast<std::size_t>(between(0, std::min<int>(std::ssize(bytes) - 1, pick({200, 1 << 20}))));
    switch (between(0, 3)) {
      case 0: return bytes.substr(0, at);
      case 1: return bytes.insert(at, bytes.substr(at, between(1, 40)));
      case 2: return bytes.insert(at, pick({1, 100'000}), '[');
      default: bytes[at] = static_cast<char>(bytes[at] ^ between(1, 255)); return bytes;
    }
  }

 private:
  std::mt19937 generator_;
  std::normal_distribution<double> normal_;
};

}  // namespace warploom::test
