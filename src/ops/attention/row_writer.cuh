#pragma once

#include "device/fragment.cuh"
#include "device/warp_row.cuh"
#include "ops/attention/row_end.cuh"

namespace warploom::device {

/// A whole warp calls this. NaN counts as the largest.
WL_DEVICE void raise_amax(u32* amax, float own) {
  const u32 bits = __float_as_uint(fabsf(reduce_across_warp(own, ptx::max_keeping_nan)));
  // A plain read spares most warps the atomic.
  if (lane_index() == 0 && bits > *amax) atomicMax(amax, bits);
}

WL_DEVICE float inverse_scale(const Encoding& encoding) {
  return encoding.scale == nullptr ? 1 : ptx::reciprocal(__ldg(encoding.scale));
}

/// Writes 16 rows, and `kWidth` of their `kChannels`, straight from registers.
template <class T, int kChannels, int kWidth, bool kInterleaved = false>
class RowWriter {
 public:
  WL_DEVICE RowWriter(const Strided& view, const Sequence& sequence, int head, int first_row, int first_channel)
      : view_(view), sequence_(sequence), head_(head), first_row_(first_row), first_channel_(first_channel) {}

  /// With `kChunked`, rows are whole, aligned 16-byte chunks.
  template <bool kRagged, bool kChunked, bool kEncodes = false>
  WL_DEVICE void write(Accumulator<kWidth>& result, const float (&given)[2], const Encoding& encoding = {}) const {
    float factors[2] = {given[0], given[1]};
    if constexpr (kEncodes) {
      if (encoding.amax != nullptr) raise_amax(encoding.amax, largest(result, factors));
      const float inverse = inverse_scale(encoding);
      factors[0] *= inverse, factors[1] *= inverse;
    }
    if constexpr (kRagged) {
      const float filler = kSame<T, i8> ? 0 : padding_value(sequence_);
      const int real_rows = sequence_.queries - first_row_;
      result.for_each(
          [&](float& value, int half, int) { value = thread_row(half) < real_rows ? value * factors[half] : filler; });
    } else {
      result.scale_rows(factors);
    }
    if constexpr (!kChunked) {
      store_elements(result);
    } else if constexpr (sizeof(T) <= 2) {
      store_chunks(result);
    } else {
      store_pairs(result);
    }
  }

 private:
  WL_DEVICE float largest(Accumulator<kWidth>& result, const float (&factors)[2]) const {
    float tops[2] = {};
    result.for_each([&](float value, int half, int column) {
      if (has_channel(first_channel_ + thread_column() + column))
        tops[half] = ptx::max_keeping_nan(tops[half], fabsf(value));
    });
    WL_UNROLL for (int half = 0; half < 2; ++half) tops[half] = first_row_ + thread_row(half) < sequence_.queries
                                                                    ? fabsf(tops[half] * factors[half])
                                                                    : padding_value(sequence_);
    return ptx::max_keeping_nan(tops[0], tops[1]);
  }

  /// Each quad trades values until a thread has 16 adjacent bytes of one row.
  WL_DEVICE void store_chunks(const Accumulator<kWidth>& result) const {
    const int row = first_row_ + thread_row(lane_index() % 2);
    constexpr int kChunk = 16 / sizeof(T);
    const int column = lane_index() / 2 % 2 * kChunk, first_channel = first_channel_ + column;
    T* start = out_row(row);
    Operand<T, kWidth> rounded;
    rounded.round_from(result);
    WL_UNROLL for (int step = 0; step < rounded.kSteps; ++step) {
      u32(&words)[4] = rounded.steps[step];
      transpose_across_quad(words);
      uint4 chunk{words[0], words[1], words[2], words[3]};
      if constexpr (sizeof(T) == 1) {
        chunk = {__byte_perm(words[0], words[1], 0x5410), __byte_perm(words[2], words[3], 0x5410),
                 __byte_perm(words[0], words[1], 0x7632), __byte_perm(words[2], words[3], 0x7632)};
      }
      const int channel = first_channel + 2 * kChunk * step;
      const bool is_own = kWidth % (2 * kChunk) == 0 || column + 2 * kChunk * step < kWidth;
      if (row < sequence_.rows && is_own && has_channel(channel))
        *reinterpret_cast<uint4*>(start + offset_of(channel, 1)) = chunk;
    }
  }

  WL_DEVICE void store_pairs(const Accumulator<kWidth>& result) const {
    WL_UNROLL for (int i = 0; i < kWidth / 2; i += 2) {
      const int row = first_row_ + thread_row(result.half_of(i)),
                channel = first_channel_ + thread_column() + result.column_of(i);
      if (row < sequence_.rows && has_channel(channel))
        *reinterpret_cast<float2*>(out_row(row) + channel) = {result.values[i], result.values[i + 1]};
    }
  }

  WL_DEVICE void store_elements(Accumulator<kWidth>& result) const {
    result.for_each([&](float value, int half, int column) {
      const int row = first_row_ + thread_row(half), channel = first_channel_ + thread_column() + column;
      if (row < sequence_.rows && has_channel(channel))
        out_row(row)[offset_of(channel, view_.column)] = encode<T>(kSame<T, i8> ? rintf(value) : value);
    });
  }

  WL_DEVICE i64 offset_of(int channel, i64 stride) const {
    return kInterleaved ? interleaved_offset(view_, head_ * kChannels + channel) : channel * stride;
  }

  static WL_DEVICE bool has_channel(int channel) { return kChannels % kWidth == 0 || channel < kChannels; }
  WL_DEVICE T* out_row(int row) const { return row_address<T>(view_, sequence_, head_, row); }

  const Strided& view_;
  const Sequence& sequence_;
  int head_, first_row_, first_channel_;
};

}  // namespace warploom::device
