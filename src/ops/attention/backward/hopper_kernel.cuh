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
  static constexpr bool kDefers = kSums && (Config::kX & 2), kEarlySums = kSums && (Config::kX & 4),
                        kTurns = (Config::kX & 8) != 0;

 public:
  WL_DEVICE PassConsumer(const PassArguments& args, typename Layout::Shared& shared, int warp)
      : args_(args), shared_(shared), warp_(warp), turns_(warp / 4) {}

  WL_DEVICE void run() {
    while (warp_uniform(next_work().head) >= 0) {
      owned_.clear();
      owned_cursor_.wait_until_full(shared_.owned_pipeline);
      if constexpr (Config::kOwnedInRegisters > 0)
        load_operand(owned_first_, shared_.first[owned_cursor_.stage()], 16 * warp_);
      if constexpr (Config::kOwnedInRegisters > 1 && kFirst)
        load_operand(owned_second_, shared_.second.items[owned_cursor_.stage()], 16 * warp_);
      WL_NO_UNROLL for (int heads_left = Config::kHasGroups ? args_.heads_per_tile : 1;; next_work()) {
        stream_head();
        if (--heads_left == 0) break;
        release_work();
      }
      owned_cursor_.release(shared_.owned_pipeline);
      owned_.write(args_, work(), work().first_row + 16 * warp_);
      release_work();
    }
    if constexpr (kSums && Config::kStagesSums) ptx::wait_for_stores<0>();
    turns_.finish();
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

  WL_DEVICE void stream_head() {
    strip_.begin(args_, work(), work().first_row + 16 * warp_);
    const Sequence& sequence = work().sequence;
    if constexpr (kSums) {
      const i64 slot = args_.slots.first(sequence.batch, work().head, sequence.key_start) + sum_row() + warp_ % 4 * 16;
      first_piece_ = Slots<Config>::piece(args_.slots, slot, sum_panel());
    }
    summed_key_ = -1;
    if constexpr (kDefers) sums_.clear();
    WL_NO_UNROLL for (int left = warp_uniform(work().key_blocks); left > 0; --left) step();
    if (kDefers && summed_key_ >= 0) add_sums();
    strip_.end(args_);
  }

  template <class Held, class Tile, class Streamed>
  WL_DEVICE void start_products(Accumulator<kColumns>& d, bool is_held, Held& held, const Tile& owned,
                                const Streamed& streamed) {
    if (is_held) {
      start_multiply_transposed(d, held, streamed);
    } else {
      start_multiply_transposed(d, owned, streamed, warp_ / 4 * 64);
    }
  }

  WL_DEVICE void step() {
    const auto& first = shared_.streamed_first[first_cursor_.stage()];
    const auto& second = shared_.streamed_second[second_cursor_.stage()];
    const float* statistics = shared_.statistics[first_cursor_.stage()];
    Accumulator<kColumns> dots, flows;
    Operand<T, kColumns> weights, gradients;

    first_cursor_.wait_until_full(shared_.first_pipeline);
    turns_.take();
    start_products(dots, Config::kOwnedInRegisters > 0, owned_first_, shared_.first[owned_cursor_.stage()], first);
    const KeyStep step = shared_.steps[first_cursor_.stage()];
    if (kDefers && summed_key_ >= 0) add_sums();
    second_cursor_.wait_until_full(shared_.second_pipeline);
    if constexpr (kFirst)
      start_products(flows, Config::kOwnedInRegisters > 1, owned_second_, shared_.second.items[owned_cursor_.stage()],
                     second);
    turns_.pass();
    strip_.fetch(args_, step);

    constexpr bool kFlowsFirst = Strip::kWeighsFlows || (kFirst && !kSecond && Layout::kSecondStages == 1);
    if constexpr (kFlowsFirst) {
      finish_products<0>(dots, flows);
      if constexpr (!kSecond) second_cursor_.release(shared_.second_pipeline);
    } else {
      finish_products<kFirst ? 1 : 0>(dots);
    }
    strip_.weigh(args_, step, statistics, dots, flows, [&](const Accumulator<kColumns>& given) {
      if constexpr (kSecond) weights.round_from(given);
    });
    if constexpr (!kFirst) release_first();
    constexpr bool kLateSecond = kSecond && kFirst && (Config::kX & 16);
    if constexpr (kSecond && !kLateSecond) start_multiply(owned_.second, weights, second, true);

    if constexpr (kFirst) {
      if constexpr (!kFlowsFirst) {
        finish_products<kSecond && !kLateSecond ? 1 : 0>(flows);
        if constexpr (!kSecond) second_cursor_.release(shared_.second_pipeline);
      }
      strip_.differentiate(statistics, dots, flows);
      gradients.round_from(dots);
      if constexpr (kSums) share(gradients);
      turns_.take();
      if constexpr (kLateSecond) start_multiply(owned_.second, weights, second, true);
      if constexpr (kEarlySums) turns_.pass();
      if constexpr (kEarlySums) start_sums();
      start_multiply(owned_.first, gradients, first, true);
      if constexpr (!kEarlySums) turns_.pass();
      if constexpr (kSums && !kEarlySums) start_sums();
    }
    summed_key_ = step.first_key;
    if constexpr (kEarlySums) {
      finish_products<1>(owned_.second, weights, sums_);
      second_cursor_.release(shared_.second_pipeline);
      if constexpr (!kDefers) add_sums();
      finish_products<0>(owned_.first, gradients);
      release_first();
      return;
    }
    ptx::wait_for_products<kSums ? 1 : 0>();
    if constexpr (kSecond) {
      pin(owned_.second), pin(weights);
      second_cursor_.release(shared_.second_pipeline);
    }
    if constexpr (kFirst) {
      pin(owned_.first), pin(gradients);
      release_first();
    }
    if constexpr (kSums) finish_products<0>(sums_);
    if constexpr (kSums && !kDefers) add_sums();
  }

  /// Every lane reads the step and the statistics.
  WL_DEVICE void release_first() {
    __syncwarp();
    first_cursor_.release(shared_.first_pipeline);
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
    const TileDescriptor keys(shared_.first[owned_cursor_.stage()]);
    shared_.gradients_full[gradient_cursor_.stage()].wait(gradient_cursor_.lap_parity());
    gradient_cursor_.advance();
    ptx::fence_products();
    WL_UNROLL for (int key = 0; key < kKeys; key += 16) {
      ptx::Wgmma<64>::issue<T, true, true>(sums_.values, gradients.at(first_key + key, sum_row()),
                                           keys.at(first_key + key, 64 * sum_panel()), key > 0);
    }
    ptx::commit_products();
  }

  WL_DEVICE void add_sums() {
    float4* piece = first_piece_ + i64{summed_key_} * (16 * Slots<Config>::kPanels);
    const auto four = [&](int i) {
      return float4{sums_.values[4 * i], sums_.values[4 * i + 1], sums_.values[4 * i + 2], sums_.values[4 * i + 3]};
    };
    if constexpr (Config::kStagesSums) {
      float4* staged = shared_.pieces.items[warp_];
      ptx::wait_for_stores<0>();
      __syncwarp();
      WL_UNROLL for (int i = 0; i < 8; ++i) staged[i * kWarpSize + lane_index()] = four(i);
      ptx::fence_for_async_readers();
      __syncwarp();
      if (ptx::elect_one()) ptx::add_floats(piece, shared_address(staged), sizeof shared_.pieces.items[0]);
      ptx::commit_stores();
    } else {
      WL_UNROLL for (int i = 0; i < 8; ++i) ptx::add_floats(piece + i * kWarpSize + lane_index(), four(i));
    }
  }

  const PassArguments& args_;
  typename Layout::Shared& shared_;
  int warp_;  ///< Counted among the consumers.
  Turns<kTurns && kFirst ? 2 : 1> turns_;
  Cursor<Layout::kWorkSlots> work_cursor_;
  Cursor<Layout::kOwnedStages> owned_cursor_;
  Cursor<Layout::kStages> first_cursor_;
  Cursor<Layout::kSecondStages> second_cursor_;
  Cursor<2> gradient_cursor_;

  Strip strip_;
  OwnedGradients<Config> owned_;
  Operand<T, Config::kFirstDepth> owned_first_;
  Operand<T, Config::kSecondDepth> owned_second_;
  Accumulator<64> sums_;
  float4* first_piece_;
  int summed_key_;
};

