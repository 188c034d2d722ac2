// Fills tiles in shared memory from a cache. Keys outside the wanted range become zero and their pages are never looked
// at; keys on a bad page become NaN.
#pragma once

#include "device/ptx/sync.cuh"
#include "ops/kv_cache/arguments.cuh"
#include "ops/kv_cache/stored_tile.cuh"

namespace warploom::device {

/// One head of one sequence, read by `kThreads` threads. With a page size of zero, the sequence is one page of a plain
/// tensor, and starts at its row `first_row`.
/// A `kStreaming` reader is one warp that reads each tile once, in order, and calls `move_to` before it.
template <class Config, int kThreads, bool kStreaming = false>
class CacheReader {
 public:
  using T = typename Config::Element;
  using Codec = device::Codec<T, Config::kFormat>;

  WL_DEVICE CacheReader(const Pool& pool, int* error_flag, int sequence, int head, KeyRange range, int first_row = 0)
      : pool_(pool), error_flag_(error_flag), sequence_(sequence), head_(head), range_(range), first_row_(first_row) {}

  /// A load from the table would wait behind the copies in flight, so the lanes keep 32 entries.
  WL_DEVICE void move_to(int first_key) {
    if (!kHoldsPages || (first_key + Config::kBlockKeys - 1) / kPageSize < first_held_ + kWarpSize) return;
    first_held_ = first_key / kPageSize;
    const int index = first_held_ + lane_index();
    held_ = index * kPageSize < range_.end ? __ldg(pool_.table_entry(sequence_, index)) : 0;
  }

  /// Starts to copy `columns` elements of each row as they are stored. `first_key` is a multiple of the tile's rows.
  template <class Tile>
  WL_DEVICE void start_copy(Tile& tile, int first_key, int first_column, int columns) const {
    constexpr int kRowChunks = Tile::kColumns / Tile::kChunkColumns;
    constexpr int kRowThreads = kRowChunks % 8 == 0 ? 8 : kRowChunks % 4 == 0 ? 4 : 2;
    constexpr int kPassColumns = kRowThreads * Tile::kChunkColumns;
    const Rows<Tile::kRows, kRowThreads> rows(*this, first_key);
    const int own_column = thread() % kRowThreads * Tile::kChunkColumns;
    if (rows.bad()) return poison<kRowThreads>(tile);
    rows.template for_each<T>(pool_.rows, [&](int row, const T* source, bool wanted) {
      WL_UNROLL for (int start = 0; start < Tile::kColumns; start += kPassColumns) {
        const int column = start + own_column;
        const int count = !wanted                           ? 0
                          : start + kPassColumns <= columns ? Tile::kChunkColumns
                                                            : clamp(columns - column, 0, Tile::kChunkColumns);
        uint4* chunk = tile.chunk(row, column);
        if constexpr (Config::kAlignedPools) {
          ptx::copy_chunk<kStreaming>(shared_address(chunk), source + first_column + column,
                                      count * static_cast<int>(sizeof(T)));
        } else {
          WL_UNROLL for (int i = 0; i < Tile::kChunkColumns; ++i) {
            reinterpret_cast<T*>(chunk)[i] = i < count ? source[(first_column + column + i) * pool_.rows.column] : T{};
          }
        }
      }
    });
  }

  /// Starts to copy rows as they are stored, with their parameters.
  template <int kChannels>
  WL_DEVICE void start_stored_copy(StoredTile<Config, kChannels>& tile, int first_key) const {
    start_copy(tile.rows, first_key, 0, kChannels / Codec::kPairs);
    if constexpr (Codec::kQuantised) start_copy(tile.parameters, first_key);
  }

