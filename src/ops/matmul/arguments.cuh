// What the matmul kernels are given. A product is a[rows, depth] times the transpose of b[columns, depth].
#pragma once

#include "device/divisor.cuh"

namespace warploom::device {

inline constexpr int kMostEpilogueInputs = 6, kMostPrologueInputs = 2, kMostEpilogueOutputs = 4;

/// What a list of offsets divides: nothing, the rows of `a` among several matrices `b`, or the sum into several
/// results.
enum Grouping : u8 { kUngrouped, kGroupedRows, kGroupedDepth };
/// How an operand lies in memory. The first two have that axis contiguous, and start each line at a multiple of 16
/// bytes.
enum Major : u8 { kDepthMajor, kRowMajor, kAnyStrides };
/// As `warploom::Packing`.
enum Nibbles : u8 { kWholeElements, kUnsignedNibbles, kSignedNibbles, kFloatNibbles };
/// What is kept of a result: every element, or for each 16 rows a fold of each column, or of each 16 columns.
enum Folding : u8 { kNotFolded, kFoldedColumns, kFoldedBlocks };

/// Where the scale and the zero of a code are.
struct ScaleGrid {
  Strided scales, zeros;
  /// Scales may treat the whole batch as one matrix, in which a matrix starts after so many rows.
  int first_row, batch_rows, head_rows;
  Divisor block_rows, block_depth;
  int tiles_across;  ///< Zero unless the scales lie in tiles of 128 x 4.
  /// The low half of the address of the word in which each tensor ends. One if it ends on a word's boundary.
  u32 ragged_scales, ragged_zeros;

  WL_SHARED int block_row(int batch, int head, int row) const {
    return (first_row + batch * batch_rows + head * head_rows + row) / block_rows;
  }

  template <bool kTiled>
  WL_SHARED i64 offset(const Strided& view, int batch, int head, int row, int column) const {
    const i64 start = batch * view.batch + head * view.head;
    if (!kTiled) return start + row * view.row + column * view.column;
    return start + (i64{row >> 7} * tiles_across + (column >> 2)) * 512 + (row & 31) * 16 + (row >> 5 & 3) * 4 +
           (column & 3);
  }
};

struct Factor {
  Strided view;  ///< `column` steps along the depth.
  ScaleGrid grid;
  /// Grouped row or depth r is at `index[r] / top_k` in memory. There are as many valid values as entries.
  IntVector index;
  Divisor top_k;
};

struct ProductArguments {
  Factor a, b[2];  ///< A paired product has two right factors.
  int rows, columns, depth;
  int matrices;   ///< batch x heads
  Divisor heads;  ///< The inner of the two batch axes. A group counts as a head.
  int band;       ///< Tiles go down this many before they go across, so that blocks running together share L2.
  int splits, split_depth;
  void* partial_sums;
  IntVector ends, scatter;
  int* error_flag;
  /// The epilogue's, and then the prologue's. A number's bits are in `row`.
  Strided inputs[kMostEpilogueInputs + kMostPrologueInputs];
  Strided outputs[kMostEpilogueOutputs];
};

struct HopperProductArguments {
  TensorMap a_map, last_rows_map, b_maps[2], last_columns_maps[2], output_maps[kMostEpilogueOutputs];
  ProductArguments product;
};

/// Rewrites a factor in a form that tensor cores take. The target's lines are contiguous, and padded to 64 elements.
struct StageArguments {
  Factor source;
  Strided target;
  int lines, length;
  Divisor heads, line_blocks, length_blocks;
};

inline constexpr int kStageThreads = 256;
/// A float32 is three bfloat16 parts. Six of their nine products reach its precision.
inline constexpr int kFloatTerms = 6;

}  // namespace warploom::device
