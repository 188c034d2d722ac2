// The side of the Hopper kernel that chooses tiles and loads them.
#pragma once

#include "ops/attention/hopper_layout.cuh"
#include "ops/kv_cache/reader.cuh"

namespace warploom::device {

template <class Config>
class HopperProducer : HopperLayout<Config> {
  using Layout = HopperLayout<Config>;
  using Layout::kKeys, Layout::kRows, Layout::kStages, Layout::kWarpgroups;

 public:
  WL_DEVICE HopperProducer(const HopperArguments& args, typename Layout::Shared& shared, int warp)
      : args_(args), shared_(shared), leads_(Layout::kLoadingWarps == 1 || warp == 0) {}

  /// Loads go out in the order in which their buffers come free: K one step ahead of V, and Q after the first K.
  WL_DEVICE void run() {
    const int sharers = ptx::cluster_size();
    const TileOrder<Config> order(args_.forward, kRows * sharers);
    const u32 tiles = order.count();
    u32 round = 0;
    for (u32 tile = blockIdx.x / sharers; tile < tiles; tile = next_tile(++round)) {
      Work work = order[tile];
      work.first_row += ptx::cluster_rank() * kRows;
      if (leads_ && ptx::elect_one()) shared_.work[round % Layout::kWorkSlots] = work;
      const Sequence& sequence = work.sequence;
      const ptx::BoxOrigin queries{0, sequence.query_start + work.first_row, work.head,
                                   sequence.batch * args_.q_batched};
      if (!Config::kQueryInRegisters && leads_) prefetch_queries(queries);

      const int volume = sequence.batch * args_.kv_batched;
      const int first_wanted = first_wanted_key<Config>(args_.forward, work);
      const int key_head = work.head / args_.forward.key_group, value_head = work.head / args_.forward.value_group;
      WL_NO_UNROLL for (int done = 0; done < work.key_blocks; ++done) {
        const int first_key = (work.last_key_block - done) * kKeys, row = sequence.key_start + first_key;
        const KeyRange wanted{first_wanted - first_key, sequence.keys - first_key};
        load<false>(shared_.k, shared_.k_pipeline, k_cursor_, {{0, row, key_head, volume}, wanted});
        if (round > 0 || done > 0) load_due_values();
        if (done == 0 && leads_) load_queries(queries);
        due_values_ = {{work.first_channel, row, value_head, volume}, wanted};
      }
    }
    if (round > 0) load_due_values();
    if (!leads_) return;

    if (ptx::elect_one()) shared_.work[round % Layout::kWorkSlots].key_blocks = 0;
    WL_UNROLL for (auto& pipeline : shared_.q_pipelines) {
      ptx::Barrier& full = q_cursor_.wait_until_empty(pipeline);
      if (ptx::elect_one()) full.arrive();
    }
  }

 private:
  /// A block of keys or of values. In a cache, the origin's row is a position and its volume a sequence.
  struct KeyBlock {
    ptx::BoxOrigin at;
    KeyRange wanted;  ///< Counted from the block's first row. Pages outside it may be anything.
  };

  WL_DEVICE u32 next_tile(u32 round) const {
    const u32 workers = gridDim.x / ptx::cluster_size(), worker = blockIdx.x / ptx::cluster_size();
    // Going back and forth evens out tiles whose cost falls steadily.
    if (args_.forward.queue == nullptr) return round * workers + (round % 2 == 0 ? worker : workers - 1 - worker);
    u32 taken = leads_ && lane_index() == 0 ? atomicAdd(&args_.forward.queue->tiles_taken, 1) : 0;
    if constexpr (Layout::kLoadingWarps > 1) {
      if (threadIdx.x == 0) shared_.next_tiles[round % 2] = taken;
      ptx::named_barrier_wait(kWarpgroups + 1, kWarpgroupSize);
      taken = shared_.next_tiles[round % 2];
    }
    return workers + warp_uniform(static_cast<int>(taken));
  }

  /// Q's buffers come free only just before they are needed again; there is no time then to go to memory.
  WL_DEVICE void prefetch_queries(ptx::BoxOrigin at) const {
    if (!ptx::elect_one()) return;
    WL_NO_UNROLL for (int i = 0; i < kWarpgroups * divide_up(Layout::kDepth, 64); ++i) {
      ptx::prefetch_box(args_.q_map, {i / kWarpgroups * 64, at.row + i % kWarpgroups * 64, at.plane, at.volume});
    }
  }

