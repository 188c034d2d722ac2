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
    const int lane = lane_index(), warp = static_cast<int>(threadIdx.x / kWarpSize), rest = block / geometry_.tiles;
    const int across = (lane & low(lane_bits())) | (warp & low(warp_bits())) << lane_bits();
    down_ = lane >> lane_bits() | warp >> warp_bits() << (5 - lane_bits());
    tile_ = block - rest * geometry_.tiles.value;
    first_ = {entry.words, rest / geometry_.groups};
    group_ = rest - first_.batch * geometry_.groups.value;
    first_.row = first_row_of_block() + down_ * kRows;
    own_column_ = first_.column = tile_ * static_cast<Offset>(geometry_.tile_step) + across * kWidth;
  }

  static WL_DEVICE int threads() { return kRows > 1 ? kTileThreads : static_cast<int>(blockDim.x); }
  WL_DEVICE int tiles() const { return geometry_.tiles.value; }
  WL_DEVICE int tile() const { return tile_; }

  /// Calls `body` for each round of rows. All threads of a block take the same number of rounds.
  template <class Body>
  WL_DEVICE void for_rows(const Body& body) {
    Offset start = first_row_of_block();
    WL_NO_UNROLL do {
      body();
      first_.row += row_step();
      start += row_step();
      first_round_ = false;
    }
    while (Config::kRounds && start < rows())
      ;
  }

  /// Passes over the thread's columns: `load` fills its tiles, and `body` then gets the number of each.
  template <class Load, class Body>
  WL_DEVICE void sweep(const Load& load, const Body& body) {
    Offset start = tile_ * static_cast<Offset>(geometry_.tile_step);
    WL_NO_UNROLL do {
      load();
      WL_UNROLL for (int vector = 0; vector < Config::kVectors; ++vector) {
        if (Config::kMasked || inside(vector)) body(vector);
      }
      start += static_cast<Offset>(geometry_.chunk_step);
      if (Config::kChunks) first_.column += static_cast<Offset>(geometry_.chunk_step);
    }
    while (Config::kChunks && start < columns())
      ;
    first_.column = own_column_;
  }

  /// Of element `i` of a tile, counted along its rows.
  WL_DEVICE Place<Offset> place(int vector = 0, int i = 0) const {
    Place<Offset> place = first_;
    place.row += i / kWidth;
    place.column += vector * static_cast<Offset>(geometry_.vector_step) + i % kWidth;
    return place;
  }

  /// Unless the kernel is `kRagged`, a tile is inside as a whole or not at all.
  WL_DEVICE bool inside(int vector, int i = 0) const {
    const Place<Offset> at = place(vector, Config::kRagged ? i : 0);
    return at.row < rows() && has_column(at);
  }

  WL_DEVICE bool has_column(const Place<Offset>& at) const { return at.column < columns(); }
  WL_DEVICE bool has_row(int rounds_ahead = 0) const { return first_.row + rounds_ahead * row_step() < rows(); }
  WL_DEVICE bool leads_row() const { return has_row() && own_column_ == 0; }
  WL_DEVICE bool leads_column() const { return down_ == 0; }
  WL_DEVICE bool first_group() const { return group_ == 0; }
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
  static WL_DEVICE int low(int bits) { return (1 << bits) - 1; }
  WL_DEVICE int lane_bits() const { return kRows > 1 ? Config::kLaneBits : geometry_.lane_bits; }
  WL_DEVICE int warp_bits() const {
    return kRows > 1 ? kTileLaneBits + kTileWarpBits - Config::kLaneBits : geometry_.warp_bits;
  }
  WL_DEVICE Offset rows() const { return static_cast<Offset>(geometry_.rows); }
  WL_DEVICE Offset columns() const { return static_cast<Offset>(geometry_.columns); }

  const Geometry& geometry_;
  Place<Offset> first_;
  Offset own_column_;
  int down_, tile_, group_;
  bool first_round_ = true;
};

}  // namespace warploom::device
