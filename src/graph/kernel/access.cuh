// Moves a thread's tiles between memory and registers.
//
// An `Access` is generated. It has the `Element` type, the word with the address, `offset(place)` and `wanted(place)`,
// and the shape of a piece: `kRowSpan` by `kColumnSpan` elements that are one element in memory, or a run in
// `kDirection`.
#pragma once

#include "device/elements.cuh"
#include "device/ptx/cp_async.cuh"
#include "graph/kernel/thread.cuh"

namespace warploom::device {

template <class Config, class Access>
struct Pieces {
  using Thread = FusedThread<Config>;
  using T = typename Access::Element;
  static constexpr int kWidth = Config::kWidth, kInRow = kWidth / Access::kColumnSpan;
  static constexpr int kCount = Config::kTileRows / Access::kRowSpan * kInRow;
  static constexpr bool kRunsAcross = Access::kDirection == kAcross, kRunsDown = Access::kDirection == kDown;
  using Piece = Packed<T, kRunsAcross ? Access::kColumnSpan : kRunsDown ? Access::kRowSpan : 1>;

  static WL_DEVICE int first_element(int piece) {
    return piece / kInRow * Access::kRowSpan * kWidth + piece % kInRow * Access::kColumnSpan;
  }

  template <class Place>
  static WL_DEVICE T* address(const Place& place) {
    return reinterpret_cast<T*>(place.words[Access::kAddress]) + Access::offset(place);
  }
};

template <class Config, class Access>
class Input : Pieces<Config, Access> {
  using Base = Pieces<Config, Access>;
  using Base::kCount, Base::kWidth, typename Base::Thread;

 public:
  WL_DEVICE void load(const Thread& thread, int vector) {
    WL_UNROLL for (int i = 0; i < kCount; ++i) {
      const int element = Base::first_element(i);
      const auto place = thread.place(vector, element);
      auto& piece = pieces_[vector * kCount + i];
      piece.clear();
      if (thread.inside(vector, element) && Access::wanted(place)) piece.load(Base::address(place));
    }
  }

  WL_DEVICE void load(const Thread& thread) {
    WL_UNROLL for (int vector = 0; vector < Config::kVectors; ++vector) load(thread, vector);
  }

  /// Brings the next round's tiles into L2. Or this round's, if all rows share them.
  static WL_DEVICE void prefetch(const Thread& thread, int rounds_ahead) {
    if (rounds_ahead == 0 && !thread.first_group()) return;
    WL_UNROLL for (int i = 0; i < Config::kVectors * kCount; ++i) {
      auto place = thread.place(i / kCount, Base::first_element(i % kCount));
      place.row += rounds_ahead * thread.row_step();
      if (thread.has_row(rounds_ahead) && thread.has_column(place) && Access::wanted(place))
        ptx::prefetch(Base::address(place));
    }
  }

  /// Elements take fewer registers as they are stored than what an earlier pass made of them.
  WL_DEVICE void keep_only_stored() {
    WL_UNROLL for (int i = 0; i < Config::kVectors * kCount; ++i) {
      WL_UNROLL for (int word = 0; word < Base::Piece::kWords; ++word) ptx::forget_uses(pieces_[i].words[word]);
    }
  }

  WL_DEVICE auto operator()(int vector, int i) const {
    const int row = i / kWidth, column = i % kWidth;
    const int piece = row / Access::kRowSpan * Base::kInRow + column / Access::kColumnSpan;
    return pieces_[vector * kCount + piece][Base::kRunsAcross ? column : Base::kRunsDown ? row : 0];
  }

  /// For a tensor that has one element for the whole row.
  static WL_DEVICE auto of_row(const Thread& thread) {
    typename Base::Piece piece;
    piece.clear();
    if (thread.has_row() && Access::wanted(thread.place())) piece.load(Base::address(thread.place()));
    return piece[0];
  }

 private:
  typename Base::Piece pieces_[Config::kVectors * kCount];
};

/// One tile of results. `wanted` picks the element that stores for its block.
template <class Config, class Access>
struct Output : Pieces<Config, Access> {
  using Base = Pieces<Config, Access>;
  using typename Base::Thread;

  typename Access::Value values[Thread::kElements];

  WL_DEVICE void store(const Thread& thread, int vector) const {
    WL_UNROLL for (int i = 0; i < Base::kCount; ++i) {
      const int element = Base::first_element(i);
      const auto place = thread.place(vector, element);
      typename Base::Piece piece;
      piece.template set<Access::kCopies>(&values[element], Base::kRunsDown ? Base::kWidth : 1);
      if ((!Config::kMasked || thread.inside(vector, element)) && Access::wanted(place))
        piece.store(Base::address(place));
    }
  }

  static WL_DEVICE void store_for_row(const Thread& thread, typename Access::Value value) {
    typename Base::Piece piece;
    piece.template set<Access::kCopies>(&value, 1);
    if (thread.leads_row()) piece.store(Base::address(thread.place()));
  }
};

}  // namespace warploom::device
