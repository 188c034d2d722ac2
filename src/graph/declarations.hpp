#pragma once

#include "graph/tuning.hpp"

namespace warploom::graph {

/// Prints a kernel's accesses and reduction rules, and collects the arguments that their formulas read.
class Declarations {
 public:
  Declarations(const Program& program, std::span<const Buffer> buffers, const Tuning& tuning)
      : program_(program), buffers_(buffers), tuning_(tuning) {}

  /// The number of the argument that has this value.
  int word(const Index& value);
  /// Both read a `Place` named `at`.
  std::string index_code(const Index& index);
  std::string wanted_code(const Access& access);

  /// See kernel/access.cuh and kernel/reductions.cuh.
  void add_access(const std::string& name, const Access& access, Expr::Type type, bool copies = false);
  void add_rule(const std::string& name, const Expr::Node& node, Grain grain, bool folds_batch = false);

  const std::string& text() const { return text_; }
  const Indices& words() const { return words_; }
  int staged_bytes() const { return staged_bytes_; }

 private:
  const Program& program_;
  std::span<const Buffer> buffers_;
  const Tuning& tuning_;
  std::string text_;
  Indices words_;
  int staged_bytes_ = 0;
};

}  // namespace warploom::graph
