// A pass on Hopper. Blocks are persistent: one warp loads, and two warpgroups own 64 rows each.
//
// A step makes the dot products and the flows of one streamed block, turns them into weights and gradients, and adds
// their products with that block to the owned gradients. A pass that owns keys can also add to the queries' sums.
#pragma once

#include "device/warpgroup_product.cuh"
#include "ops/attention/backward/hopper_producer.cuh"
#include "ops/attention/backward/strip.cuh"

namespace warploom::device {

template <class Config>
class PassConsumer {
  using Layout = PassLayout<Config>;
  using T = typename Config::Element;
  using Strip = GradientStrip<Config>;
  static constexpr int kColumns = Layout::kColumns;
  static constexpr bool kFirst = Config::kMakesFirst, kSecond = Config::kMakesSecond, kSums = Config::kSumsQueries;

 public:
  WL_DEVICE PassConsumer(const PassArguments& args, typename Layout::Shared& shared, int warp)
      : args_(args), shared_(shared), warp_(warp) {}

  WL_DEVICE void run() {
    while (warp_uniform(next_work().head) >= 0) {
      owned_.clear();
      owned_cursor_.wait_until_full(shared_.owned_pipeline);
      WL_NO_UNROLL for (int heads_left = Config::kHasGroups ? args_.heads_per_tile : 1;; next_work()) {
        stream_head(--heads_left == 0);
        if (heads_left == 0) break;
        release_work();
      }
      owned_.write(args_, work(), work().first_row + 16 * warp_);
      release_work();
    }
    if constexpr (kSums) ptx::wait_for_stores<0>();
  }

 private:
  WL_DEVICE const Work& work() const { return shared_.work[work_cursor_.stage()]; }

  WL_DEVICE const Work& next_work() const {
    work_cursor_.wait_until_full(shared_.work_pipeline);
    return work();
  }

  WL_DEVICE void release_work() {
    __syncwarp();
    work_cursor_.release(shared_.work_pipeline);
  }

  WL_DEVICE void stream_head(bool ends_tile) {
    strip_.begin(args_, work(), work().first_row + 16 * warp_);
    const Sequence& sequence = work().sequence;
    if constexpr (kSums) {
      const i64 slot = args_.slots.first(sequence.batch, work().head, sequence.key_start) + sum_row() + warp_ % 4 * 16;
      first_piece_ = Slots<Config>::piece(args_.slots, slot, sum_panel());
    }
    int left = warp_uniform(work().key_blocks);
    if (left == 0) leave_owned(ends_tile);
    WL_NO_UNROLL for (; left > 0; --left) step(ends_tile && left == 1);
    strip_.end(args_);
  }

  /// The sooner, the more of the next tile's load is hidden.
  WL_DEVICE void leave_owned(bool is_last_use) {
    if (is_last_use) owned_cursor_.release(shared_.owned_pipeline);
  }

  WL_DEVICE void step(bool is_last) {
    const int stage = first_cursor_.stage();
    const auto& first = shared_.streamed_first[stage];
    const auto& second = shared_.streamed_second[second_cursor_.stage()];
    const float* statistics = shared_.statistics[stage];
    Accumulator<kColumns> dots, flows;
    Operand<T, kColumns> weights, gradients;

    first_cursor_.wait_until_full(shared_.first_pipeline);
    const KeyStep step = shared_.steps[stage];
    strip_.read_statistics(statistics, flows);
    if constexpr (Layout::kStagesScores) strip_.read(shared_.staged.items[stage], 16 * warp_, step);
    if constexpr (Layout::kSecondStages > 1) second_cursor_.wait_until_full(shared_.second_pipeline);
    if constexpr (Strip::kStartsFlows) pin(flows);
    start_multiply_transposed(dots, shared_.first[owned_cursor_.stage()].factor(), first.factor(), warp_ / 4 * 64);
    if constexpr (Layout::kSecondStages == 1) second_cursor_.wait_until_full(shared_.second_pipeline);
    if constexpr (kFirst)
      start_multiply_transposed<Strip::kStartsFlows>(flows, shared_.second.items[owned_cursor_.stage()].factor(),
                                                     second.factor(), warp_ / 4 * 64);
    strip_.fetch(args_, step);

    // A lone stage has to be given back at once.
    constexpr bool kFlowsFirst = Strip::kWeighsFlows || (kFirst && !kSecond && Layout::kSecondStages == 1);
    finish_products<kFirst && !kFlowsFirst ? 1 : 0>(dots);
    if constexpr (kFlowsFirst) take_flows<0>(flows, is_last);
    strip_.weigh(args_, step, statistics, dots, flows, [&](const Accumulator<kColumns>& given) {
      if constexpr (kSecond) weights.round_from(given);
    });
    if constexpr (kSecond) start_multiply(owned_.second, weights, second.values(), true);
    if constexpr (kFirst) {
      if constexpr (!kFlowsFirst) take_flows<kSecond ? 1 : 0>(flows, is_last);
      strip_.differentiate(statistics, dots, flows);
      gradients.round_from(dots);
      if constexpr (kSums) share(gradients);
      start_multiply(owned_.first, gradients, first.values(), true);
      if constexpr (kSums) start_sums();
      finish_products<kSums ? 1 : 0>(owned_.first, gradients);
    } else {
      leave_owned(is_last);
    }
    if constexpr (kSecond) {
      finish_products<kSums ? 1 : 0>(owned_.second, weights);
      second_cursor_.release(shared_.second_pipeline);
    }
    __syncwarp();  // Every lane reads the step and the statistics.
    first_cursor_.release(shared_.first_pipeline);
    if constexpr (kSums) {
      finish_products<0>(sums_);
      leave_owned(is_last);
      add_sums(step.first_key);
    }
  }

