// Threads copy a factor to shared memory, for GPUs with no copy engine and for what it cannot address.
#pragma once

#include "device/tile.cuh"
#include "ops/matmul/schedule.cuh"

namespace warploom::device {

/// Where line `place` of `limit` is in memory, or -1 from `end` on and for a bad index.
template <class Format>
WL_DEVICE int line_in_memory(const Factor& factor, int place, int end, int limit) {
  if (place >= end) return -1;
  if constexpr (!Format::kIndexed) return place;
  const int slot = factor.index[place];
  return is_under(slot, limit) ? slot / factor.top_k : -1;
}

/// Fills tiles along the depth, with zeros outside the factor. `Tile` has the factor's own order.
template <class Format, class Tile, int kThreads>
class TileLoader {
  using T = typename Tile::Element;
  static constexpr u32 kLineChunks = Tile::kColumns / Tile::kChunkColumns, kChunks = Tile::kRows * kLineChunks;
  static constexpr int kPasses = divide_up(kChunks, kThreads), kPerElement = Format::kPacking == kWholeElements ? 1 : 2;
  static constexpr bool kAlongDepth = Format::kMajor == kDepthMajor;

 public:
  /// The tiles start at row `first` of the factor, which ends at `end`.
  WL_DEVICE void begin(const ProductArguments& args, const Factor& factor, const Work& work, int first, int end) {
    start_ = address_of<T>(factor.view, work.batch, work.head, 0) + (kAlongDepth ? 0 : first);
    rows_left_ = end - first;
    if constexpr (kAlongDepth) {
      WL_UNROLL for (int pass = 0; pass < kPasses; ++pass) {
        lines_[pass] = line_in_memory<Format>(factor, first + line_of(pass), end, args.rows);
      }
    }
  }

  template <bool kOnce = false>
  WL_DEVICE void start(const ProductArguments& args, const Factor& factor, Tile& tile, int depth, int depth_end) const {
    const int length = kAlongDepth ? (depth_end - depth) / kPerElement : rows_left_;
    const T* start = start_ + (kAlongDepth ? depth / kPerElement : 0);
    int lines[kPasses];
    WL_UNROLL for (int pass = 0; pass < kPasses; ++pass) {
      lines[pass] =
          kAlongDepth ? lines_[pass] : line_in_memory<Format>(factor, depth + line_of(pass), depth_end, args.depth);
    }
    WL_UNROLL for (int pass = 0; pass < kPasses; ++pass) {
      if ((pass + 1) * kThreads > kChunks && line_of(pass) >= Tile::kRows) break;
      const int column =
          (kThreads % kLineChunks == 0 ? thread() : thread() + pass * kThreads) % kLineChunks * Tile::kChunkColumns;
      const int count = lines[pass] < 0 ? 0 : clamp(length - column, 0, Tile::kChunkColumns);
      ptx::copy_chunk<kOnce>(shared_address(tile.chunk(line_of(pass), column)),
                             start + column + lines[pass] * (kAlongDepth ? factor.view.row : factor.view.column),
                             count * static_cast<int>(sizeof(T)));
    }
  }

 private:
  static WL_DEVICE u32 thread() { return threadIdx.x % kThreads; }
  static WL_DEVICE int line_of(int pass) {
    return kThreads % kLineChunks == 0 ? thread() / kLineChunks + pass * (kThreads / kLineChunks)
                                       : (thread() + pass * kThreads) / kLineChunks;
  }

  const T* start_;
  int rows_left_;
  int lines_[kPasses];
};

}  // namespace warploom::device
