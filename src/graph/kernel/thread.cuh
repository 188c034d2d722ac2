// A thread's place in a fused kernel.
//
// It holds `kVectors` tiles of `kTileRows` by `kWidth` elements. A kernel that reduces rows has tiles of one row. One
// that transposes, or reduces blocks of rows, has a single square tile, which it turns in registers.
#pragma once

#include "device/ptx/sync.cuh"
#include "graph/kernel/arguments.cuh"

namespace warploom::device {

/// What generated formulas for offsets and indices read.
template <class Offset>
struct Place {
  const i64* words;
  Offset batch, row, column;
  Offset part;  ///< Which of a split reduction's partial results this is.

  using Unsigned = Choose<sizeof(Offset) == 4, u32, u64>;
  WL_DEVICE Offset word(int i) const { return static_cast<Offset>(words[i]); }
  static WL_DEVICE Offset divide(Unsigned a, Unsigned b) { return a / b; }
  static WL_DEVICE Offset modulo(Unsigned a, Unsigned b) { return a % b; }
  static WL_DEVICE bool below(Unsigned a, Unsigned b) { return a < b; }
};

template <class Config>
class FusedThread {
 public:
  using Offset = typename Config::Offset;
  static constexpr int kRows = Config::kTileRows, kWidth = Config::kWidth, kElements = kRows * kWidth;

  WL_DEVICE FusedThread(const Entry<Config::kWords>& entry, int block) : geometry_(entry.geometry) {
    const int rest = block / geometry_.tiles;
    tile_ = block - rest * geometry_.tiles.value;
    first_ = {entry.words, rest / geometry_.groups};
    group_ = rest - static_cast<int>(first_.batch) * geometry_.groups.value;
    if constexpr (Config::kInterleaved) {
      const int shared = group_ / geometry_.copies;
      group_ =
          (shared / geometry_.period * geometry_.copies.value + group_ % geometry_.copies) * geometry_.period.value +
          shared % geometry_.period;
    }
    first_.row = first_row_of_block() + down() * kRows;
    return_to_first_column();
  }

  WL_DEVICE int across() const {
    return (lane_index() & low(lane_bits())) | (warp() & low(warp_bits())) << lane_bits();
  }
  WL_DEVICE int down() const { return lane_index() >> lane_bits() | warp() >> warp_bits() << (5 - lane_bits()); }
  static WL_DEVICE int threads() { return kRows > 1 ? kTileThreads : static_cast<int>(blockDim.x); }
  WL_DEVICE int tiles() const { return geometry_.tiles.value; }
  WL_DEVICE int tile() const { return tile_; }

  /// Calls `body` for each round of rows. All threads of a block take the same number of rounds.
  template <class Body>
  WL_DEVICE void for_rows(const Body& body) {
    WL_NO_UNROLL for (Offset start = first_row_of_block() + row_step();; start += row_step()) {
      body();
      if (!Config::kRounds || start >= rows()) return;
      first_.row += row_step();
      return_to_first_column();
      first_round_ = false;
    }
  }

  /// Passes over the thread's columns: `load` fills its tiles, and `body` then gets the number of each.
  template <class Load, class Body>
  WL_DEVICE void sweep(const Load& load, const Body& body) {
    const auto step = static_cast<Offset>(geometry_.chunk_step);
    WL_NO_UNROLL for (Offset next = first_column_of_block() + step;; next += step) {
      load();
      WL_UNROLL for (int vector = 0; vector < Config::kVectors; ++vector) {
        if (Config::kSkewed ? has_row() && place(vector).column < columns() : Config::kMasked || inside(vector))
          body(vector);
      }
      if (!Config::kChunks || next >= columns() + (Config::kSkewed ? kWidth : 0)) break;
      first_.column += step;
    }
    if constexpr (Config::kChunks) return_to_first_column();
  }

