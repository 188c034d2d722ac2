// The two ways in which the Hopper kernel fills its ring of keys, and that of values.
//
// The producer calls `load` on the two rings in turn, with `wanted` false where one has no block. A block is announced
// by the ring's next call at the latest.
#pragma once

#include "ops/attention/hopper_layout.cuh"
#include "ops/kv_cache/reader.cuh"

namespace warploom::device {

/// A block of keys or of values. In a cache, the origin's row is a position and its volume a sequence.
struct KeyBlock {
  ptx::BoxOrigin at;
  KeyRange wanted;  ///< Counted from the block's first row. Pages outside it may be anything.
};

template <class Config, bool kValues>
struct RingWriter {
  const HopperArguments& args;
  typename HopperLayout<Config>::Shared& shared;
  int warp;
  Cursor<Config::kStages> cursor;

  WL_DEVICE const Pool& pool() const { return kValues ? args.forward.cache.values : args.forward.cache.keys; }
  WL_DEVICE auto& pipeline() const { return kValues ? shared.v_pipeline : shared.k_pipeline; }
  WL_DEVICE ptx::Barrier& wait_until_empty() const { return cursor.wait_until_empty(pipeline()); }

  WL_DEVICE auto& tile() const {
    if constexpr (kValues) {
      return shared.v[cursor.stage()];
    } else {
      return shared.k[cursor.stage()];
    }
  }

  /// For a tile that this warp's own threads wrote to.
  WL_DEVICE void announce() const {
    ptx::fence_for_async_readers();
    __syncwarp();
    if (ptx::elect_one()) pipeline().full[cursor.stage()].arrive();
  }
};

/// Through the copy engine: a whole tile at once, or with each lane loading the part that lies in one page.
template <class Config, bool kValues>
class BoxLoader {
  using Layout = HopperLayout<Config>;
  static constexpr bool kPaged = Config::kKeyLoad == kLoadPages;
  static constexpr int kKeys = Layout::kKeys, kBoxRows = Layout::kBoxRows;
  static constexpr int kWarpRows = round_up(divide_up(kKeys, Layout::kLoadingWarps), kBoxRows);
  /// The copy engine reads a page before the first as zeros.
  static constexpr int kNoPage = -1, kBadPage = -2;

 public:
  explicit WL_DEVICE BoxLoader(const RingWriter<Config, kValues>& ring) : ring_(ring) {}

  /// Sends what comes with the next block of keys.
  WL_DEVICE void accompany(const Work& work, KeyStep step) {
    ptx::Barrier& full = ring_.wait_until_empty();
    if (!ptx::elect_one()) return;
    ring_.shared.steps[ring_.cursor.stage()] = step;
    if constexpr (Layout::kStagesScores)
      start_staging<Config>(ring_.shared.staged.items[ring_.cursor.stage()], ring_.args.staged, work, step, full);
  }

  WL_DEVICE void load(const KeyBlock& block, bool wanted = true) {
    if (!wanted) return;
    // The table is read before the wait, which hides its latency.
    const int page = kPaged ? own_page(block) : 0;
    ptx::Barrier& full = ring_.wait_until_empty();
    const bool bad = kPaged && __any_sync(~0U, page == kBadPage);
    const bool ragged = kValues && Config::kRagged && block.wanted.end < kKeys;
    if (!bad && !ragged) {
      start_boxes(block.at, page, full);
    } else {
      if (ragged) {
        start_boxes(block.at, page, ring_.shared.ragged_values);
        ring_.shared.ragged_values.wait(ragged_cursor_.lap_parity());
        ragged_cursor_.advance();
      }
      if (bad) *ring_.args.forward.cache.error_flag = 1;
      // What lies past a sequence's end may be NaN, which a weight of zero would not remove.
      ring_.tile().fill_rows(bad ? first_row() : max(block.wanted.end, first_row()), end_row(), bad ? ~0U : 0);
      ring_.announce();
    }
    ring_.cursor.advance();
  }

  WL_DEVICE void end_values() const {
    ptx::Barrier& full = ring_.wait_until_empty();
    if (!ptx::elect_one()) return;
    ring_.shared.ends_values[ring_.cursor.stage()] = true;
    full.arrive();
  }

 private:
  WL_DEVICE int first_row() const { return Layout::kLoadingWarps == 1 ? 0 : min(ring_.warp * kWarpRows, kKeys); }
  WL_DEVICE int end_row() const { return min(first_row() + kWarpRows, kKeys); }
  WL_DEVICE int own_row() const { return first_row() + lane_index() * kBoxRows; }

  WL_DEVICE int own_page(const KeyBlock& block) const {
    const int row = own_row();
    if (row >= min(end_row(), block.wanted.end) || row + kBoxRows <= block.wanted.begin) return kNoPage;
    const int page = __ldg(ring_.pool().table_entry(block.at.volume, (block.at.row + row) / max(Config::kPageSize, 1)));
    return ring_.pool().has_page(page) ? page : kBadPage;
  }

  WL_DEVICE void start_boxes(ptx::BoxOrigin at, int page, ptx::Barrier& done) const {
    const TensorMap& map = kValues ? ring_.args.v_map : ring_.args.k_map;
    auto& tile = ring_.tile();
    if constexpr (kPaged) {
      if (ptx::elect_one()) done.arrive_expecting((end_row() - first_row()) * (sizeof tile / kKeys));
      __syncwarp();
      const int row = own_row();
      WL_UNROLL for (int panel = 0; panel < tile.kPanels; ++panel) {
        const ptx::BoxOrigin origin{at.column + panel * tile.kPanelColumns, (at.row + row) % Config::kPageSize,
                                    at.plane, page};
        if (row < end_row()) ptx::load_box(shared_address(tile.chunks[panel][row]), map, origin, done);
      }
      __syncwarp();
    } else {
      if (ptx::elect_one()) start_tile_load<Config::kInterleaved>(tile, map, at, done, ptx::cluster_size());
    }
  }

  RingWriter<Config, kValues> ring_;
  Cursor<1> ragged_cursor_;
};

/// By the producer's own threads, for quantised rows and for pages too small for a box. A copy stays in flight while
/// the other ring is served.
template <class Config, bool kValues>
class ThreadLoader {
 public:
  explicit WL_DEVICE ThreadLoader(const RingWriter<Config, kValues>& ring) : ring_(ring) {}

  WL_DEVICE void load(const KeyBlock& block, bool wanted = true) {
    if (pending_) {
      ptx::wait_for_copies<1>();  // The latest group is the other ring's.
      finish();
    }
    if (wanted) {
      const ptx::BoxOrigin& at = block.at;
      const KeyRange keys{at.row + block.wanted.begin, at.row + block.wanted.end};
      ring_.wait_until_empty();
      CacheReader<Config, kWarpgroupSize>(ring_.pool(), ring_.args.forward.cache.error_flag, at.volume, at.plane, keys)
          .start_fill(ring_.tile(), at.row, at.column, kValues ? slice_width<Config>(at.column) : Config::kKeyChannels);
      if constexpr (Config::kFormat != kPlain) finish();
    }
    ptx::commit_copies();
    pending_ = wanted && Config::kFormat == kPlain;
  }

 private:
  WL_DEVICE void finish() {
    ring_.announce();
    ring_.cursor.advance();
  }

  RingWriter<Config, kValues> ring_;
  bool pending_ = false;
};

}  // namespace warploom::device
