// A cache on the CPU. Quantising happens in float and in a warp's order, so the bytes equal a GPU's.
#include <array>
#include <atomic>
#include <cstring>

#include "core/hadamard.hpp"
#include "core/small_float.hpp"
#include "core/threads.hpp"
#include "ops/kv_cache/cache_call.hpp"

namespace warploom::cache_ops {
namespace {

using device::Pool;

/// WarpRow's arithmetic.
struct LaneRow {
  int size() const { return static_cast<int>(values.size()); }

  template <class Step, class Combine>
  float reduce(float start, const Step& step, const Combine& combine) const {
    std::array<float, 32> lanes{};
    lanes.fill(start);
    for (std::size_t i = 0; i < values.size(); ++i) lanes[i / 2 % 32] = step(lanes[i / 2 % 32], values[i]);
    for (int distance = 1; distance < 32; distance *= 2) {
      for (int lane = 0; lane < 32; lane += 2 * distance) lanes[lane] = combine(lanes[lane], lanes[lane + distance]);
    }
    return lanes[0];
  }

  std::vector<float> values;
};

const SmallFloat& number_format(const CacheTraits& traits) { return traits.element == bf16 ? kBfloat16 : kFloat16; }

std::uint8_t* element_at(const device::Strided& view, DType type, int batch, int head, int row, int column = 0) {
  return static_cast<std::uint8_t*>(view.data) +
         (batch * view.batch + head * view.head + row * view.row + column * view.column) * size_of(type);
}

void store_row(const CacheTraits& traits, const Pool& pool, int page, int head, int slot,
               const std::vector<double>& values) {
  const int format = static_cast<int>(traits.format), channels = static_cast<int>(values.size());
  if (format == device::kPlain) {
    for (int c = 0; c < channels; ++c)
      store_element(traits.element, element_at(pool.rows, traits.element, page, head, slot, c), values[c]);
    return;
  }
  LaneRow row{{values.begin(), values.end()}};
  if (format == device::kInt4) spread_outliers(row.values);
  const SmallFloat& type = number_format(traits);
  const device::RowScale fit = device::fit_row(
      format, row, [&](float x) { return static_cast<float>(type.decode(type.encode(x))); }, traits.element == bf16);
  std::uint8_t* codes = element_at(pool.rows, traits.element, page, head, slot);
  std::memset(codes, 0, channels * device::code_bits(format) / 8);
  for (int c = 0; c < channels; ++c) {
    const std::uint32_t code = format == device::kFp8
                                   ? kFloat8E4M3.encode(256.0 * row.values[c] / fit.scale)
                                   : static_cast<std::uint32_t>(fit.integer_code(format, row.values[c]));
    const int bit = device::code_position(format, c);
    codes[bit / 8] |= code << bit % 8;
  }
  *address_of<std::uint32_t>(pool.parameters, page, head, slot) = type.encode(fit.scale) | type.encode(fit.zero) << 16;
}

void raise_flag(const device::CacheArguments& cache) { std::atomic_ref(*cache.error_flag) = 1; }

}  // namespace

std::vector<double> stored_row(const CacheTraits& traits, const Pool& pool, int channels, int page, int head,
                               int slot) {
  const int format = static_cast<int>(traits.format);
  std::vector<double> row(channels);
  if (format == device::kPlain) {
    for (int c = 0; c < channels; ++c)
      row[c] = load_element(traits.element, element_at(pool.rows, traits.element, page, head, slot, c));
    return row;
  }
  const SmallFloat& type = number_format(traits);
  const std::uint8_t* codes = element_at(pool.rows, traits.element, page, head, slot);
  const std::uint32_t parameters = *address_of<std::uint32_t>(pool.parameters, page, head, slot);
  const double scale = type.decode(parameters & 0xffff), zero = type.decode(parameters >> 16);
  for (int c = 0; c < channels; ++c) {
    const int bit = device::code_position(format, c),
              code = codes[bit / 8] >> bit % 8 & ((1 << device::code_bits(format)) - 1);
    row[c] =
        type.decode(type.encode(format == device::kFp8 ? kFloat8E4M3.decode(code) / 256 * scale : code * scale + zero));
  }
  return row;
}

void append_reference(const CacheTraits& traits, device::TokenTraits rope, const device::AppendArguments& arguments) {
  const device::NewTokens& tokens = arguments.tokens;
  rope_ops::for_each_token(arguments.batch, [&](const device::Token& token) {
    if (token.state != device::Token::kReal) return;
    const device::Destination to = destination_of(arguments.cache, tokens, traits.page_size, token);
    if (to.state == device::Destination::kBad) raise_flag(arguments.cache);
    for (int head = 0; to.state == device::Destination::kWrite && head < tokens.keys.heads; ++head) {
      store_row(
          traits, arguments.cache.keys, to.key_page, head, to.slot,
          rope_ops::transformed_row(traits.element, traits.key_channels, tokens.keys, rope, tokens.rope, token, head));
      if (traits.values_in_keys) continue;
      store_row(traits, arguments.cache.values, to.value_page, head, to.slot,
                rope_ops::transformed_row(traits.element, traits.value_channels, tokens.values, {}, tokens.rope, token,
                                          head));
    }
  });
}

void gather_reference(const CacheTraits& traits, const device::GatherArguments& arguments) {
  const auto gather = [&](const Pool& pool, const device::Strided& out, int channels, int sequence, int position,
                          int head) {
    const int length = arguments.lengths[sequence];
    const bool fits = length >= 0 && length <= arguments.capacity, wanted = fits && position < length;
    const int page = wanted ? *pool.table_entry(sequence, position / traits.page_size) : -1;
    const bool bad = !fits || (wanted && !pool.has_page(page));
    if (bad) raise_flag(arguments.cache);
    const std::vector<double> stored = pool.has_page(page)
                                           ? stored_row(traits, pool, channels, page, head, position % traits.page_size)
                                           : std::vector<double>(channels, bad ? NAN : 0);
    std::vector<float> restored(stored.begin(), stored.end());
    if (traits.format == CacheFormat::int4) spread_outliers(restored);
    for (int c = 0; c < channels; ++c) {
      store_element(traits.element, element_at(out, traits.element, sequence, head, position, c),
                    traits.element == f64 ? stored[c] : restored[c]);
    }
  };
#pragma omp parallel for num_threads(loop_threads()) collapse(2)
  for (int sequence = 0; sequence < arguments.sequences; ++sequence) {
    for (int position = 0; position < arguments.positions; ++position) {
      for (int head = 0; head < arguments.heads; ++head) {
        gather(arguments.cache.keys, arguments.keys, traits.key_channels, sequence, position, head);
        gather(arguments.cache.values, arguments.values, traits.value_channels, sequence, position, head);
      }
    }
  }
}

void copy_reference(const CacheTraits& traits, const device::CopyArguments& arguments) {
  const int format = static_cast<int>(traits.format);
  const Pool &keys = arguments.cache.keys, &values = arguments.cache.values;
  const auto copy_view = [&](const device::Strided& view, DType type, int columns, int from, int to) {
    for (int row = 0; row < arguments.heads * std::int64_t{traits.page_size}; ++row) {
      for (int c = 0; c < columns; ++c) {
        const auto at = [&](int page) {
          return element_at(view, type, page, row / traits.page_size, row % traits.page_size, c);
        };
        std::memmove(at(to), at(from), size_of(type));
      }
    }
  };
  for (int copy = 0; copy < arguments.copies; ++copy) {
    const std::int64_t from = arguments.from.at(0, 0, copy), to = arguments.to.at(0, 0, copy);
    if (!keys.has_page(from) || !keys.has_page(to) || !values.has_page(from) || !values.has_page(to)) {
      raise_flag(arguments.cache);
      continue;
    }
    for (const Pool* pool : {&keys, &values}) {
      const int channels = pool == &keys ? traits.key_channels : traits.value_channels;
      copy_view(pool->rows, traits.element, channels * device::code_bits(format) / 16, static_cast<int>(from),
                static_cast<int>(to));
      if (format != device::kPlain) copy_view(pool->parameters, i32, 1, static_cast<int>(from), static_cast<int>(to));
    }
  }
}

}  // namespace warploom::cache_ops
