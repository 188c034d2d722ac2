// Fills tiles in shared memory from a cache. Keys outside the wanted range become zero and their pages are never looked
// at; keys on a bad page become NaN.
#pragma once

#include "device/tile.cuh"
#include "ops/kv_cache/arguments.cuh"
#include "ops/kv_cache/codec.cuh"

namespace warploom::device {

WL_DEVICE constexpr int greatest_common_divisor(int a, int b) { return b == 0 ? a : greatest_common_divisor(b, a % b); }

/// One head of one sequence, read by `kThreads` threads. With a page size of zero, the sequence is one page of a plain
/// tensor, and starts at its row `first_row`.
template <class Config, int kThreads>
class CacheReader {
 public:
  using T = typename Config::Element;
  using Codec = device::Codec<T, Config::kFormat>;

  WL_DEVICE CacheReader(const Pool& pool, int* error_flag, int sequence, int head, KeyRange range, int first_row = 0)
      : pool_(pool), error_flag_(error_flag), sequence_(sequence), head_(head), range_(range), first_row_(first_row) {}

  /// Starts to copy `columns` elements of each row as they are stored. `first_key` is a multiple of the tile's rows.
  template <class Tile>
  WL_DEVICE void start_copy(Tile& tile, int first_key, int first_column, int columns) const {
    constexpr int kRowChunks = Tile::kColumns / Tile::kChunkColumns;
    constexpr int kRowThreads = kRowChunks % 8 == 0 ? 8 : kRowChunks % 4 == 0 ? 4 : 2;
    for_each_row<Tile::kRows, kRowThreads>(first_key, [&](int row, const Place& place) {
      const int own_column = thread() % kRowThreads * Tile::kChunkColumns;
      const T* source = address_of<T>(pool_.rows, place.page, head_, place.slot);
      WL_UNROLL for (int start = 0; start < Tile::kColumns; start += kRowThreads * Tile::kChunkColumns) {
        const int column = start + own_column;
        const bool whole = start + kRowThreads * Tile::kChunkColumns <= columns;
        const int count = !place.readable ? 0
                          : whole         ? Tile::kChunkColumns
                                          : clamp(columns - column, 0, Tile::kChunkColumns);
        uint4* chunk = tile.chunk(row, column);
        if (!Codec::kQuantised && place.bad) {
          *chunk = {~0U, ~0U, ~0U, ~0U};
        } else if constexpr (Config::kAlignedPools) {
          ptx::copy_chunk(shared_address(chunk), source + first_column + column, count * static_cast<int>(sizeof(T)));
        } else {
          WL_UNROLL for (int i = 0; i < Tile::kChunkColumns; ++i) {
            reinterpret_cast<T*>(chunk)[i] = i < count ? source[(first_column + column + i) * pool_.rows.column] : T{};
          }
        }
      }
    });
  }

  template <int kRows>
  WL_DEVICE void start_copy(u32 (&parameters)[kRows], int first_key) const {
    for_each_row<kRows, 1>(first_key, [&](int row, const Place& place) {
      if (place.bad) {
        parameters[row] = ~0U;
      } else {
        ptx::copy_word(shared_address(&parameters[row]),
                       address_of<u32>(pool_.parameters, place.page, head_, place.slot), place.readable ? 4 : 0);
      }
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
      for_each_row<Tile::kRows, kRowThreads>(first_key, [&](int row, const Place& place) {
        const int first_chunk = thread() % kRowThreads * kChunks;
        const auto* source = reinterpret_cast<const uint4*>(address_of<T>(pool_.rows, place.page, head_, place.slot)) +
                             first_channel / kChunkChannels + first_chunk;
        const u32 parameters = place.readable ? *address_of<u32>(pool_.parameters, place.page, head_, place.slot)
                               : place.bad    ? ~0U
                                              : 0;
        uint4 codes[kChunks];
        WL_UNROLL for (int i = 0; i < kChunks; ++i) {
          codes[i] = place.readable && (first_chunk + i) * kChunkChannels < channels ? source[i] : uint4{};
        }
        const auto scales = Codec::scales(parameters, parameters);
        WL_UNROLL for (int i = 0; i < kChunks * Codec::kPairs; ++i) {
          const uint4& chunk = codes[i / Codec::kPairs];
          const u32 words[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
          const auto pair = [&](int j) {
            return Codec::pair(words[(i % Codec::kPairs * 4 + j) / Codec::kPairs], j % Codec::kPairs, scales);
          };
          *tile.chunk(row, first_chunk * kChunkChannels + 8 * i) = {pair(0), pair(1), pair(2), pair(3)};
        }
      });
    }
  }

 private:
  struct Place {
    int page, slot;
    bool readable, bad;
  };

  static WL_DEVICE int thread() { return static_cast<int>(threadIdx.x % kThreads); }

  /// Calls `visit(row, place)` for each row that this thread shares with `kRowThreads - 1` neighbours.
  template <int kRows, int kRowThreads, class Visit>
  WL_DEVICE void for_each_row(int first_key, const Visit& visit) const {
    constexpr int kPassRows = kThreads / kRowThreads, kPasses = divide_up(kRows, kPassRows);
    const int own_row = thread() / kRowThreads;
    // Every page is looked up before any is used, so that the look-ups overlap.
    Place places[kPasses];
    bool bad = false;
    WL_UNROLL for (int pass = 0; pass < kPasses; ++pass) {
      const int row = pass * kPassRows + own_row, key = first_key + row;
      const bool wanted = key >= range_.begin && key < range_.end && ((pass + 1) * kPassRows <= kRows || row < kRows);
      if constexpr (Config::kPageSize == 0) {
        places[pass] = {sequence_, first_row_ + key, wanted, false};
      } else {
        // Rows are grouped into runs that cannot cross a page; the compiler then sees which passes share a look-up.
        constexpr u32 kRun = greatest_common_divisor(Config::kPageSize, kRows);
        const int run = kRun % kPassRows == 0 ? pass * kPassRows / kRun * kRun : row / kRun * kRun;
        const int run_key = first_key + run;
        const u32 index = run_key / u32{Config::kPageSize};
        const int page = run_key < range_.end ? __ldg(pool_.table_entry(sequence_, static_cast<int>(index))) : -1;
        places[pass] = {page, key - static_cast<int>(index) * Config::kPageSize, wanted && pool_.has_page(page),
                        wanted && !pool_.has_page(page)};
        bad |= places[pass].bad;
      }
    }
    WL_UNROLL for (int pass = 0; pass < kPasses; ++pass) {
      const int row = pass * kPassRows + own_row;
      if ((pass + 1) * kPassRows <= kRows || row < kRows) visit(row, places[pass]);
    }
    if (bad) *error_flag_ = 1;
  }

  const Pool& pool_;
  int* error_flag_;
  int sequence_, head_;
  KeyRange range_;
  int first_row_;
};

}  // namespace warploom::device