  template <int kRows>
  WL_DEVICE void start_copy(u32 (&parameters)[kRows], int first_key) const {
    const Rows<kRows, 1> rows(*this, first_key);
    if (rows.bad()) {
      WL_NO_UNROLL for (int row = thread(); row < kRows; row += kThreads) parameters[row] = ~0U;
      return;
    }
    rows.template for_each<u32>(pool_.parameters, [&](int row, const u32* source, bool wanted) {
      ptx::copy_word(shared_address(&parameters[row]), source, wanted ? 4 : 0);
    });
  }

  /// Fills the tile with values of type T, whatever the format. The copy is asynchronous only for plain rows.
  template <class Tile>
  WL_DEVICE void start_fill(Tile& tile, int first_key, int first_channel, int channels) const {
    if constexpr (!Codec::kQuantised) {
      start_copy(tile, first_key, first_channel, channels);
    } else {
      // A thread takes a row or part of one, so that all its loads are in flight at once.
      constexpr int kChunkChannels = 8 * Codec::kPairs, kRowChunks = Tile::kColumns / kChunkChannels;
      constexpr int kRowThreads = 2 * Tile::kRows <= kThreads || kRowChunks > 8 ? 2 : 1,
                    kChunks = kRowChunks / kRowThreads;
      const Rows<Tile::kRows, kRowThreads> rows(*this, first_key);
      if (rows.bad()) return poison<kRowThreads>(tile, kChunks * Codec::kPairs);
      u32 own_parameters[rows.kPasses];
      int pass = 0;
      rows.template for_each<u32>(pool_.parameters, [&](int, const u32* source, bool wanted) {
        own_parameters[pass++] = wanted ? *source : 0;
      });
      pass = 0;
      rows.template for_each<T>(pool_.rows, [&](int row, const T* start, bool wanted) {
        const int first_chunk = thread() % kRowThreads * kChunks;
        const auto* source = reinterpret_cast<const uint4*>(start) + first_channel / kChunkChannels + first_chunk;
        const u32 parameters = own_parameters[pass++];
        uint4 codes[kChunks];
        WL_UNROLL for (int i = 0; i < kChunks; ++i) {
          codes[i] = wanted && (first_chunk + i) * kChunkChannels < channels ? source[i] : uint4{};
        }
        const auto scales = Codec::scales(parameters, parameters);
        WL_UNROLL for (int i = 0; i < kChunks; ++i) {
          expand_chunk<Codec>(tile, row, (first_chunk + i) * kChunkChannels, codes[i], scales);
        }
      });
    }
  }

  /// Brings the whole range into L2, and may run before the previous kernel has ended.
  WL_DEVICE void prefetch_early(int channels) const {
    constexpr int kRun = greatest_common_divisor(Config::kPageSize, Config::kBlockKeys);
    const int row_elements = channels * code_bits(Config::kFormat) / 16,
              piece = pool_.rows.row == row_elements ? kRun : 1;
    WL_NO_UNROLL for (int key = range_.begin / kRun * kRun + thread() * piece; key < range_.end;
                      key += kThreads * piece) {
      const int page = kPaged ? ptx::load_early(pool_.table_entry(sequence_, key / kPageSize)) : sequence_;
      const int slot = kPaged ? key % kPageSize : first_row_ + key, rows = min(piece, range_.end - key);
      if (!Config::kAlignedPools || (kPaged && !pool_.has_page(page))) return;
      ptx::prefetch(address_of<T>(pool_.rows, page, head_, slot),
                    rows * row_elements * static_cast<int>(sizeof(T)) / 16 * 16);
      if (Codec::kQuantised && kRun % 4 == 0)
        ptx::prefetch(address_of<u32>(pool_.parameters, page, head_, slot), 4 * kRun);
    }
  }

 private:
  static constexpr bool kPaged = Config::kPageSize != 0;
  static constexpr int kPageSize = kPaged ? Config::kPageSize : 1;

  static constexpr bool kHoldsPages = kStreaming && kPaged && Config::kBlockKeys <= 30 * kPageSize;

