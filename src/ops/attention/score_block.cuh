#pragma once

#include "device/tile.cuh"
#include "ops/attention/work.cuh"

namespace warploom::device {

/// A block of a bias or a mask in the accumulator's layout. It stays packed until used, so that fetching it early
/// costs few registers and no wait.
template <class T, int kColumns>
class ScoreBlock {
 public:
  WL_DEVICE void begin(const ScoreTensor& tensor, const Work& work, int first_row) {
    WL_UNROLL for (int half = 0; half < 2; ++half) {
      // Padding rows borrow a real row's; what they compute is discarded.
      const int row = max(min(first_row + thread_row(half), work.sequence.queries - 1), 0);
      rows_[half] = address_of<T>(tensor.view, work.sequence.batch, work.head, row);
    }
  }

  /// Keys past `keys` are not read.
  WL_DEVICE void fetch(const ScoreTensor& tensor, int first_key, int keys) {
    const int key = first_key + thread_column();
    if (tensor.paired != 0 && first_key + kColumns <= keys) {
      WL_UNROLL for (int i = 0; i < kCount; i += 2) {
        const T* pair = rows_[Layout::half_of(i)] + key + Layout::column_of(i);
        if constexpr (sizeof(T) == 4) {
          const uint2 both = __ldg(reinterpret_cast<const uint2*>(pair));
          words_[i] = both.x;
          words_[i + 1] = both.y;
        } else {
          words_[i / 2] =
              sizeof(T) == 2 ? __ldg(reinterpret_cast<const u32*>(pair)) : __ldg(reinterpret_cast<const u16*>(pair));
        }
      }
      return;
    }
    if (sizeof(T) < 4 && tensor.view.column == 0) {  // Key padding, in the transposed problem.
      const u32 own[2] = {keys > 0 ? load_bits(rows_[0]) : 0, keys > 0 ? load_bits(rows_[1]) : 0};
      WL_UNROLL for (int i = 0; i < kCount / 2; ++i) words_[i] = own[i % 2] * (sizeof(T) == 2 ? 0x10001 : 0x101);
      return;
    }
    WL_UNROLL for (int i = 0; i < kCount; ++i) {
      const int column = key + Layout::column_of(i);
      const u32 bits = column < keys ? load_bits(rows_[Layout::half_of(i)] + column * tensor.view.column) : 0;
      if constexpr (sizeof(T) == 4) {
        words_[i] = bits;
      } else {
        words_[i / 2] = i % 2 == 0 ? bits : words_[i / 2] | bits << 8 * sizeof(T);
      }
    }
  }

  /// From a `StagedTile`, in which the strip starts at `first_row`.
  template <bool kTransposed, class Tile>
  WL_DEVICE void read(Tile& tile, int first_row) {
    if constexpr (sizeof(T) == 2) {
      WL_UNROLL for (int i = 0; i < kColumns / 16; ++i) {
        u32 step[4];
        kTransposed ? load_transposed_step(step, tile, first_row, 16 * i)
                    : load_operand_step(step, tile, first_row, 16 * i);
        WL_UNROLL for (int j = 0; j < 4; ++j) words_[4 * i + j] = step[j];
      }
    } else {
      const auto byte = [&](int row, int column, int within) {
        return reinterpret_cast<const u8*>(tile.chunk(row, column)) + within;
      };
      WL_UNROLL for (int i = 0; i < kCount; i += 2) {
        const int row = thread_row(Layout::half_of(i)), column = Layout::column_of(i);
        if constexpr (kTransposed) {
          words_[i / 2] = *byte(column + thread_column(), first_row, row) |
                          *byte(column + thread_column() + 1, first_row, row) << 8;
        } else {
          words_[i / 2] =
              *reinterpret_cast<const u16*>(byte(first_row + row, column / 16 * 16, column % 16 + thread_column()));
        }
      }
    }
  }

  WL_DEVICE auto operator[](int i) const {
    if constexpr (sizeof(T) == 4) {
      return __uint_as_float(words_[i]);
    } else if constexpr (sizeof(T) == 2) {
      return unpack<T>(words_[i / 2], i % 2);
    } else {
      return (words_[i / 2] & 0xff << i % 2 * 8) != 0;
    }
  }

 private:
  using Layout = Accumulator<kColumns>;
  static constexpr int kCount = Layout::kCount;

  static WL_DEVICE u32 load_bits(const T* address) {
    if constexpr (sizeof(T) == 4) return __ldg(reinterpret_cast<const u32*>(address));
    if constexpr (sizeof(T) == 2) return __ldg(reinterpret_cast<const u16*>(address));
    return __ldg(reinterpret_cast<const u8*>(address));
  }

  const T* rows_[2];
  u32 words_[sizeof(T) == 4 ? kCount : kCount / 2];
};

}  // namespace warploom::device
