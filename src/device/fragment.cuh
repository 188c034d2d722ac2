#pragma once

#include "device/elements.cuh"

// Matrices held in a warp's registers. mma.sync and wgmma share these layouts.
namespace warploom::device {

/// 16 rows by kColumns of sums. A thread holds two rows, 8 apart, and two adjacent columns out of every eight.
/// The four threads of a quad hold the same rows.
template <int kColumns, class Value = float>
struct Accumulator {
  static_assert(kColumns % 16 == 0);
  static constexpr int kCount = kColumns / 2;
  Value values[kCount];

  /// Which of the thread's two rows holds value `i`.
  static WL_DEVICE constexpr int half_of(int i) { return i / 2 % 2; }
  /// The column of value `i`, counted from `thread_column()`.
  static WL_DEVICE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

  /// Calls `visit(value, half, column)` for each of this thread's values.
  template <class Visit>
  WL_DEVICE void for_each(const Visit& visit) {
    WL_UNROLL for (int i = 0; i < kCount; ++i) visit(values[i], half_of(i), column_of(i));
  }

  /// Use this, not `= {}`: that compiles to a loop, which keeps the values out of registers.
  WL_DEVICE void clear() {
    for_each([](Value& value, int, int) { value = 0; });
  }

  WL_DEVICE void scale_rows(const float (&factors)[2]) {
    for_each([&](float& value, int half, int) { value *= factors[half]; });
  }
};

WL_DEVICE int thread_row(int half) { return lane_index() / 4 + 8 * half; }
WL_DEVICE int thread_column() { return lane_index() % 4 * 2; }

/// 16 rows by kColumns of a 16-bit or an 8-bit type: the left operand of a product, in steps of 32 bytes.
template <class T, int kColumns>
struct Operand {
  static constexpr int kSteps = divide_up(kColumns * sizeof(T), 32);
  u32 steps[kSteps][4];

  /// No value changes thread. For 16 bits the two layouts agree. Of each 16 bytes, places 4t to 4t + 3 get columns
  /// 2t, 2t + 1, 2t + 8 and 2t + 9.
  WL_DEVICE void round_from(const Accumulator<kColumns>& source) {
    WL_UNROLL for (int i = 0; i < 4 * kSteps; ++i) {
      if constexpr (sizeof(T) == 2) {
        steps[i / 4][i % 4] = pack<T>(source.values[2 * i], source.values[2 * i + 1]);
      } else {
        const float* own = &source.values[i / 2 * 8 % source.kCount + i % 2 * 2];
        steps[i / 4][i % 4] = pack_codes<T>(own[0], own[1], own[4], own[5]);
      }
    }
  }
};

/// Combines a value across the four threads that share a row.
template <class Combine>
WL_DEVICE float reduce_across_quad(float value, const Combine& combine) {
  value = combine(value, __shfl_xor_sync(~0U, value, 1));
  return combine(value, __shfl_xor_sync(~0U, value, 2));
}

/// Within each quad, word j of thread i becomes word i of thread j.
WL_DEVICE void transpose_across_quad(u32 (&words)[4]) {
  WL_UNROLL for (int distance = 1; distance <= 2; distance *= 2) {
    const bool upper = (lane_index() & distance) != 0;
    WL_UNROLL for (int i = 0; i < 4; ++i) {
      if ((i & distance) != 0) continue;
      const u32 received = __shfl_xor_sync(~0U, upper ? words[i] : words[i + distance], distance);
      words[i] = upper ? received : words[i];
      words[i + distance] = upper ? words[i + distance] : received;
    }
  }
}

}  // namespace warploom::device
