#pragma once

#include "device/fragment.cuh"
#include "device/ptx/cp_async.cuh"
#include "device/ptx/mma.cuh"

// Matrices in shared memory. Each layout lets eight rows of one 16-byte chunk be read without a bank conflict.
namespace warploom::device {

/// What the copy engine writes and wgmma reads: panels whose rows have `kLineBytes`, which is 32, 64 or 128. The chunks
/// of a row are permuted, in a pattern that repeats after eight rows.
template <class T, int kRowCount, int kColumnCount, int kLineBytes = 128>
struct alignas(1024) SwizzledTile {
  using Element = T;
  static constexpr int kRows = kRowCount, kColumns = kColumnCount;
  static constexpr int kChunkColumns = 16 / sizeof(T), kPanelColumns = kLineBytes / sizeof(T);
  static constexpr int kPanels = divide_up(kColumns, kPanelColumns), kPanelBytes = kRows * kLineBytes;
  static constexpr int kRowChunks = kLineBytes / 16;
  static_assert(kPanelBytes % 1024 == 0);

  uint4 chunks[kPanels][kRows][kRowChunks];

  /// `column` starts a chunk.
  WL_DEVICE uint4* chunk(int row, int column) {
    return &chunks[column / kPanelColumns][row]
                  [(column % kPanelColumns / kChunkColumns) ^ (row % 8) / (8 / kRowChunks)];
  }

  /// A warp sets every word of some rows.
  WL_DEVICE void fill_rows(int first_row, int end_row, u32 word) {
    for (int i = first_row * kRowChunks + lane_index(); i < end_row * kRowChunks; i += kWarpSize) {
      WL_UNROLL for (int panel = 0; panel < kPanels; ++panel)
          chunks[panel][i / kRowChunks][i % kRowChunks] = {word, word, word, word};
    }
  }
};

/// Row-major, with each row's chunks permuted. This is the layout for cp.async, which fetches sectors twice if rows are
/// padded by a chunk.
template <class T, int kRowCount, int kColumnCount>
struct alignas(128) PermutedTile {
  using Element = T;
  static constexpr int kRows = kRowCount, kColumns = kColumnCount, kChunkColumns = 16 / sizeof(T);
  static constexpr u32 kRowChunks = kColumns / kChunkColumns, kCycle = greatest_common_divisor(kRowChunks, 8);
  static_assert(kColumns % 16 == 0 && kRows % 8 == 0);

  uint4 chunks[kRows][kRowChunks];

  WL_DEVICE uint4* chunk(u32 row, u32 column) {
    const u32 index = column / kChunkColumns;
    return &chunks[row][index / kCycle * kCycle + (index % kCycle ^ row % 8 / (8 / kCycle))];
  }
};

/// Row-major, with a spare chunk after each row, for elements that are read one at a time.
template <class T, int kRowCount, int kColumnCount>
struct alignas(16) PaddedTile {
  using Element = T;
  static constexpr int kRows = kRowCount, kColumns = kColumnCount, kChunkColumns = 16 / sizeof(T);
  static_assert(kColumns % 16 == 0);

  T elements[kRows][kColumns + kChunkColumns];

  WL_DEVICE uint4* chunk(int row, int column) { return reinterpret_cast<uint4*>(&elements[row][column]); }
};

/// With `[[no_unique_address]]`, it takes no room if it has no items.
template <class Item, int kCount>
struct OptionalArray {
  Item items[kCount];
};
template <class Item>
struct OptionalArray<Item, 0> {};

/// Part of a matrix in global memory. Strides count elements.
template <class T>
struct MatrixView {
  const T* data;
  i64 row_stride, column_stride;
  int rows, columns;
};

/// The block's `kThreads` threads fill `tile` from `source`, with zeros beyond it. With `kAligned`, rows are contiguous
/// and start at multiples of 16 bytes, and the copy is asynchronous. Either way it ends in one committed group.
template <int kThreads, bool kAligned, class Tile>
WL_DEVICE void start_tile_copy(Tile& tile, const MatrixView<typename Tile::Element>& source) {
  using T = typename Tile::Element;
  const int thread = static_cast<int>(threadIdx.x);
  if constexpr (kAligned) {
    // A few threads share a row and keep their columns, so that only a row pointer advances.
    constexpr int kRowChunks = Tile::kColumns / Tile::kChunkColumns;
    constexpr int kRowThreads = kRowChunks % 8 == 0 ? 8 : kRowChunks % 4 == 0 ? 4 : 2;
    constexpr int kPassRows = kThreads / kRowThreads, kPassColumns = kRowThreads * Tile::kChunkColumns;
    const int first_row = thread / kRowThreads, first_column = thread % kRowThreads * Tile::kChunkColumns;
    const T* start = source.data + first_row * source.row_stride + first_column;
    WL_UNROLL for (int rows = 0; rows < Tile::kRows; rows += kPassRows) {
      if (rows + kPassRows > Tile::kRows && rows + first_row >= Tile::kRows) break;
      WL_UNROLL for (int columns = 0; columns < Tile::kColumns; columns += kPassColumns) {
        const int left =
            columns + kPassColumns <= source.columns ? Tile::kChunkColumns : source.columns - columns - first_column;
        const int count = rows + first_row < source.rows ? clamp(left, 0, Tile::kChunkColumns) : 0;
        ptx::copy_chunk(shared_address(tile.chunk(rows + first_row, columns + first_column)),
                        start + rows * source.row_stride + columns, count * static_cast<int>(sizeof(T)));
      }
    }
  } else {
    _Pragma("unroll 8") for (int i = thread; i < Tile::kRows * Tile::kColumns; i += kThreads) {
      const int row = i / Tile::kColumns, column = i % Tile::kColumns;
      const bool inside = row < source.rows && column < source.columns;
      reinterpret_cast<T*>(tile.chunk(row, column - column % Tile::kChunkColumns))[column % Tile::kChunkColumns] =
          inside ? source.data[row * source.row_stride + column * source.column_stride] : T{};
    }
  }
  ptx::commit_copies();
}

/// One step of a left operand: 16 rows by 32 bytes.
template <class Tile>
WL_DEVICE void load_operand_step(u32 (&step)[4], Tile& tile, int row, int column) {
  const int lane = lane_index();
  ptx::load_matrices(step, shared_address(tile.chunk(row + lane % 16, column + lane / 16 * Tile::kChunkColumns)));
}

/// 16 rows by 16 of the depth, from a tile of 16-bit values whose lines run across the depth.
template <class Tile>
WL_DEVICE void load_transposed_step(u32 (&step)[4], Tile& tile, u32 row, u32 depth) {
  const u32 lane = lane_index();
  ptx::load_matrices_transposed(step,
                                shared_address(tile.chunk(depth + lane % 8 + lane / 16 * 8, row + lane / 8 % 2 * 8)));
}

template <class T, int kColumns, class Tile>
WL_DEVICE void load_operand(Operand<T, kColumns>& operand, Tile& tile, int row) {
  WL_UNROLL for (int step = 0; step < kColumns / 16; ++step)
      load_operand_step(operand.steps[step], tile, row, 16 * step);
}

}  // namespace warploom::device
