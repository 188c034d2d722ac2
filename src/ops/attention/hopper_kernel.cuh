// Attention forward on Hopper. Blocks are persistent: one warp chooses tiles and feeds them through the copy engine,
// and warpgroups of 64 rows each compute them with wgmma.
//
// Each step multiplies Q by one key block and the previous block's weights by its values, then does the softmax while
// another warpgroup has the tensor cores. The steps run on from tile to tile, so the pipeline never drains.
#pragma once

#include "device/pipeline.cuh"
#include "device/warpgroup_product.cuh"
#include "ops/attention/epilogue.cuh"
#include "ops/attention/scores.cuh"

namespace warploom::device {

template <class Config>
struct HopperLayout {
  using T = typename Config::Element;
  static constexpr int kWarpgroups = Config::kWarpgroups, kStages = Config::kStages, kKeys = Config::kBlockKeys;
  static constexpr int kRows = 64 * kWarpgroups, kDepth = round_up(Config::kKeyChannels, 16);
  static constexpr int kThreads = (kWarpgroups + 1) * kWarpgroupSize;
  /// The producer describes tile n once every warpgroup has begun tile n - 2, and so may be writing out tile n - 3.
  static constexpr u32 kWorkSlots = 4;

  struct Shared {
    SwizzledTile<T, 64, kDepth> q[kWarpgroups];
    SwizzledTile<T, kKeys, kDepth> k[kStages];
    SwizzledTile<T, kKeys, Config::kSliceChannels> v[kStages];
    Work work[kWorkSlots];  ///< Announced together with Q. One with no key blocks ends the kernel.
    Pipeline<1> q_pipelines[kWarpgroups];
    Pipeline<kStages> k_pipeline, v_pipeline;
    ptx::Barrier ragged_values;
  };
  static_assert(sizeof(Shared) == Config::kSharedBytes);
};

template <class Config>
class HopperProducer : HopperLayout<Config> {
  using Layout = HopperLayout<Config>;
  using Layout::kKeys, Layout::kRows, Layout::kStages, Layout::kWarpgroups;

 public:
  WL_DEVICE HopperProducer(const HopperArguments& args, typename Layout::Shared& shared)
      : args_(args), shared_(shared) {}

  /// Loads go out in the order in which their buffers come free: K one step ahead of V, and Q after the first K.
  WL_DEVICE void run() {
    const int sharers = ptx::cluster_size();
    const TileOrder<Config> order(args_.forward, kRows * sharers);
    const u32 tiles = order.count();
    u32 round = 0;
    for (u32 tile = blockIdx.x / sharers; tile < tiles; tile = next_tile(++round)) {
      Work work = order[tile];
      work.first_row += ptx::cluster_rank() * kRows;
      if (ptx::elect_one()) shared_.work[round % Layout::kWorkSlots] = work;
      const Sequence& sequence = work.sequence;
      const ptx::BoxOrigin queries{0, sequence.query_start + work.first_row, work.head,
                                   sequence.batch * args_.q_batched};
      if constexpr (!Config::kQueryInRegisters) prefetch_queries(queries);

      const int volume = sequence.batch * args_.kv_batched;
      const int key_head = work.head / args_.forward.key_group, value_head = work.head / args_.forward.value_group;
      WL_NO_UNROLL for (int done = 0; done < work.key_blocks; ++done) {
        const int first_key = (work.last_key_block - done) * kKeys, row = sequence.key_start + first_key;
        load_keys({0, row, key_head, volume});
        if (round > 0 || done > 0) load_due_values();
        if (done == 0) load_queries(queries);
        due_values_ = {work.first_channel, row, value_head, volume};
        due_rows_ = sequence.keys - first_key;
      }
    }
    if (round > 0) load_due_values();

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
    const u32 taken = lane_index() == 0 ? atomicAdd(&args_.forward.queue->tiles_taken, 1) : 0;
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

  WL_DEVICE void load_keys(ptx::BoxOrigin at) {
    ptx::Barrier& full = k_cursor_.wait_until_empty(shared_.k_pipeline);
    if (ptx::elect_one()) start_tile_load(shared_.k[k_cursor_.stage()], args_.k_map, at, full, ptx::cluster_size());
    k_cursor_.advance();
  }

  WL_DEVICE void load_due_values() {
    ptx::Barrier& full = v_cursor_.wait_until_empty(shared_.v_pipeline);
    auto& tile = shared_.v[v_cursor_.stage()];
    v_cursor_.advance();
    if (!Config::kRagged || due_rows_ >= kKeys) {
      if (ptx::elect_one()) start_tile_load(tile, args_.v_map, due_values_, full, ptx::cluster_size());
      return;
    }
    // What lies past a sequence's end may be NaN, which a weight of zero would not remove.
    if (ptx::elect_one()) start_tile_load(tile, args_.v_map, due_values_, shared_.ragged_values);
    shared_.ragged_values.wait(ragged_cursor_.lap_parity());
    ragged_cursor_.advance();
    tile.clear_rows_from(due_rows_);
    ptx::fence_for_async_readers();
    __syncwarp();
    if (ptx::elect_one()) full.arrive();
  }

  const HopperArguments& args_;
  typename Layout::Shared& shared_;
  Cursor<1> q_cursor_, ragged_cursor_;
  Cursor<kStages> k_cursor_, v_cursor_;
  ptx::BoxOrigin due_values_{};
  int due_rows_ = 0;
};

template <class Config>
class HopperConsumer : HopperLayout<Config> {
  using Layout = HopperLayout<Config>;
  using Layout::kKeys, Layout::kStages;
  using T = typename Config::Element;

