#pragma once

#include "device/fragment.cuh"
#include "ops/attention/row_end.cuh"

namespace warploom::device {

/// Writes 16 rows, and `kWidth` of their `kChannels`, straight from registers.
template <class T, int kChannels, int kWidth>
class RowWriter {
 public:
  WL_DEVICE RowWriter(const Strided& view, const Sequence& sequence, int head, int first_row, int first_channel)
      : view_(view), sequence_(sequence), head_(head), first_row_(first_row), first_channel_(first_channel) {}

  /// With `kChunked`, rows are whole, aligned 16-byte chunks.
  template <bool kRagged, bool kChunked>
  WL_DEVICE void write(Accumulator<kWidth>& result, const float (&factors)[2]) const {
    if constexpr (kRagged) {
      const float filler = padding_value(sequence_);
      const int real_rows = sequence_.queries - first_row_;
      result.for_each(
          [&](float& value, int half, int) { value = thread_row(half) < real_rows ? value * factors[half] : filler; });
    } else {
      result.scale_rows(factors);
    }
    if constexpr (!kChunked) {
      store_elements(result);
    } else if constexpr (sizeof(T) == 2) {
      store_chunks(result);
    } else {
      store_pairs(result);
    }
  }

 private:
  /// Each quad trades values until a thread has 16 adjacent bytes of one row.
  WL_DEVICE void store_chunks(const Accumulator<kWidth>& result) const {
    const int row = first_row_ + thread_row(lane_index() % 2);
    const int first_channel = first_channel_ + lane_index() / 2 % 2 * 8;
    T* start = out_row(row) + first_channel;
    Operand<T, kWidth> rounded;
    rounded.round_from(result);
    WL_UNROLL for (int step = 0; step < rounded.kSteps; ++step) {
      u32(&words)[4] = rounded.steps[step];
      transpose_across_quad(words);
      if (row < sequence_.rows && has_channel(first_channel + 16 * step)) {
        *reinterpret_cast<uint4*>(start + 16 * step) = {words[0], words[1], words[2], words[3]};
      }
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
      if (row < sequence_.rows && has_channel(channel)) out_row(row)[channel * view_.column] = from_float<T>(value);
    });
  }

  static WL_DEVICE bool has_channel(int channel) { return kChannels % kWidth == 0 || channel < kChannels; }
  WL_DEVICE T* out_row(int row) const { return row_address<T>(view_, sequence_, head_, row); }

  const Strided& view_;
  const Sequence& sequence_;
  int head_, first_row_, first_channel_;
};

}  // namespace warploom::device