  template <int kPending>
  WL_DEVICE void take_flows(Accumulator<kColumns>& flows, bool is_last) {
    finish_products<kPending>(flows);
    if constexpr (!kSecond) second_cursor_.release(shared_.second_pipeline);
    if constexpr (!kSums) leave_owned(is_last);
  }

  // The warpgroups divide a step's sums by channels, or by queries, or else each sums over its own keys.
  static constexpr bool kSplitsChannels = Slots<Config>::kPanels == 2, kSplitsQueries = kColumns == 128;
  WL_DEVICE int sum_panel() const { return kSplitsChannels ? warp_ / 4 : 0; }
  WL_DEVICE int sum_row() const { return kSplitsQueries ? warp_ / 4 * 64 : 0; }

  /// With two buffers, a warp that has seen the last step's full knows that the one before is no longer read.
  WL_DEVICE void share(const Operand<T, kColumns>& gradients) {
    auto& tile = shared_.gradients.items[gradient_cursor_.stage()];
    WL_UNROLL for (int i = 0; i < kColumns / 16; ++i) ptx::store_matrices(
        shared_address(tile.chunk(16 * warp_ + lane_index() % 16, 16 * i + lane_index() / 16 * 8)), gradients.steps[i]);
    ptx::fence_for_async_readers();
    __syncwarp();
    if (lane_index() == 0) shared_.gradients_full[gradient_cursor_.stage()].arrive();
  }

  WL_DEVICE void start_sums() {
    constexpr int kKeys = kSplitsChannels || kSplitsQueries ? Layout::kRows : 64;
    const int first_key = kKeys == 64 ? warp_ / 4 * 64 : 0;
    const TileDescriptor gradients(shared_.gradients.items[gradient_cursor_.stage()]);
    const TileDescriptor keys(shared_.first[owned_cursor_.stage()].values());
    shared_.gradients_full[gradient_cursor_.stage()].wait(gradient_cursor_.lap_parity());
    gradient_cursor_.advance();
    ptx::fence_products();
    WL_UNROLL for (int key = 0; key < kKeys; key += 16) {
      ptx::Wgmma<64>::issue<T, true, true>(sums_.values, gradients.at(first_key + key, sum_row()),
                                           keys.at(first_key + key, 64 * sum_panel()), key > 0);
    }
    ptx::commit_products();
  }

  /// The copy engine adds to global memory much faster than threads do.
  WL_DEVICE void add_sums(int first_query) {
    auto& piece = shared_.pieces.items[warp_];
    ptx::wait_for_stores<0>();
    __syncwarp();
    WL_UNROLL for (int i = 0; i < 32; i += 4) piece[i / 4 * kWarpSize + lane_index()] = {
        sums_.values[i], sums_.values[i + 1], sums_.values[i + 2], sums_.values[i + 3]};
    ptx::fence_for_async_readers();
    __syncwarp();
    if (ptx::elect_one())
      ptx::add_floats(first_piece_ + i64{first_query} * (16 * Slots<Config>::kPanels), shared_address(piece),
                      sizeof piece);
    ptx::commit_stores();
  }

  const PassArguments& args_;
  typename Layout::Shared& shared_;
  int warp_;  ///< Counted among the consumers.
  Cursor<Layout::kWorkSlots> work_cursor_;
  Cursor<Layout::kOwnedStages> owned_cursor_;
  Cursor<Layout::kStages> first_cursor_;
  Cursor<Layout::kSecondStages> second_cursor_;
  Cursor<2> gradient_cursor_;

  Strip strip_;
  OwnedGradients<Config> owned_;
  Accumulator<64> sums_;
  float4* first_piece_;
};

extern "C" __global__ void __launch_bounds__(PassLayout<Config>::kThreads, 1)
    WL_KERNEL_NAME(const __grid_constant__ HopperPassArguments args) {
  using Layout = PassLayout<Config>;
  auto& shared = shared_memory<Layout::Shared>();
  const int warp = warp_index();
  if (threadIdx.x == 0) {
    WL_UNROLL for (int i = 0; i < 2; ++i) {
      ptx::prefetch_map(Config::kMultipliesCodes ? args.owned_maps[i].codes : args.owned_maps[i].values);
      ptx::prefetch_map(Config::kMultipliesCodes ? args.streamed_maps[i].codes : args.streamed_maps[i].values);
      shared.gradients_full[i].init(Layout::kWarps);
    }
    shared.work_pipeline.init(Layout::kWarps);
    shared.owned_pipeline.init(Layout::kWarps, Config::kMakesFirst ? 2 : 1);
    shared.first_pipeline.init(Layout::kWarps, Layout::kStagesScores ? 3 : 2);
    shared.second_pipeline.init(Layout::kWarps);
    shared.ragged_tile.init(1);
    ptx::Barrier::fence_init();
  }
  __syncthreads();
  ptx::wait_for_previous_kernel();

  if (warp < 4) {
    ptx::shrink_registers<24>();
    if (warp == 0) PassProducer<Config>(args, shared).run();
  } else {
    ptx::grow_registers<240>();
    PassConsumer<Config>(args.pass, shared, warp - 4).run();
  }
}

}  // namespace warploom::device
