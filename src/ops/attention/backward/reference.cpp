// Attention's gradients on the CPU, a head at a time, in double.
#include "ops/attention/reference.hpp"

#include <atomic>

#include "core/elements.hpp"
#include "core/threads.hpp"
#include "expr/table.hpp"
#include "ops/attention/backward/problem.hpp"
#include "ops/attention/score_rule.hpp"
#include "runtime/gpu.hpp"
#include "runtime/kernel_views.hpp"

namespace warploom::attention_ops {
namespace {

/// A gradient in row-major order, while it is added up.
class Sums {
 public:
  explicit Sums(const Tensor& out)
      : out_(out), values_(out.element_count()), table_(as_table(Tensor(values_.data(), f64, out.shape()))) {}

  template <class... Index>
  double* at(Index... index) const {
    return &table_.at<double>(static_cast<int>(index)...);
  }
  const device::Table& table() const { return table_; }

  void write(const Encoder& encoder = {{}, {}, 0}) const {
    for (std::int64_t i = 0; i < out_.element_count(); ++i) {
      std::int64_t offset = 0;
      for (int axis = 0; axis < out_.rank(); ++axis)
        offset += i / table_.strides[axis] % out_.size(axis) * out_.stride(axis);
      encoder.store(values_[i], out_.dtype(), static_cast<std::byte*>(out_.data()) + offset * size_of(out_.dtype()));
    }
  }

 private:
  Tensor out_;
  std::vector<double> values_;
  device::Table table_;
};

/// The derivatives of a score, for one thread.
struct Derivatives {
  struct OfTable {
    int target;
    ExprProgram value;
    std::vector<ExprProgram> indices{};
  };

  ExprProgram by_dot;
  std::vector<OfTable> terms{};
};

class BackwardReference {
 public:
  explicit BackwardReference(const BackwardProblem& problem)
      : problem_(problem), p_(problem.forward), q_(problem.q), k_(problem.k), v_(problem.v) {
    if (problem.sinks) sinks_.emplace(*problem.sinks);
    for (int target = 0; target < device::kTargets; ++target) {
      if (problem.targets[target]) targets_[target].emplace(*problem.targets[target]);
    }
  }

  void run() {
    const HeadScores scores(p_);
    Derivatives derivatives{HeadScores::program_for(p_, gradient(score_body(p_.traits), Expr::variable("dot")))};
    for (const Term& term : terms_of(problem_.traits)) {
      auto& own = derivatives.terms.emplace_back(
          Derivatives::OfTable{term.target, HeadScores::program_for(p_, term.derivative)});
      for (const Expr& index : term.indices) own.indices.push_back(HeadScores::program_for(p_, index));
    }
    const bool disordered = is_disordered();
    for (int batch = 0; batch < p_.batch; ++batch) {
      const Span queries = span_of(p_.queries, batch), keys = span_of(p_.keys, batch);
      if (disordered || !queries.valid || !keys.valid) {
        spoil(q_, problem_.q, p_.queries, batch, disordered);
        spoil(k_, problem_.k, p_.keys, batch, disordered);
        spoil(v_, problem_.v, p_.keys, batch, disordered);
        continue;
      }
      for (int head = 0; head < p_.heads && queries.length > 0; ++head)
        add_head(batch, head, queries, keys, scores, derivatives);
    }
    for (int which = 0; const Sums* sums : {&q_, &k_, &v_}) sums->write({problem_.scales, problem_.amax, which++});
    if (sinks_) sinks_->write();
    for (const std::optional<Sums>& sums : targets_) {
      if (sums) sums->write();
    }
  }

 private:
  /// Once packed offsets are out of order, no row can be said to belong to any sequence.
  bool is_disordered() const {
    for (int batch = 0; batch < p_.batch; ++batch) {
      if ((p_.queries.packed && !span_of(p_.queries, batch).ordered) ||
          (p_.keys.packed && !span_of(p_.keys, batch).ordered))
        return true;
    }
    return false;
  }

  static void spoil(const Sums& sums, const Tensor& gradient, const Lengths& side, int batch, bool is_disordered) {
    std::atomic_ref(*index_error_flag(cpu)) = 1;
    if (gradient.element_count() == 0) return;
    const Span span = side.packed && !is_disordered ? span_of(side, batch) : Span{.reserved = side.capacity};
    std::fill_n(sums.at(batch, span.start), span.reserved * gradient.size(2) * gradient.size(3), kNaN);
  }

