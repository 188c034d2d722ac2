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

/// Fills tiles along the depth, with zeros outside the factor. `Tile` has the factor's own order. A thread keeps its
/// place in the line, so that from one copy to the next only an address advances.
template <class Format, class Tile, int kThreads>
class TileLoader {
  using T = typename Tile::Element;
  static constexpr u32 kLineChunks = Tile::kColumns / Tile::kChunkColumns;
  static constexpr u32 kLineThreads = greatest_common_divisor(kLineChunks, kThreads),
                       kPassLines = kThreads / kLineThreads;
  static constexpr int kPasses = divide_up(Tile::kRows, kPassLines),
                       kPerElement = Format::kPacking == kWholeElements ? 1 : 2;
  /// Tiles are permuted alike every 8 lines.
  static constexpr int kPeriod = 8 / greatest_common_divisor(8, kPassLines);
  static constexpr bool kAlongDepth = Format::kMajor == kDepthMajor;

 public:
  /// The tiles start at row `first` of the factor, which ends at `end`.
  WL_DEVICE void begin(const ProductArguments& args, const Factor& factor, const Work& work, int first, int end) {
    start_ = address_of<T>(factor.view, work.batch, work.head, 0) + column() + (kAlongDepth ? 0 : first);
    if constexpr (!Format::kIndexed) start_ += ((kAlongDepth ? first : 0) + line()) * stride(factor);
    rows_left_ = end - first - (kAlongDepth ? line() : column());
    WL_UNROLL for (int pass = 0; pass < kPeriod; ++pass) {
      offsets_[pass] = offset_in_tile(pass, 0);
      ptx::forget_uses(offsets_[pass]);
    }
    if constexpr (kAlongDepth && Format::kIndexed) {
      WL_UNROLL for (int pass = 0; pass < kPasses; ++pass) lines_[pass] =
          line_in_memory<Format>(factor, first + line() + pass * kPassLines, end, args.rows);
    }
  }

  template <bool kOnce = false>
  WL_DEVICE void start(const ProductArguments& args, const Factor& factor, Tile& tile, int depth, int depth_end) {
    if (kPassLines > Tile::kRows && line() >= Tile::kRows) return;
    const int length = kAlongDepth ? static_cast<u32>(depth_end - depth) / kPerElement - column() : rows_left_;
    const int lines = kAlongDepth ? rows_left_ : depth_end - depth - line();
    const T* start = start_ + (kAlongDepth        ? static_cast<u32>(depth) / kPerElement
                               : Format::kIndexed ? 0
                                                  : depth * stride(factor));
    if constexpr (!kAlongDepth && Format::kIndexed) {
      WL_UNROLL for (int pass = 0; pass < kPasses; ++pass) lines_[pass] =
          line_in_memory<Format>(factor, depth + line() + pass * kPassLines, depth_end, args.depth);
    }
    const u32 target = shared_address(&tile);
    const auto copy_all = [&](const auto& copy) {
      WL_UNROLL for (int across = 0; across < Tile::kColumns; across += kLineThreads * Tile::kChunkColumns) {
        const T* source = start + across;
        WL_UNROLL for (int pass = 0; pass < kPasses; ++pass) {
          if (Tile::kRows % kPassLines != 0 && line() + pass * kPassLines >= Tile::kRows) break;
          const u32 first = target + (across == 0 ? offsets_[pass % kPeriod] : offset_in_tile(pass % kPeriod, across));
          const u32 to = (kOnce ? ptx::in_one_register(first) : first) +
                         pass / kPeriod * kPeriod * kPassLines * Tile::kRowChunks * 16;
          if constexpr (Format::kIndexed) {
            copy(to, source + lines_[pass] * stride(factor), lines_[pass] >= 0, across);
          } else {
            copy(to, source, pass * static_cast<int>(kPassLines) < lines, across);
            source = ptx::computed_now(source + kPassLines * stride(factor));
          }
        }
      }
    };
    // A count of bytes that is not a constant costs six instructions more.
    if (kAlongDepth ? depth_end - depth >= Tile::kColumns * kPerElement : length + column() >= Tile::kColumns) {
      copy_all([](u32 to, const T* from, bool inside, int /*across*/) {
        ptx::copy_chunk_or_zeros<kOnce>(to, from, inside);
      });
    } else {
      copy_all([&](u32 to, const T* from, bool inside, int across) {
        ptx::copy_chunk(to, from,
                        inside ? clamp(length - across, 0, Tile::kChunkColumns) * static_cast<int>(sizeof(T)) : 0);
      });
    }
  }

 private:
  static WL_DEVICE int line() { return static_cast<int>(threadIdx.x % kThreads / kLineThreads); }
  static WL_DEVICE int column() { return static_cast<int>(threadIdx.x % kLineThreads * Tile::kChunkColumns); }
  static WL_DEVICE i64 stride(const Factor& factor) { return kAlongDepth ? factor.view.row : factor.view.column; }

  static WL_DEVICE u32 offset_in_tile(int pass, int across) {
    Tile& any = shared_memory<Tile>();
    return shared_address(any.chunk(line() + pass * kPassLines, column() + across)) - shared_address(&any);
  }

  const T* start_;
  u32 offsets_[kPeriod];
  int rows_left_;
  int lines_[kPasses];
};

}  // namespace warploom::device