  WL_DEVICE int page_of(u32 key, bool wanted) const {
    if constexpr (!kPaged) return sequence_;
    if constexpr (kHoldsPages) return __shfl_sync(~0U, held_, key / kPageSize - first_held_);
    return wanted ? __ldg(pool_.table_entry(sequence_, key / kPageSize)) : 0;
  }

  static WL_DEVICE int thread() { return static_cast<int>(threadIdx.x % kThreads); }

  /// The rows of a tile that this thread shares with `kRowThreads - 1` neighbours. Every page is looked up before any
  /// is used, so that the look-ups overlap.
  template <int kRows, int kRowThreads>
  class Rows {
   public:
    static constexpr int kPassRows = kThreads / kRowThreads, kPasses = divide_up(kRows, kPassRows);

    WL_DEVICE Rows(const CacheReader& reader, int first_key) : reader_(reader), own_key_(first_key + own_row()) {
      WL_UNROLL for (int step = 0; step < kSteps; ++step) {
        const int key = own_key_ + step * kStepRows;
        const bool wanted =
            key + kStepRows - kPassRows >= reader.range_.begin && key < reader.range_.end && in_tile(step * kStepRows);
        pages_[step] = reader.page_of(key, wanted);
        bad_ |= kPaged && wanted && !reader.pool_.has_page(pages_[step]);
      }
      if (bad_) *reader.error_flag_ = 1;
    }

    WL_DEVICE bool bad() const { return bad_; }

    /// Calls `visit(row, address, wanted)`.
    template <class Element, class Visit>
    WL_DEVICE void for_each(const Strided& view, const Visit& visit) const {
      const KeyRange range = reader_.range_;
      WL_UNROLL for (int step = 0; step < kSteps; ++step) {
        const int key = own_key_ + step * kStepRows;
        const auto* start = address_of<Element>(view, pages_[step], reader_.head_,
                                                kPaged ? static_cast<u32>(key) % kPageSize : reader_.first_row_ + key);
        WL_UNROLL for (int rows = 0; rows < kStepRows; rows += kPassRows) {
          const bool wanted = (!Config::kHasLeftWindow || key + rows >= range.begin) && key + rows < range.end;
          if (in_tile(step * kStepRows + rows)) visit(step * kStepRows + rows + own_row(), start, wanted);
          start += kPassRows * view.row;
        }
      }
    }

   private:
    /// A step is as many passes as cannot cross a page.
    static constexpr int kRun = greatest_common_divisor(Config::kPageSize, kRows);
    static constexpr int kStepRows = kRun % kPassRows == 0 ? kRun : kPassRows, kSteps = divide_up(kRows, kStepRows);

    static WL_DEVICE int own_row() { return thread() / kRowThreads; }
    static WL_DEVICE bool in_tile(int first_row) {
      return first_row + kPassRows <= kRows || first_row + own_row() < kRows;
    }

    const CacheReader& reader_;
    int own_key_, pages_[kSteps];
    bool bad_ = false;
  };

  /// A thread that meets a bad page sets all its chunks to NaN. It owns `run` adjacent ones out of every `kRowThreads`
  /// runs.
  template <int kRowThreads, class Tile>
  static WL_DEVICE void poison(Tile& tile, int run = 1) {
    WL_NO_UNROLL for (int row = thread() / kRowThreads; row < Tile::kRows; row += kThreads / kRowThreads) {
      WL_NO_UNROLL for (int chunk = 0; chunk < Tile::kColumns / Tile::kChunkColumns; ++chunk) {
        if (chunk / run % kRowThreads == thread() % kRowThreads)
          *tile.chunk(row, chunk * Tile::kChunkColumns) = {~0U, ~0U, ~0U, ~0U};
      }
    }
  }

  const Pool& pool_;
  int* error_flag_;
  int sequence_, head_;
  KeyRange range_;
  int first_row_;
  int first_held_ = -kWarpSize, held_ = 0;
};

}  // namespace warploom::device
