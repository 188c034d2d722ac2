// What the references of attention and of its gradients share.
#pragma once

#include <limits>

#include "expr/program.hpp"
#include "ops/attention/problem.hpp"

namespace warploom::attention_ops {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity(),
                        kNaN = std::numeric_limits<double>::quiet_NaN();

/// One sequence's place along one side.
struct Span {
  std::int64_t start = 0, reserved = 0, length = 0;
  bool ordered = true, valid = true;
};

Span span_of(const Lengths& side, int batch);

/// One head of one sequence as a row-major matrix.
std::vector<double> widen(const Coded& tensor, int batch, int head, const Span& span);

/// Scales and rounds a result, and keeps its largest magnitude, which making one clears.
class Encoder {
 public:
  /// For element `place` of each of these.
  Encoder(const std::optional<Tensor>& scales, const std::optional<Tensor>& amax, int place);

  /// Any thread may call these.
  void measure(double value) const;
  void store(double value, DType type, void* address) const;

 private:
  double scale_;
  std::optional<Tensor> amax_;
};

double dot_product(const double* a, const double* b, std::int64_t length);

/// The scores of one head of one sequence. Each thread needs a copy of its own.
class HeadScores {
 public:
  /// Gives `formula` the variables of the score rule.
  static ExprProgram program_for(const Problem& problem, const Expr& formula);

  explicit HeadScores(const Problem& problem);
  /// `q` and `k` come from `widen`.
  void select(int batch, int head, std::span<const double> q, std::span<const double> k);

  /// Those within the window.
  std::pair<std::int64_t, std::int64_t> keys_of(std::int64_t row) const;
  /// It is -inf if a mask hides it.
  double score(std::int64_t row, std::int64_t key);
  /// Those of the last score that was not hidden.
  std::span<const double> variables() const { return variables_; }
  double dropout_factor(std::int64_t row, std::int64_t key) const;

 private:
  std::int64_t diagonal(std::int64_t row) const { return row + (problem_.top_left ? 0 : keys_ - queries_); }

  const Problem& problem_;
  ExprProgram score_rule_, mask_rule_;
  int batch_ = 0, head_ = 0;
  std::span<const double> q_, k_;
  std::int64_t queries_ = 0, keys_ = 0;
  std::array<double, 12> variables_{};
};

}  // namespace warploom::attention_ops
