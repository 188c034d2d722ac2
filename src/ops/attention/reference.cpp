// Attention on the CPU, a row at a time, in double.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <vector>

#include "core/elements.hpp"
#include "core/hadamard.hpp"
#include "core/threads.hpp"
#include "ops/attention/reference.hpp"
#include "runtime/gpu.hpp"

namespace warploom::attention_ops {
namespace {

struct Row {
  std::vector<double> values;
  double maximum, sum;
};

struct Encoders {
  Encoder out, weights;
};

void write_row(const Problem& p, const Encoders& encoders, int batch, std::int64_t position, int head, const Row& row) {
  const device::CodedView view = Coded{.codes = p.out, .interleaved = p.traits.interleaved_output}.view();
  for (int c = 0; c < view.channels; ++c) {
    const std::int64_t offset = view.code_offset(batch, static_cast<int>(position), head, c);
    encoders.out.store(row.values[c], p.out.dtype(),
                       static_cast<std::byte*>(p.out.data()) + offset * size_of(p.out.dtype()));
  }
  if (p.lse) put(row.maximum + std::log(row.sum), *p.lse, batch, head, position);
  if (p.row_max) put(row.maximum, *p.row_max, batch, head, position);
  if (p.row_sum) put(row.sum, *p.row_sum, batch, head, position);
}

void fill_rows(const Problem& p, const Encoders& encoders, int batch, std::int64_t begin, std::int64_t end,
               bool broken) {
  const Row row{std::vector(p.out.size(3), broken ? kNaN : 0), broken ? kNaN : -kInfinity, broken ? kNaN : 0};
  for (std::int64_t position = begin; position < end; ++position) {
    for (int head = 0; head < p.heads; ++head) write_row(p, encoders, batch, position, head, row);
  }
  if (broken) std::atomic_ref(*index_error_flag(cpu)) = 1;
}

/// One head of one sequence from a cache, as it is stored. Keys before `first` are not read.
std::vector<double> widen_cached(const Problem& p, const device::Pool& pool, int channels, int batch, int head,
                                 std::int64_t first, std::int64_t length) {
  const int page_size = p.traits.page_size;
  std::vector<double> matrix(length * channels, kNaN);
  for (std::int64_t key = first; key < length; ++key) {
    const int page = *pool.table_entry(batch, static_cast<int>(key / page_size));
    if (pool.has_page(page)) {
      std::ranges::copy(cache_ops::stored_row(p.traits, pool, channels, page, head, static_cast<int>(key % page_size)),
                        matrix.begin() + key * channels);
    } else {
      std::atomic_ref(*index_error_flag(cpu)) = 1;
    }
  }
  return matrix;
}

/// Rounds weights as the kernel for 8-bit inputs does: to 8 bits, by the largest of their block of keys.
void round_weights(std::span<double> weights, std::int64_t first_key, DType inputs) {
  for (std::size_t begin = 0, count = 0; begin < weights.size(); begin += count) {
    count =
        std::min<std::size_t>(device::kScaleBlock - (first_key + begin) % device::kScaleBlock, weights.size() - begin);
    const double step = std::ranges::max(weights.subspan(begin, count)) / (inputs == i8 ? 255 : 448);
    for (double& weight : weights.subspan(begin, step > 0 ? count : 0)) {
      std::uint8_t code = 0;
      store_element(e4m3, &code, weight / step);
      weight = step * (inputs == i8 ? std::nearbyint(weight / step) : load_element(e4m3, &code));
    }
  }
}

void attend_head(const Problem& p, const Encoders& encoders, int batch, int head, const Span& queries,
                 const std::vector<double>& k, const std::vector<double>& v, HeadScores rule) {
  const std::int64_t width = p.traits.value_channels;
  const std::vector<double> q = widen(p.input(0), batch, head, queries);
  const double sink = p.sinks ? get(*p.sinks, 0, head) : -kInfinity;
  rule.select(batch, head, q, k);

#pragma omp parallel for num_threads(loop_threads()) schedule(dynamic, 8) firstprivate(rule) if (queries.length > 8)
  for (std::int64_t i = 0; i < queries.length; ++i) {
    const auto [begin, end] = rule.keys_of(i);
    std::vector<double> scores(end - begin);
    Row row{std::vector<double>(width), sink, 0};
    for (std::int64_t j = begin; j < end; ++j) {
      scores[j - begin] = rule.score(i, j);
      row.maximum = std::max(row.maximum, scores[j - begin]);
    }
    if (sink != -kInfinity) row.sum = std::exp(sink - row.maximum);
    std::vector<double> weights(scores.size());
    for (std::size_t j = 0; j < scores.size(); ++j)
      row.sum += weights[j] = scores[j] == -kInfinity ? 0 : std::exp(scores[j] - row.maximum);
    if (p.amax && row.sum > 0 && !scores.empty())
      encoders.weights.measure(std::exp(std::ranges::max(scores) - row.maximum) / row.sum);
    if (p.traits.scaling == device::kByHead) round_weights(weights, begin, p.q.dtype());
    for (std::int64_t j = begin; j < end; ++j) {
      if (scores[j - begin] == -kInfinity) continue;
      const double kept = weights[j - begin] * rule.dropout_factor(i, j);
#pragma omp simd
      for (std::int64_t c = 0; c < width; ++c) row.values[c] += kept * v[j * width + c];
    }
    for (double& value : row.values) value = row.sum == 0 ? 0 : value / row.sum;
    if (p.traits.format == CacheFormat::int4) spread_outliers(row.values);
    write_row(p, encoders, batch, queries.start + i, head, row);
  }
}

void attend_sequence(const Problem& p, const Encoders& encoders, int batch, const Span& queries, const Span& keys,
                     const HeadScores& rule) {
  const std::int64_t first_key =
      std::max<std::int64_t>((p.top_left ? 0 : keys.length - queries.length) - p.window_left, 0);
  std::vector<double> k, v;
  for (int head = 0; head < p.heads; ++head) {
    const auto refresh = [&](std::vector<double>& matrix, const Coded& tensor, const device::Pool& pool, int channels) {
      const auto group = static_cast<int>(p.heads / tensor.codes.size(2));
      if (head % group != 0) return;
      matrix = p.traits.paged() ? widen_cached(p, pool, channels, batch, head / group, first_key, keys.length)
                                : widen(tensor, batch, head / group, keys);
    };
    refresh(k, p.input(1), p.pools.keys, p.traits.key_channels);
    refresh(v, p.input(2), p.pools.values, p.traits.value_channels);
    attend_head(p, encoders, batch, head, queries, k, v, rule);
  }
}

void attend_batch(const Problem& p) {
  const Encoders encoders{{p.out_scale, p.amax, 0}, {{}, p.amax, 1}};
  if (p.out.element_count() == 0) return;
  if (p.queries.packed) {
    for (int entry = 0; entry < p.batch; ++entry) {
      if (!span_of(p.queries, entry).ordered) return fill_rows(p, encoders, 0, 0, p.queries.capacity, true);
    }
    const Span last = span_of(p.queries, p.batch - 1);
    fill_rows(p, encoders, 0, 0, span_of(p.queries, 0).start, false);
    fill_rows(p, encoders, 0, last.start + last.reserved, p.queries.capacity, false);
  }
  const HeadScores rule(p);
  for (int entry = 0; entry < p.batch; ++entry) {
    const Span queries = span_of(p.queries, entry), keys = span_of(p.keys, entry);
    const bool skipped = p.traits.paged() && keys.length == 0;
    const bool valid = queries.valid && keys.valid && (!p.traits.appends || skipped || keys.length >= queries.length);
    const std::int64_t end = p.queries.packed ? queries.start + queries.reserved : p.queries.capacity;
    fill_rows(p, encoders, entry, queries.start + (valid && !skipped ? queries.length : 0), end, !valid);
    if (valid && !skipped && queries.length > 0) attend_sequence(p, encoders, entry, queries, keys, rule);
  }
}

}  // namespace

void Problem::run_reference() const {
  if (traits.appends) cache_ops::append_reference(traits, traits.tokens, append_arguments());
  if (!traits.transforms_queries) return attend_batch(*this);
  // Queries are rounded after their steps, as they are on a GPU.
  std::vector<std::byte> buffer(rotated_query_bytes());
  const Problem rotated = with_rotated_queries(buffer.data());
  rope_ops::rotate_reference(traits.element, traits.key_channels, traits.tokens, traits.format == CacheFormat::int4,
                             rotate_arguments(rotated.q));
  attend_batch(rotated);
}

}  // namespace warploom::attention_ops
