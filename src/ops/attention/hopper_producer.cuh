// The side of the Hopper kernel that chooses tiles and loads them.
#pragma once

#include "ops/attention/hopper_loaders.cuh"

namespace warploom::device {

template <class Config>
class HopperProducer : HopperLayout<Config> {
  using Layout = HopperLayout<Config>;
  using Layout::kKeys, Layout::kRows, Layout::kWarpgroups;
  template <bool kValues>
  using Loader = Choose<Config::kKeyLoad == kLoadByThreads, ThreadLoader<Config, kValues>, BoxLoader<Config, kValues>>;

 public:
  WL_DEVICE HopperProducer(const HopperArguments& args, typename Layout::Shared& shared, int warp)
      : args_(args),
        shared_(shared),
        leads_(Layout::kLoadingWarps == 1 || warp == 0),
        keys_({args, shared, warp}),
        values_({args, shared, warp}) {}

  /// Loads go out in the order in which their buffers come free: K one step ahead of V, and Q after the first K.
  WL_DEVICE void run() {
    const int sharers = ptx::cluster_size();
    const TileOrder<Config> order(args_.forward, kRows * sharers);
    const u32 tiles = order.count();
    u32 round = 0;
    KeyBlock due_values{};
    for (u32 tile = blockIdx.x / sharers; tile < tiles; tile = next_tile(++round)) {
      Work work = order[tile];
      work.first_row += ptx::cluster_rank() * kRows;
      BlockWalk<Config> walk(args_.forward, work);
      work.key_blocks = max(walk.count(), 1);
      if (leads_ && ptx::elect_one()) shared_.work[round % Layout::kWorkSlots] = work;
      const Sequence& sequence = work.sequence;
      const ptx::BoxOrigin queries{0, sequence.query_start + work.first_row, work.head,
                                   sequence.batch * args_.q_batched};
      if (!Config::kQueryInRegisters && Layout::kQueryStages == 1 && !Config::kInterleaved && leads_)
        prefetch_queries(queries);

      const int volume = sequence.batch * args_.kv_batched;
      const int first_wanted = first_wanted_key<Config>(args_.forward, work);
      const int key_head = work.head / args_.forward.key_group, value_head = work.head / args_.forward.value_group;
      WL_NO_UNROLL for (int done = 0; done < work.key_blocks; ++done) {
        const KeyStep step = walk.next();
        const int first_key = step.first_key, row = sequence.key_start + first_key;
        const KeyRange wanted{first_wanted - first_key, sequence.keys - first_key};
        if constexpr (Config::kHasBlockMask || Layout::kStagesScores) keys_.accompany(work, step);
        keys_.load({{0, row, key_head, volume}, wanted});
        values_.load(due_values, round > 0 || done > 0);
        if (done == 0 && leads_) load_queries(queries);
        due_values = {{work.first_channel, row, value_head, volume}, wanted};
      }
    }
    keys_.load({}, false);
    values_.load(due_values, round > 0);
    keys_.load({}, false);
    values_.load({}, false);
    if (!leads_) return;

    if constexpr (Layout::kHasCodes) values_.end_values();
    if (ptx::elect_one()) shared_.work[round % Layout::kWorkSlots].key_blocks = 0;
    WL_UNROLL for (auto& pipeline : shared_.q_pipelines) {
      ptx::Barrier& full = q_cursor_.wait_until_empty(pipeline);
      if (ptx::elect_one()) full.arrive();
    }
  }

 private:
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
    constexpr int kPanelColumns = Config::kKeyLine / sizeof(typename Layout::T);
    WL_NO_UNROLL for (int i = 0; i < kWarpgroups * divide_up(Layout::kDepth, kPanelColumns); ++i) {
      ptx::prefetch_box(args_.q_map,
                        {i / kWarpgroups * kPanelColumns, at.row + i % kWarpgroups * 64, at.plane, at.volume});
    }
  }

  WL_DEVICE void load_queries(ptx::BoxOrigin at) {
    WL_NO_UNROLL for (int warpgroup = 0; warpgroup < kWarpgroups; ++warpgroup, at.row += 64) {
      ptx::Barrier& full = q_cursor_.wait_until_empty(shared_.q_pipelines[warpgroup]);
      if (ptx::elect_one())
        start_tile_load<Config::kInterleaved>(shared_.q[q_cursor_.stage()][warpgroup], args_.q_map, at, full);
    }
    q_cursor_.advance();
  }

  const HopperArguments& args_;
  typename Layout::Shared& shared_;
  bool leads_;
  Cursor<Layout::kQueryStages> q_cursor_;
  Loader<false> keys_;
  Loader<true> values_;
};

}  // namespace warploom::device
