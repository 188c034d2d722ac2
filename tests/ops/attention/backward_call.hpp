#pragma once

#include "ops/attention/scenario.hpp"

namespace warploom::test {

/// A scenario with a gradient for each input that can have one.
class BackwardCall : public AttentionCall {
 public:
  explicit BackwardCall(const Scenario& scenario);

  void ask_only_for_qkv() {
    std::erase_if(gradients_,
                  [](const auto& entry) { return entry.first != "q" && entry.first != "k" && entry.first != "v"; });
  }
  /// Forward and then backward.
  void run(const std::string& engine);
  testing::AssertionResult gradients_match();
  std::vector<double> gradient(const char* name) { return gradients_.at(name).values(Side::device); }

 private:
  void run_backward(Side side, const std::string& engine);

  std::map<std::string, Buffer> gradients_;
};

/// Checks the forward results too.
testing::AssertionResult has_right_gradients(const Scenario& scenario, const std::string& engine);

}  // namespace warploom::test