  WL_DEVICE void load_queries(ptx::BoxOrigin at) {
    WL_NO_UNROLL for (int warpgroup = 0; warpgroup < kWarpgroups; ++warpgroup, at.row += 64) {
      ptx::Barrier& full = q_cursor_.wait_until_empty(shared_.q_pipelines[warpgroup]);
      if (ptx::elect_one()) start_tile_load(shared_.q[warpgroup], args_.q_map, at, full);
    }
    q_cursor_.advance();
  }

  WL_DEVICE void load_due_values() { load<true>(shared_.v, shared_.v_pipeline, v_cursor_, due_values_); }

  template <bool kValues, class Tile>
  WL_DEVICE void load(Tile (&tiles)[kStages], Pipeline<kStages>& pipeline, Cursor<kStages>& cursor,
                      const KeyBlock& block) {
    const Pool& pool = kValues ? args_.forward.cache.values : args_.forward.cache.keys;
    const TensorMap& map = kValues ? args_.v_map : args_.k_map;
    const ptx::BoxOrigin& at = block.at;
    Tile& tile = tiles[cursor.stage()];
    // The table is read before the wait, which hides its latency.
    const int page = Config::kKeyLoad == kLoadPages ? own_page(pool, block) : 0;
    ptx::Barrier& full = cursor.wait_until_empty(pipeline);
    cursor.advance();
    const auto announce = [&] {
      ptx::fence_for_async_readers();
      __syncwarp();
      if (ptx::elect_one()) full.arrive();
    };

    if constexpr (Config::kKeyLoad == kLoadByThreads) {
      CacheReader<Config, kWarpgroupSize>(pool, args_.forward.cache.error_flag, at.volume, at.plane,
                                          {at.row + block.wanted.begin, at.row + block.wanted.end})
          .start_fill(tile, at.row, at.column, kValues ? slice_width<Config>(at.column) : Config::kKeyChannels);
      ptx::commit_copies();
      ptx::wait_for_copies<0>();
      announce();
    } else if (Config::kKeyLoad == kLoadPages && __any_sync(~0U, page == kBadPage)) {
      *args_.forward.cache.error_flag = 1;
      tile.fill_rows_from(0, ~0U);
      announce();
    } else if (!kValues || !Config::kRagged || block.wanted.end >= kKeys) {
      start_boxes(tile, map, at, page, full);
    } else {
      // What lies past a sequence's end may be NaN, which a weight of zero would not remove.
      start_boxes(tile, map, at, page, shared_.ragged_values);
      shared_.ragged_values.wait(ragged_cursor_.lap_parity());
      ragged_cursor_.advance();
      tile.fill_rows_from(block.wanted.end, 0);
      announce();
    }
  }

  /// Each lane loads one box of a block. The copy engine reads a page before the first as zeros.
  static constexpr int kBoxRows = greatest_common_divisor(Config::kPageSize, kKeys), kNoPage = -1, kBadPage = -2;

  WL_DEVICE int own_page(const Pool& pool, const KeyBlock& block) const {
    const int row = lane_index() * kBoxRows;
    if (row >= min(kKeys, block.wanted.end) || row + kBoxRows <= block.wanted.begin) return kNoPage;
    const int page = __ldg(pool.table_entry(block.at.volume, (block.at.row + row) / max(Config::kPageSize, 1)));
    return pool.has_page(page) ? page : kBadPage;
  }

  template <class Tile>
  WL_DEVICE void start_boxes(Tile& tile, const TensorMap& map, ptx::BoxOrigin at, int page, ptx::Barrier& done) const {
    if constexpr (Config::kKeyLoad == kLoadPages) {
      if (ptx::elect_one()) done.arrive_expecting(sizeof tile);
      __syncwarp();
      const int row = lane_index() * kBoxRows;
      WL_UNROLL for (int panel = 0; panel < Tile::kPanels; ++panel) {
        const ptx::BoxOrigin origin{at.column + panel * Tile::kPanelColumns, (at.row + row) % Config::kPageSize,
                                    at.plane, page};
        if (row < kKeys) ptx::load_box(shared_address(tile.chunks[panel][row]), map, origin, done);
      }
      __syncwarp();
    } else {
      if (ptx::elect_one()) start_tile_load(tile, map, at, done, ptx::cluster_size());
    }
  }

  const HopperArguments& args_;
  typename Layout::Shared& shared_;
  bool leads_;
  Cursor<1> q_cursor_, ragged_cursor_;
  Cursor<kStages> k_cursor_, v_cursor_;
  KeyBlock due_values_{};
};

}  // namespace warploom::device