  /// Adds left[row][i] right[i][channel] to the rows of `span`.
  static void add_product(const Sums& sums, int batch, int head, const Span& span, const double* right,
                          std::int64_t width, std::int64_t depth, const double* left, std::int64_t row_stride,
                          std::int64_t depth_stride) {
#pragma omp parallel for num_threads(loop_threads()) if (span.length * depth > 1024)
    for (std::int64_t row = 0; row < span.length; ++row) {
      double* out = sums.at(batch, span.start + row, head);
      for (std::int64_t i = 0; i < depth; ++i) {
        const double factor = left[row * row_stride + i * depth_stride];
        if (factor == 0) continue;
        for (std::int64_t c = 0; c < width; ++c) out[c] += factor * right[i * width + c];
      }
    }
  }

  void add_head(int batch, int head, const Span& queries, const Span& keys, HeadScores scores,
                Derivatives derivatives) const;

  const BackwardProblem& problem_;
  const Problem& p_;
  Sums q_, k_, v_;
  Encoder dots_{{}, problem_.amax, 3};
  std::optional<Sums> sinks_;
  std::array<std::optional<Sums>, device::kTargets> targets_;
};

void BackwardReference::add_head(int batch, int head, const Span& queries, const Span& keys, HeadScores scores,
                                 Derivatives derivatives) const {
  const int key_head = head / static_cast<int>(p_.heads / p_.k.size(2)),
            value_head = head / static_cast<int>(p_.heads / p_.v.size(2));
  const std::int64_t depth = p_.traits.key_channels, width = p_.traits.value_channels;
  const std::optional<Tensor> out_scale = p_.out_scale ? std::optional(with_rank(*p_.out_scale, 4)) : std::nullopt;
  const std::vector<double> q = widen(p_.input(0), batch, head, queries), k = widen(p_.input(1), batch, key_head, keys),
                            v = widen(p_.input(2), batch, value_head, keys),
                            out = widen({p_.out, out_scale}, batch, head, queries),
                            seed = widen(problem_.coded_seed(), batch, head, queries);
  scores.select(batch, head, q, k);
  // The rows go in bands, which keeps memory linear in the length.
  constexpr std::int64_t kBand = 64;
  std::vector<double> weights(kBand * keys.length), gradients(weights.size());
  for (std::int64_t first = 0; first < queries.length; first += kBand) {
    const std::int64_t rows = std::min(kBand, queries.length - first);
    std::ranges::fill(weights, 0);
    std::ranges::fill(gradients, 0);
    // Several rows add to one element of a sink's or a target's gradient.
#pragma omp parallel for num_threads(loop_threads()) \
    firstprivate(scores, derivatives) if (!sinks_ && derivatives.terms.empty() && keys.length > 64)
    for (std::int64_t i = first; i < first + rows; ++i) {
      const auto statistic = [&](const std::optional<Tensor>& tensor) {
        return get(*tensor, batch, head, queries.start + i);
      };
      const double pivot = statistic(p_.row_sum ? p_.row_max : p_.lse), sum = p_.row_sum ? statistic(p_.row_sum) : 1;
      if (pivot == -kInfinity) continue;
      const auto weight_of = [&](double score) { return std::exp(std::min(score - pivot, 0.0)) / sum; };
      const double offset = dot_product(&out[i * width], &seed[i * width], width) -
                            (problem_.lse_seed ? statistic(problem_.lse_seed) : 0);
      if (sinks_) *sinks_->at(head) -= weight_of(get(*p_.sinks, 0, head)) * offset;
      const auto [begin, end] = scores.keys_of(i);
      for (std::int64_t j = begin; j < end; ++j) {
        const double weight = weight_of(scores.score(i, j)), kept = scores.dropout_factor(i, j);
        if (weight == 0) continue;
        const double gradient =
            weight * (kept * dot_product(&seed[i * width], &v[j * width], width) - offset) * score_unit(p_);
        weights[(i - first) * keys.length + j] = weight * kept;
        gradients[(i - first) * keys.length + j] = gradient * derivatives.by_dot.evaluate(scores.variables());
        dots_.measure(gradients[(i - first) * keys.length + j]);
        for (auto& term : derivatives.terms) {
          double* element = targets_[term.target]->at();
          for (int axis = 0; ExprProgram & index : term.indices)
            element +=
                targets_[term.target]->table().step(axis++, static_cast<int>(index.evaluate(scores.variables())));
          *element += gradient * term.value.evaluate(scores.variables());
        }
      }
    }
    add_product(q_, batch, head, {.start = queries.start + first, .length = rows}, k.data(), depth, keys.length,
                gradients.data(), keys.length, 1);
    add_product(k_, batch, key_head, keys, &q[first * depth], depth, rows, gradients.data(), 1, keys.length);
    add_product(v_, batch, value_head, keys, &seed[first * width], width, rows, weights.data(), 1, keys.length);
  }
}

}  // namespace

void BackwardProblem::run_reference() const { BackwardReference(*this).run(); }

}  // namespace warploom::attention_ops
