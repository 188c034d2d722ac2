// Attention forward on Hopper. Blocks are persistent: one warp chooses tiles and feeds them through the copy engine,
// and warpgroups of 64 rows each compute them with wgmma.
//
// Each step multiplies Q by one key block and the previous block's weights by its values, then does the softmax while
// another warpgroup has the tensor cores. The steps run on from tile to tile, so the pipeline never drains.
#pragma once

#include "device/warpgroup_product.cuh"
#include "ops/attention/epilogue.cuh"
#include "ops/attention/hopper_producer.cuh"
#include "ops/attention/scores.cuh"

namespace warploom::device {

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
    // Shared memory is slow to answer once the products are reading it.
    if constexpr (Config::kHasBlockMask) {
      first_key_ = shared_.steps[k_cursor_.stage()].first_key;
      state_ = shared_.steps[k_cursor_.stage()].state;
    }
    if constexpr (Layout::kStagesScores)
      strip_.read(shared_.staged.items[k_cursor_.stage()], 16 * warp_, {first_key_, state_});
    if constexpr (Config::kQueryInRegisters) {
      start_multiply_transposed(scores_, query_, shared_.k[k_cursor_.stage()]);
    } else {
      start_multiply_transposed(scores_, shared_.q[warp_ / 4], shared_.k[k_cursor_.stage()]);
    }
  }

  /// Leaves the block's weights in `scores_`. `kPending` products started later may still be running.
  template <int kPending>
  WL_DEVICE void finish_scores() {
    const KeyStep step{first_key_, state_};
    strip_.fetch(args_, step);
    finish_products<kPending>(scores_);
    if constexpr (Config::kHasBlockMask || Layout::kStagesScores) __syncwarp();
    k_cursor_.release(shared_.k_pipeline, ptx::cluster_size());
    --blocks_left_;
    if (!Config::kQueryInRegisters && blocks_left_ == 0) q_cursor_.release(q_pipeline());
    strip_.apply(scores_, args_, step);
    softmax_.template update<false>(scores_, args_.scalars.log2_unit, shrink_);
    strip_.drop(scores_, args_, step.first_key);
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
  BlockState state_ = kPartial;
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
    if constexpr (Config::kKeyLoad != kLoadByThreads) {
      ptx::prefetch_map(args.k_map);
      ptx::prefetch_map(args.v_map);
    }
    ptx::prefetch_map(args.q_map);
    for (auto& pipeline : shared.q_pipelines) pipeline.init(4);
    shared.k_pipeline.init(4 * Layout::kWarpgroups * blocks, Layout::kLoadingWarps + (Layout::kStagesScores ? 1 : 0));
    shared.v_pipeline.init(4 * Layout::kWarpgroups * blocks, Layout::kLoadingWarps);
    shared.ragged_values.init(Layout::kLoadingWarps);
    ptx::Barrier::fence_init();
  }
  __syncthreads();
  if (blocks > 1) ptx::cluster_sync();
  ptx::wait_for_previous_kernel();

  if (warp < 4) {
    if constexpr (Layout::kWarpgroups > 1) ptx::shrink_registers<Config::kProducerRegisters>();
    if (warp < Layout::kLoadingWarps) HopperProducer<Config>(args, shared, warp).run();
  } else {
    if constexpr (Layout::kWarpgroups > 1) ptx::grow_registers<Config::kConsumerRegisters>();
    HopperConsumer<Config>(args.forward, shared, warp - 4).run();
  }
  // A block's barriers must outlive its partner's last release.
  if (blocks > 1) ptx::cluster_sync();
}

}  // namespace warploom::device