 public:
  WL_DEVICE HopperConsumer(const ForwardArguments& args, typename Layout::Shared& shared, int warp)
      : args_(args), shared_(shared), warp_(warp), turns_(warp / 4) {}

  WL_DEVICE void run() {
    if (!next_tile()) return turns_.finish();
    result_.clear();
    turns_.take();
    start_scores();
    turns_.pass();
    finish_scores<0>();
    weights_.round_from(scores_);
    while (true) {
      // A tile's first product with V overwrites the result, which saves clearing it again.
      bool accumulate = false;
      WL_NO_UNROLL for (; blocks_left_ > 0; accumulate = true) {
        step(accumulate);
        weights_.round_from(scores_);
        // Once a row's largest score is behind it, nothing shrinks. Only wide results repay the test.
        if (Config::kSliceChannels <= 64 || __any_sync(~0U, shrink_[0] != 1 || shrink_[1] != 1))
          result_.scale_rows(shrink_);
      }
      const OnlineSoftmax finished = softmax_;
      const Work& finished_work = *work_;
      const bool more = next_tile();
      if (more) {
        step(accumulate);
        weights_.round_from(scores_);
      } else {
        start_values(accumulate);
        finish_values();
      }
      Epilogue<Config>(args_, finished_work, finished_work.first_row + 16 * warp_).write(result_, finished);
      if (!more) return turns_.finish();
    }
  }

 private:
  WL_DEVICE bool next_tile() {
    q_cursor_.wait_until_full(q_pipeline());
    work_ = &shared_.work[tiles_begun_++ % Layout::kWorkSlots];
    blocks_left_ = warp_uniform(work_->key_blocks);
    if (blocks_left_ == 0) return false;
    first_key_ = warp_uniform(work_->last_key_block) * kKeys;
    strip_.begin(args_, *work_, work_->first_row + 16 * warp_);
    softmax_ = {};
    if constexpr (Config::kQueryInRegisters) {
      load_operand(query_, shared_.q[warp_ / 4], warp_ % 4 * 16);
      __syncwarp();
      q_cursor_.release(q_pipeline());
    }
    return true;
  }

