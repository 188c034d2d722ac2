// What a quantised row is. Shared by kernels and the CPU reference, which therefore choose the same codes.
//
// A row is its codes and one word of parameters: the scale in the low half and the zero in the high half, each of the
// cache's 16-bit type.
//   int8, int4   value = code * scale + zero, rounded once. An int4 row is stored after device/hadamard.cuh.
//   fp8          value = E4M3(code) / 256 * scale, where the scale is a power of two.
// Within a word of codes, channels 2j and 2j + 1 lie at bit j * bits of the low and the high half. One mask then yields
// a pair, whether the word is read along channels or, transposed, along tokens.
#pragma once

#include "device/types.cuh"

namespace warploom::device {

/// The values of `warploom::CacheFormat`.
enum Format { kPlain, kFp8, kInt8, kInt4 };

WL_SHARED constexpr int code_bits(int format) { return format == kInt4 ? 4 : format == kPlain ? 16 : 8; }

/// The bit at which a channel's code starts, counted from the start of the row.
WL_SHARED constexpr int code_position(int format, int channel) {
  const int bits = code_bits(format), per_word = 32 / bits;
  return channel / per_word * 32 + channel % 2 * 16 + channel % per_word / 2 * bits;
}

struct RowScale {
  float scale, zero;
  float inverse = scale == 0 ? 0 : 1 / scale;

  WL_SHARED float integer_code(int format, float value) const {
    return fminf(fmaxf(rintf((value - zero) * inverse), 0), format == kInt4 ? 15 : 255);
  }
};

/// Chooses a row's parameters. `Row` has WarpRow's `size` and `reduce`; `round` rounds to the cache's type.
/// A NaN, an infinity or a magnitude of 2^58 or more makes the whole row NaN; see `Codec::kUnit`.
template <class Row, class Round>
WL_SHARED RowScale fit_row(int format, const Row& row, const Round& round, bool bfloat) {
  const float smallest = bfloat ? 0x1p-126F : 0x1p-24F, largest = bfloat ? 0x1p127F : 0x1p15F;
  const auto add = [](float a, float b) { return a + b; };
  const auto lower = [](float a, float b) { return fminf(a, b); };
  const auto higher = [](float a, float b) { return fmaxf(a, b); };
  const float poison = row.reduce(
      0, [](float total, float x) { return fmaf(x * 0x1p70F, 0, total); }, add);
  const float low = row.reduce(0x1.fffffep127F, lower, lower), high = row.reduce(-0x1.fffffep127F, higher, higher);
  if (format == kFp8) {
    // E4M3 reaches 448, which is 1.75 * 256.
    int exponent = 0;
    const float mantissa = frexpf(fmaxf(-low, high), &exponent);
    return {fminf(fmaxf(ldexpf(1, mantissa > 0.875F ? exponent : exponent - 1), smallest), largest) + poison, 0};
  }
  RowScale fit{round(fmaxf(high - round(low), 0) * (format == kInt4 ? 1.0F / 15 : 1.0F / 255)), round(low)};
  // Sixteen levels are too few to spend two on the extremes. Least squares moves them to where the values are.
  WL_NO_UNROLL for (int pass = 0; pass < (format == kInt4 ? 2 : 0); ++pass) {
    const auto code = [&](float x) { return fit.integer_code(format, x); };
    const auto count = static_cast<float>(row.size());
    const float codes = row.reduce(
        0, [&](float total, float x) { return total + code(x); }, add);
    const float squares = row.reduce(
        0, [&](float total, float x) { return fmaf(code(x), code(x), total); }, add);
    const float values = row.reduce(
        0, [&](float total, float x) { return total + (x - fit.zero); }, add);
    const float products = row.reduce(
        0, [&](float total, float x) { return fmaf(code(x), x - fit.zero, total); }, add);
    const float spread = fmaf(count, squares, -(codes * codes));
    if (spread > 0) {
      const float scale = round(fmaf(count, products, -(codes * values)) / spread);
      fit = {scale, round(fmaf(fmaf(-scale, codes, values), 1 / count, fit.zero))};
    }
  }
  fit.scale += poison;
  return fit;
}

}  // namespace warploom::device
