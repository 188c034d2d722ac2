// Reductions in a fused kernel. Each combines in a fixed order, and leaves the result with every thread that took part.
//
// A `Rule` is generated. It has the `Value` type, `identity()` and `combine(a, b)`, and the block that it folds:
// `kRows` by `kColumns`, where zero is all.
#pragma once

#include "device/ptx/mbarrier.cuh"
#include "graph/kernel/access.cuh"

namespace warploom::device {

inline constexpr int kMostWarps = kMostFusedThreads / kWarpSize;

/// A value for each of the rule's blocks that a tile meets.
template <class Config, class Rule, class Value>
struct ForBlocks {
  static constexpr int kWidth = Config::kWidth;
  static constexpr int kRows = Rule::kRows == 0 || Rule::kRows > Config::kTileRows ? Config::kTileRows : Rule::kRows;
  static constexpr int kColumns = Rule::kColumns == 0 || Rule::kColumns > kWidth ? kWidth : Rule::kColumns;
  static constexpr int kCount = Config::kTileRows / kRows * (kWidth / kColumns);

  Value values[kCount];

  /// By the number of an element in the tile, and that of the first element of a block.
  WL_DEVICE Value& operator()(int i) {
    return values[i / kWidth / kRows * (kWidth / kColumns) + i % kWidth / kColumns];
  }
  static WL_DEVICE int first_of(int block) {
    return block / (kWidth / kColumns) * kRows * kWidth + block % (kWidth / kColumns) * kColumns;
  }
};

/// What a thread has folded so far.
template <class Config, class Rule>
struct Folded : ForBlocks<Config, Rule, typename Rule::Value> {
  using Value = typename Rule::Value;
  using ForBlocks<Config, Rule, Value>::kCount, ForBlocks<Config, Rule, Value>::values;

  WL_DEVICE Folded() { WL_UNROLL for (int i = 0; i < kCount; ++i) values[i] = Rule::identity(); }

  WL_DEVICE void add(const FusedThread<Config>& thread, int vector, int i, Value value) {
    constexpr bool kMaskedLater = Rule::kRows != 0 && Rule::kColumns != 0 && !Config::kRagged;
    (*this)(i) = Rule::combine((*this)(i),
                               !Config::kMasked || kMaskedLater || thread.inside(vector, i) ? value : Rule::identity());
  }

  /// For a fold of one tile. Masking its result once is cheaper than masking each element.
  WL_DEVICE Folded& masked(const FusedThread<Config>& thread, int vector) {
    WL_UNROLL for (int i = 0; i < kCount; ++i) values[i] =
        Config::kRagged || thread.inside(vector) ? values[i] : Rule::identity();
    return *this;
  }

  WL_DEVICE void combine_with_lane(int distance) {
    WL_UNROLL for (int i = 0; i < kCount; ++i) values[i] =
        Rule::combine(values[i], __shfl_xor_sync(~0U, values[i], distance));
  }

  /// These two go through the same `slots`, which they move on.
  WL_DEVICE void post(u32*& slots) const {
    WL_UNROLL for (int i = 0; i < kCount; ++i, slots += FusedThread<Config>::threads()) reinterpret_cast<Value*>(
        slots)[threadIdx.x] = values[i];
  }

  WL_DEVICE void collect(u32*& slots, int warps) {
    WL_UNROLL for (int i = 0; i < kCount; ++i, slots += FusedThread<Config>::threads()) {
      const Value* posted = reinterpret_cast<const Value*>(slots) + (threadIdx.x & ~warps);
      values[i] = posted[0];
      WL_NO_UNROLL for (int other = -warps & warps; other != 0; other = (other - warps) & warps) {
        values[i] = Rule::combine(values[i], posted[other]);
      }
    }
  }

  /// The same for one value from a run of whole warps. Each lane fetches for one of them.
  WL_DEVICE void collect_by_lanes(u32*& slots, int warps) {
    const int other = lane_index() % kMostWarps * kWarpSize;
    values[0] =
        other <= warps ? reinterpret_cast<const Value*>(slots)[(threadIdx.x & ~warps) + other] : Rule::identity();
    WL_UNROLL for (int distance = 1; distance < kMostWarps; distance *= 2) combine_with_lane(distance);
    slots += FusedThread<Config>::threads();
  }

  WL_DEVICE void collect_blocks(u32*& slots, int blocks) {
    const Value* sent = reinterpret_cast<const Value*>(slots);
    values[0] = sent[0];
    WL_UNROLL for (int block = 1; block < kMostClusterBlocks; ++block) {
      if (block < blocks) values[0] = Rule::combine(values[0], sent[block]);
    }
    slots += kMostClusterBlocks;
  }

  WL_DEVICE u32 word() const { return kSame<Value, float> ? __float_as_uint(values[0]) : static_cast<u32>(values[0]); }
};

/// Passes values between warps and between the blocks of a cluster. Rounds alternate between two sets of slots, so one
/// barrier a round is enough.
template <class Config>
class Exchange {
 public:
  using Thread = FusedThread<Config>;

