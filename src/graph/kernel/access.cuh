// Moves a thread's tiles between memory and registers.
//
// An `Access` is generated. It has the `Element` type, the word with the address, `offset(place)` and `wanted(place)`,
// and the shape of a piece: `kRowSpan` by `kColumnSpan` elements that are one element in memory, or a run in
// `kDirection`.
#pragma once

#include "device/elements.cuh"
#include "device/ptx/cp_async.cuh"
#include "graph/kernel/staging.cuh"

namespace warploom::device {

template <class Config, class Access>
struct Pieces {
  using Thread = FusedThread<Config>;
  using T = typename Access::Element;
  static constexpr int kWidth = Config::kWidth, kInRow = kWidth / Access::kColumnSpan;
  static constexpr int kCount = Config::kTileRows / Access::kRowSpan * kInRow;
  static constexpr bool kRunsAcross = Access::kDirection == kAcross, kRunsDown = Access::kDirection == kDown;
  using Piece = Packed<T, kRunsAcross ? Access::kColumnSpan : kRunsDown ? Access::kRowSpan : 1>;

  /// In a ragged kernel a run may stick out. A square tile is then staged, and the end of a row goes element by
  /// element.
  static constexpr bool kUneven = Config::kRagged && Access::kDirection != kApart,
                        kStaged = kUneven && Config::kTileRows > 1;

  template <class Place>
  static WL_DEVICE bool wanted(const Place& place) {
    return Access::wanted(place);
  }

  static WL_DEVICE bool is_whole(const Thread& thread, int vector) {
    return thread.inside(vector) && thread.inside(vector, kWidth - 1);
  }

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
  WL_DEVICE void load_tile(const Thread& thread, int vector, int rounds_ahead = 0) {
    if constexpr (Base::kStaged) Staging<Config, Base>::fill(thread);
    WL_UNROLL for (int i = 0; i < kCount; ++i) {
      const int element = Base::first_element(i);
      const auto place = thread.place(vector, element, rounds_ahead);
      auto& piece = pieces_[vector * kCount + i];
      // Outside the branches, the tiles share the work on their row.
      const auto* source = Base::address(place);
      piece.clear();
      if constexpr (Base::kStaged) {
        piece.load(Staging<Config, Base>::run(thread, i));
      } else if (Base::kUneven ? Base::is_whole(thread, vector)
                               : thread.inside(vector, element, rounds_ahead) && Access::wanted(place)) {
        piece.load(source);
      } else if (Base::kUneven && (place.column < 0 || thread.inside(vector))) {
        WL_UNROLL for (int j = 0; j < kWidth; ++j) {
          if (thread.inside(vector, j)) piece.load_one(j, source);
        }
      }
    }
  }

  WL_DEVICE void load(const Thread& thread, int rounds_ahead = 0) {
    WL_UNROLL for (int vector = 0; vector < Config::kVectors; ++vector) load_tile(thread, vector, rounds_ahead);
  }

  /// Brings a later round's tiles into L2. Or this round's, if all rows share them.
  static WL_DEVICE void prefetch(const Thread& thread, int rounds_ahead) {
    if (!thread.prefetches(rounds_ahead)) return;
    WL_UNROLL for (int i = 0; i < Config::kVectors * kCount; ++i) {
      const auto place = thread.place(i / kCount, Base::first_element(i % kCount), rounds_ahead);
      if (thread.has(place) && Access::wanted(place)) ptx::prefetch(Base::address(place));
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
  static WL_DEVICE auto of_row(const Thread& thread, int rounds_ahead = 0) {
    const auto place = thread.place(0, 0, rounds_ahead);
    typename Base::Piece piece;
    piece.clear();
    if (thread.has_row(rounds_ahead) && Access::wanted(place)) piece.load(Base::address(place));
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
    if constexpr (Base::kStaged) {
      Staging<Config, Base>::drain(thread, [&] {
        WL_UNROLL for (int i = 0; i < Base::kCount; ++i) piece(i).store(Staging<Config, Base>::run(thread, i));
      });
    } else {
      WL_UNROLL for (int i = 0; i < Base::kCount; ++i) store_piece(thread, vector, Base::first_element(i), piece(i));
    }
  }

  WL_DEVICE auto piece(int i) const {
    typename Base::Piece piece;
    piece.template set<Access::kCopies>(&values[Base::first_element(i)], Base::kRunsDown ? Base::kWidth : 1);
    return piece;
  }

  static WL_DEVICE void store_piece(const Thread& thread, int vector, int element, const typename Base::Piece& piece) {
    const auto place = thread.place(vector, element);
    if (Base::kUneven ? Base::is_whole(thread, vector)
                      : (!Config::kMasked || thread.inside(vector, element)) && Access::wanted(place)) {
      piece.store(Base::address(place));
    } else if constexpr (Base::kUneven) {
      WL_UNROLL for (int i = 0; i < Base::kWidth; ++i) {
        if (thread.inside(vector, i)) piece.store_one(i, Base::address(place));
      }
    }
  }

  static WL_DEVICE void store_for_row(const Thread& thread, typename Access::Value value) {
    typename Base::Piece piece;
    piece.template set<Access::kCopies>(&value, 1);
    if (thread.leads_row()) piece.store(Base::address(thread.place()));
  }
};

}  // namespace warploom::device