  WL_DEVICE void step(bool accumulate) {
    turns_.take();
    start_scores();
    start_values(accumulate);
    turns_.pass();
    finish_scores<1>();
    finish_values();
  }

  WL_DEVICE void start_scores() {
    k_cursor_.wait_until_full(shared_.k_pipeline);
    if constexpr (Config::kQueryInRegisters) {
      start_multiply_transposed(scores_, query_, shared_.k[k_cursor_.stage()]);
    } else {
      start_multiply_transposed(scores_, shared_.q[warp_ / 4], shared_.k[k_cursor_.stage()]);
    }
  }

  /// Leaves the block's weights in `scores_`. `kPending` products started later may still be running.
  template <int kPending>
  WL_DEVICE void finish_scores() {
    strip_.fetch(args_, first_key_);
    finish_products<kPending>(scores_);
    k_cursor_.release(shared_.k_pipeline, ptx::cluster_size());
    --blocks_left_;
    if (!Config::kQueryInRegisters && blocks_left_ == 0) q_cursor_.release(q_pipeline());
    strip_.apply(scores_, args_, first_key_);
    softmax_.template update<false>(scores_, args_.scalars.log2_unit, shrink_);
    first_key_ -= kKeys;
  }

  WL_DEVICE void start_values(bool accumulate) {
    v_cursor_.wait_until_full(shared_.v_pipeline);
    start_multiply(result_, weights_, shared_.v[v_cursor_.stage()], accumulate);
  }

  WL_DEVICE void finish_values() {
    finish_products<0>(result_, weights_);
    v_cursor_.release(shared_.v_pipeline, ptx::cluster_size());
  }

  WL_DEVICE Pipeline<1>& q_pipeline() const { return shared_.q_pipelines[warp_ / 4]; }

  const ForwardArguments& args_;
  typename Layout::Shared& shared_;
  int warp_;  ///< Counted among the consumers.
  Turns<Layout::kWarpgroups> turns_;
  Cursor<1> q_cursor_;
  Cursor<kStages> k_cursor_, v_cursor_;

  const Work* work_;
  u32 tiles_begun_ = 0;
  int blocks_left_, first_key_;
  ScoreStrip<Config> strip_;
  OnlineSoftmax softmax_;
  float shrink_[2];

  Operand<T, Layout::kDepth> query_;
  Accumulator<kKeys> scores_;
  Operand<T, kKeys> weights_;
  Accumulator<Config::kSliceChannels> result_;
};

extern "C" __global__ void __launch_bounds__(HopperLayout<Config>::kThreads, 1)
    WL_KERNEL_NAME(const __grid_constant__ HopperArguments args) {
  using Layout = HopperLayout<Config>;
  auto& shared = shared_memory<Layout::Shared>();
  const int warp = warp_index(), blocks = ptx::cluster_size();
  if (threadIdx.x == 0) {
    ptx::prefetch_map(args.k_map);
    ptx::prefetch_map(args.q_map);
    ptx::prefetch_map(args.v_map);
    for (auto& pipeline : shared.q_pipelines) pipeline.init(4);
    shared.k_pipeline.init(4 * Layout::kWarpgroups * blocks);
    shared.v_pipeline.init(4 * Layout::kWarpgroups * blocks);
    shared.ragged_values.init(1);
    ptx::Barrier::fence_init();
  }
  __syncthreads();
  if (blocks > 1) ptx::cluster_sync();
  ptx::wait_for_previous_kernel();

  if (warp < 4) {
    if constexpr (Layout::kWarpgroups > 1) ptx::shrink_registers<Config::kProducerRegisters>();
    if (warp == 0) HopperProducer<Config>(args, shared).run();
  } else {
    if constexpr (Layout::kWarpgroups > 1) ptx::grow_registers<Config::kConsumerRegisters>();
    HopperConsumer<Config>(args.forward, shared, warp - 4).run();
  }
  // A block's barriers must outlive its partner's last release.
  if (blocks > 1) ptx::cluster_sync();
}

}  // namespace warploom::device