  explicit WL_DEVICE Exchange(const Thread& thread) : thread_(thread) {
    if constexpr (Config::kClustered) {
      if (thread.tiles() == 1) return;
      if (threadIdx.x < 2) shared().arrived[threadIdx.x].init(1);
      ptx::Barrier::fence_init();
      ptx::cluster_arrive_relaxed();
    }
  }

  template <class... All>
  WL_DEVICE void within_block(int rows, int columns, All&... all) {
    const int bits = thread_.bits_within(rows, columns);
    const bool whole_warps = ((All::kCount == 1) && ...) && bits >= 31 && (bits & (bits + 1)) == 0;
    if (whole_warps || (rows != 0 && columns != 0)) {
      WL_UNROLL for (int distance = 1; distance < kWarpSize; distance *= 2) {
        if (whole_warps || (bits & distance) != 0) (all.combine_with_lane(distance), ...);
      }
    } else {
      WL_NO_UNROLL for (int rest = bits & 31; rest != 0; rest &= rest - 1)(all.combine_with_lane(rest & -rest), ...);
    }
    if (bits < kWarpSize) return;
    u32 *posted = &shared().slots[rounds_++ % 2 * Config::kExchanged * Thread::threads()], *collected = posted;
    (all.post(posted), ...);
    __syncthreads();
    if (whole_warps) {
      (all.collect_by_lanes(collected, bits & ~31), ...);
    } else {
      (all.collect(collected, bits & ~31), ...);
    }
  }

  template <class... All>
  WL_DEVICE void along_row(All&... all) {
    within_block(1, 0, all...);
    if constexpr (Config::kClustered) {
      const int blocks = thread_.tiles(), own = static_cast<int>(threadIdx.x);
      if (blocks == 1) return;
      if (cluster_rounds_ == 0) ptx::cluster_wait();
      ptx::Barrier& arrived = shared().arrived[cluster_rounds_ % 2];
      u32 *collected = shared().sent[cluster_rounds_ % 2], *sent = collected + thread_.tile() - kMostClusterBlocks;
      if (own == 0) arrived.arrive_expecting(4 * sizeof...(all) * blocks);
      if (own < blocks) (arrived.send_to_block(own, sent += kMostClusterBlocks, all.word()), ...);
      arrived.wait(cluster_rounds_++ / 2 % 2);
      (all.collect_blocks(collected, blocks), ...);
    }
  }

 private:
  struct Shared {
    ptx::Barrier arrived[2];
    u32 sent[2][kMostRowReductions * kMostClusterBlocks];
    u32 slots[2 * (Config::kExchanged + 1) * kMostFusedThreads];  ///< The launch has room for its own threads only.
  };

  static WL_DEVICE Shared& shared() { return shared_memory<Shared>(); }

  const Thread& thread_;
  u32 rounds_ = 0, cluster_rounds_ = 0;
};

/// A block's share of a reduction over rows, or over rows and columns. Another kernel finishes it.
template <class Config, class Rule, class Access>
class Share {
  using Thread = FusedThread<Config>;
  using Layout = Pieces<Config, Access>;
  static constexpr bool kTotal = Rule::kColumns == 0;
  static constexpr int kHeld = kTotal ? 1 : Config::kVectors;

 public:
  /// A row too long for registers has its sums in memory. Such a block works on one row at a time.
  static constexpr bool kInMemory = !kTotal && Config::kChunks;

  WL_DEVICE void add(const Thread& thread, int vector, int i, typename Rule::Value value) {
    held_[vector % kHeld].add(thread, vector, i, value);
  }

  WL_DEVICE void end_tile(const Thread& thread, int vector) {
    if constexpr (kInMemory) {
      write(thread, vector, !thread.first_round());
      held_[vector] = {};
    }
  }

  WL_DEVICE void finish(const Thread& thread, Exchange<Config>& exchange) {
    WL_UNROLL for (int vector = 0; vector < (kInMemory ? 0 : kHeld); ++vector) {
      exchange.within_block(0, Rule::kColumns, held_[vector]);
      if (kTotal ? threadIdx.x == 0 : thread.down() == 0) write(thread, vector, false);
    }
  }

 private:
  WL_DEVICE void write(const Thread& thread, int vector, bool adds) {
    auto& values = held_[vector].values;
    constexpr int kRun = kTotal ? 1 : Access::kColumnSpan;
    WL_UNROLL for (int first = 0; first < (kTotal ? 1 : Config::kWidth); first += kRun) {
      auto place = thread.place(vector, first);
      place.part = thread.part(Rule::kFoldsBatch, kTotal);
      if (!kTotal && !thread.has_column(place)) continue;
      typename Layout::Piece piece;
      if (adds) {
        piece.load(Layout::address(place));
        WL_UNROLL for (int i = 0; i < kRun; ++i) values[first + i] = Rule::combine(piece[i], values[first + i]);
      }
      piece.set(&values[first], 1);
      piece.store(Layout::address(place));
    }
  }

  Folded<Config, Rule> held_[kHeld];
};

}  // namespace warploom::device