extern "C" __global__ void __launch_bounds__(PassLayout<Config>::kThreads, 1)
    WL_KERNEL_NAME(const __grid_constant__ HopperPassArguments args) {
  using Layout = PassLayout<Config>;
  auto& shared = shared_memory<Layout::Shared>();
  const int warp = warp_index();
  if (threadIdx.x == 0) {
    WL_UNROLL for (int i = 0; i < 2; ++i) {
      ptx::prefetch_map(args.owned_maps[i]);
      ptx::prefetch_map(args.streamed_maps[i]);
      shared.gradients_full[i].init(Layout::kWarps);
    }
    shared.work_pipeline.init(Layout::kWarps);
    shared.owned_pipeline.init(Layout::kWarps, Config::kMakesFirst ? 2 : 1);
    shared.first_pipeline.init(Layout::kWarps, 2);
    shared.second_pipeline.init(Layout::kWarps);
    shared.ragged_tile.init(1);
    ptx::Barrier::fence_init();
  }
  __syncthreads();
  ptx::wait_for_previous_kernel();

  if (warp < 4) {
    ptx::shrink_registers<Config::kProducerRegisters>();
    if (warp == 0) PassProducer<Config>(args, shared).run();
  } else {
    ptx::grow_registers<(504 - Config::kProducerRegisters) / 2>();
    PassConsumer<Config>(args.pass, shared, warp - 4).run();
  }
}

}  // namespace warploom::device