  /// Of element `i` of a tile, counted along its rows.
  WL_DEVICE Place<Offset> place(int vector = 0, int i = 0, int rounds_ahead = 0) const {
    Place<Offset> place = first_;
    place.row += i / kWidth + rounds_ahead * row_step();
    place.column += vector * static_cast<Offset>(geometry_.vector_step) + i % kWidth;
    return place;
  }

  /// Unless the kernel is `kRagged`, a tile is inside as a whole or not at all.
  WL_DEVICE bool inside(int vector, int i = 0, int rounds_ahead = 0) const {
    return has(place(vector, Config::kRagged ? i : 0, rounds_ahead));
  }

  WL_DEVICE bool has(const Place<Offset>& at) const { return at.row < rows() && has_column(at); }
  WL_DEVICE bool has_column(const Place<Offset>& at) const { return at.below(at.column, columns()); }
  WL_DEVICE bool has_row(int rounds_ahead = 0) const { return place(0, 0, rounds_ahead).row < rows(); }
  WL_DEVICE bool leads_row() const { return has_row() && tile_ == 0 && across() == 0; }
  WL_DEVICE bool prefetches(int rounds_ahead) const {
    return rounds_ahead == 0 ? group_ == 0 : geometry_.prefetches != 0;
  }
  WL_DEVICE bool first_round() const { return first_round_; }
  WL_DEVICE Offset row_step() const { return static_cast<Offset>(geometry_.row_step); }
  WL_DEVICE float scalar(int word) const { return __uint_as_float(static_cast<u32>(first_.words[word])); }

  /// The number of this block among those that share a result.
  WL_DEVICE Offset part(bool folds_batch, bool folds_columns) const {
    const Offset rows = group_ + (folds_batch ? first_.batch * geometry_.groups.value : 0);
    return folds_columns ? rows * tiles() + tile_ : rows;
  }

  /// The bits of a thread's number that vary within a block of elements. A size of zero is all that the threads cover.
  WL_DEVICE int bits_within(int rows, int columns) const {
    if (kRows == 1 && rows == 1 && columns != 0) return divide_up(columns, kWidth) - 1;
    const int across = (columns == 0 ? ~0 : divide_up(columns, kWidth) - 1) & low(lane_bits() + warp_bits());
    const int down = rows == 0 ? ~0 : divide_up(rows, kRows) - 1;
    const int lanes = (across & low(lane_bits())) | (down << lane_bits() & 31);
    const int warps = across >> lane_bits() | down >> (5 - lane_bits()) << warp_bits();
    return (lanes | warps << 5) & (threads() - 1);
  }

 private:
  WL_DEVICE Offset first_row_of_block() const {
    return Offset{group_} * (threads() >> lane_bits() >> warp_bits()) * kRows;
  }
  WL_DEVICE Offset first_column_of_block() const { return tile_ * static_cast<Offset>(geometry_.tile_step); }

  /// A skewed row starts early, so that its vectors are aligned in row-major tensors of any width.
  WL_DEVICE void return_to_first_column() {
    const u32 start = (static_cast<u32>(first_.batch) * static_cast<u32>(rows()) + static_cast<u32>(first_.row)) *
                      static_cast<u32>(columns());
    first_.column =
        first_column_of_block() + across() * kWidth - (Config::kSkewed ? static_cast<int>(start % kWidth) : 0);
  }

  static WL_DEVICE int low(int bits) { return (1 << bits) - 1; }
  static WL_DEVICE int warp() { return static_cast<int>(threadIdx.x / kWarpSize); }
  WL_DEVICE int lane_bits() const { return kRows > 1 ? kTileLaneBits : geometry_.lane_bits; }
  WL_DEVICE int warp_bits() const { return kRows > 1 ? kTileWarpBits : geometry_.warp_bits; }
  WL_DEVICE Offset rows() const { return static_cast<Offset>(geometry_.rows); }
  WL_DEVICE Offset columns() const { return static_cast<Offset>(geometry_.columns); }

  const Geometry& geometry_;
  Place<Offset> first_;
  int tile_, group_;
  bool first_round_ = true;
};

}  // namespace warploom::device
