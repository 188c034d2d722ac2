#include "core/elements.hpp"
#include "ops/attention/reference.hpp"
#include "ops/attention/score_rule.hpp"

namespace warploom::attention_ops {
namespace {

std::span<const std::string> variable_names() {
  static const std::array<std::string, 12> names{"dot",   "bias", "slope", "distance", "batch",   "head",
                                                 "query", "key",  "lead",  "scale",    "softcap", "scale_over_softcap"};
  return names;
}

}  // namespace

Span span_of(const Lengths& side, int batch) {
  Span span{.reserved = side.capacity};
  if (side.offsets) {
    const auto begin = static_cast<std::int64_t>(get(*side.offsets, batch));
    const auto end = static_cast<std::int64_t>(get(*side.offsets, batch + 1));
    span.start = side.packed ? begin : 0;
    span.reserved = end - begin;
    span.ordered = begin >= 0 && begin <= end && span.start + span.reserved <= side.capacity;
  }
  span.length = side.lengths ? static_cast<std::int64_t>(get(*side.lengths, batch)) : span.reserved;
  span.valid = span.ordered && span.length >= 0 && span.length <= std::min<std::int64_t>(span.reserved, side.longest);
  return span;
}

std::vector<double> widen(const Coded& tensor, int batch, int head, const Span& span) {
  const device::CodedView view = tensor.view();
  const auto element = [](const Tensor& x, std::int64_t offset) {
    return load_element(x.dtype(), static_cast<const std::byte*>(x.data()) + offset * size_of(x.dtype()));
  };
  if (tensor.codes.size(0) == 1) batch = 0;
  std::vector<double> matrix(span.length * view.channels);
  for (std::int64_t i = 0; i < std::ssize(matrix); ++i) {
    const auto position = static_cast<int>(span.start + i / view.channels),
               channel = static_cast<int>(i % view.channels);
    matrix[i] = element(tensor.codes, view.code_offset(batch, position, head, channel));
    if (tensor.scales) matrix[i] *= element(*tensor.scales, view.scale_offset(batch, position, head, channel));
  }
  return matrix;
}

Encoder::Encoder(const std::optional<Tensor>& scales, const std::optional<Tensor>& amax, int place)
    : scale_(scales ? get(*scales, place) : 1) {
  if (!amax) return;
  amax_ = amax->select(0, place);
  put(0, *amax_);
}

void Encoder::measure(double value) const {
  if (!amax_) return;
#pragma omp critical(warploom_amax)
  if (std::abs(value) > get(*amax_) || std::isnan(value)) put(std::abs(value), *amax_);
}

void Encoder::store(double value, DType type, void* address) const {
  measure(value);
  store_element(type, address, type == i8 ? std::nearbyint(value / scale_) : value / scale_);
}

double dot_product(const double* a, const double* b, std::int64_t length) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (std::int64_t i = 0; i < length; ++i) sum += a[i] * b[i];
  return sum;
}

ExprProgram HeadScores::program_for(const Problem& problem, const Expr& formula) {
  return {formula, variable_names(), problem.tables};
}

HeadScores::HeadScores(const Problem& problem)
    : problem_(problem),
      score_rule_(program_for(problem, score_body(problem.traits))),
      mask_rule_(problem.traits.mask_mod ? problem.traits.mask_mod->body : Expr(true), variable_names(),
                 std::span(problem.tables).subspan(problem.traits.score_mod.tables())) {}

void HeadScores::select(int batch, int head, std::span<const double> q, std::span<const double> k) {
  batch_ = batch;
  head_ = head;
  q_ = q;
  k_ = k;
  queries_ = std::ssize(q) / problem_.traits.key_channels;
  keys_ = std::ssize(k) / problem_.traits.key_channels;
}

std::pair<std::int64_t, std::int64_t> HeadScores::keys_of(std::int64_t row) const {
  const std::int64_t begin = std::max<std::int64_t>(diagonal(row) - problem_.window_left, 0);
  return {begin, std::max(std::min(diagonal(row) + problem_.window_right + 1, keys_), begin)};
}

double HeadScores::score(std::int64_t row, std::int64_t key) {
  const Problem& p = problem_;
  const int state = p.block_mask
                        ? static_cast<int>(get(*p.block_mask, batch_, head_, row / kMaskBlock, key / kMaskBlock))
                        : device::kPartial;
  if (state == device::kEmpty || (state != device::kFull && p.mask && get(*p.mask, batch_, head_, row, key) == 0))
    return -kInfinity;
  const std::int64_t depth = p.traits.key_channels, position = p.traits.paged() ? row + keys_ - queries_ : row;
  const auto real = [](std::int64_t whole) { return static_cast<double>(whole); };
  variables_ = {dot_product(&q_[row * depth], &k_[key * depth], depth),
                p.bias ? get(*p.bias, batch_, head_, row, key) : 0,
                p.alibi_slopes ? get(*p.alibi_slopes, batch_, head_) : 0,
                real(key - diagonal(row)),
                real(batch_),
                real(head_),
                real(position),
                real(key),
                real(key - position),
                p.scale,
                p.softcap,
                p.scale / p.softcap};
  if (state != device::kFull && mask_rule_.evaluate(variables_) == 0) return -kInfinity;
  return score_unit(p) * score_rule_.evaluate(variables_);
}

double HeadScores::dropout_factor(std::int64_t row, std::int64_t key) const {
  const Problem& p = problem_;
  if (p.dropout_mask) return get(*p.dropout_mask, batch_, head_, row, key) * p.dropout_scale();
  if (!p.dropout_seed) return 1;
  const device::Philox draws = device::dropout_draws(p.dropout_seed.at(0, 0, 0), batch_, head_, row, key);
  const std::uint32_t draw = draws.words[row / 8 % 2 + key / 8 % 2 * 2] >> key % 2 * 16 & 0xffff;
  return draw >= p.dropout_threshold() ? p.dropout_scale() : 0;
}

}  // namespace warploom::attention_ops
