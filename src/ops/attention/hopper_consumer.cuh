// The side of the Hopper kernel that computes: a warpgroup takes 64 rows of each tile.
#pragma once

#include "device/warpgroup_product.cuh"
#include "ops/attention/code_rows.cuh"
#include "ops/attention/epilogue.cuh"
#include "ops/attention/hopper_layout.cuh"

namespace warploom::device {

template <class Config>
class HopperConsumer : HopperLayout<Config> {
  using Layout = HopperLayout<Config>;
  using Layout::kKeys, Layout::kStages, Layout::kHasCodes;
  using T = typename Config::Element;
  using Sum = Choose<kSame<T, i8>, int, float>;
  static constexpr int kWidth = Config::kSliceChannels, kPieces = kHasCodes && kWidth > 128 ? 2 : 1;

 public:
  WL_DEVICE HopperConsumer(const ForwardArguments& args, typename Layout::Shared& shared, int warp)
      : args_(args), shared_(shared), warp_(warp) {}

  /// Each step multiplies Q by one key block and the previous block's weights by its values, then does the softmax
  /// while another warpgroup has the tensor cores. The steps run on from tile to tile, so the pipeline never drains.
  WL_DEVICE void run_overlapped() {
    const Turns<Layout::kWarpgroups> turns(warp_ / 4);
    const auto step = [&](bool accumulate) {
      turns.take();
      start_scores();
      start_values(accumulate);
      turns.pass();
      finish_scores<1>();
      finish_values();
      round_weights();
    };
    if (!next_tile()) return turns.finish();
    result_.clear();
    turns.take();
    start_scores();
    turns.pass();
    finish_scores<0>();
    round_weights();
    while (true) {
      // A tile's first product with V overwrites the result, which saves clearing it again.
      bool accumulate = false;
      WL_NO_UNROLL for (; blocks_left_ > 0; accumulate = true) {
        step(accumulate);
        shrink_result();
      }
      const Ending ending = end_tile();
      const bool more = next_tile();
      if (more) {
        step(accumulate);
      } else {
        start_values(accumulate);
        finish_values();
      }
      write(ending);
      if (!more) return turns.finish();
    }
  }

  /// One thing at a time. That takes fewer registers, so more warpgroups can cover each other's waits.
  WL_DEVICE void run_in_order() {
    result_.clear();
    while (next_tile()) {
      WL_NO_UNROLL for (bool accumulate = false; blocks_left_ > 0; accumulate = true) {
        start_scores();
        finish_scores<0>();
        round_weights();
        if (accumulate) shrink_result();
        WL_UNROLL for (int piece = 0; piece < kPieces; ++piece) {
          start_values(accumulate, piece);
          finish_values(piece);
        }
      }
      write(end_tile());
    }
  }

 private:
  struct Ending {
    const Work* work;
    OnlineSoftmax softmax;
    float factors[2];
  };

  WL_DEVICE bool next_tile() {
    q_cursor_.wait_until_full(q_pipeline());
    work_ = &shared_.work[tiles_begun_++ % Layout::kWorkSlots];
    blocks_left_ = warp_uniform(work_->key_blocks);
    if (blocks_left_ == 0) return false;
    first_key_ = warp_uniform(work_->last_key_block) * kKeys;
    strip_.begin(args_, *work_, work_->first_row + 16 * warp_);
    if constexpr (kHasCodes) {
      rows_.begin(args_, *work_, work_->first_row + 16 * warp_);
    } else {
      rows_ = {};
    }
    if constexpr (Config::kQueryInRegisters) {
      load_operand(query_, queries(), warp_ % 4 * 16);
      __syncwarp();
      q_cursor_.release(q_pipeline());
    }
    return true;
  }

  WL_DEVICE Ending end_tile() const {
    Ending ending{work_, {}, {1, 1}};
    if constexpr (kHasCodes) {
      ending.softmax = rows_.finish(args_, ending.factors);
    } else {
      ending.softmax = rows_;
    }
    return ending;
  }

  WL_DEVICE void write(const Ending& ending) {
    Epilogue<Config>(args_, *ending.work, ending.work->first_row + 16 * warp_)
        .write(result_, ending.softmax, ending.factors);
    if constexpr (kHasCodes) result_.clear();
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
    if constexpr (kHasCodes) {
      rows_.fetch(first_key_);
      start_multiply_transposed(dots_, queries(), shared_.k[k_cursor_.stage()]);
    } else if constexpr (Config::kQueryInRegisters) {
      start_multiply_transposed(scores_, query_, shared_.k[k_cursor_.stage()]);
    } else {
      start_multiply_transposed(scores_, queries(), shared_.k[k_cursor_.stage()]);
    }
  }

  /// Leaves the block's weights in `scores_`. `kPending` products started later may still be running.
  template <int kPending>
  WL_DEVICE void finish_scores() {
    const KeyStep step{first_key_, state_};
    strip_.fetch(args_, step);
    if constexpr (kHasCodes) {
      finish_products<kPending>(dots_);
    } else {
      finish_products<kPending>(scores_);
    }
    if constexpr (Config::kHasBlockMask || Layout::kStagesScores) __syncwarp();
    k_cursor_.release(shared_.k_pipeline, ptx::cluster_size());
    --blocks_left_;
    if (!Config::kQueryInRegisters && blocks_left_ == 0) q_cursor_.release(q_pipeline());
    if constexpr (kHasCodes) {
      rows_.weigh(dots_, scores_, strip_, args_, step, shrink_, next_factors_);
    } else {
      strip_.apply(scores_, args_, step);
      rows_.template update<false>(scores_, args_.scalars.log2_unit, shrink_);
    }
    strip_.drop(scores_, args_, step.first_key);
    first_key_ -= kKeys;
  }

  WL_DEVICE void round_weights() {
    weights_.round_from(scores_);
    WL_UNROLL for (int half = 0; half < 2 && kHasCodes; ++half) factors_[half] = next_factors_[half];
  }

  /// Once a row's largest score is behind it, nothing shrinks. Only wide results repay the test.
  WL_DEVICE void shrink_result() {
    if ((!kHasCodes && kWidth <= 64) || __any_sync(~0U, shrink_[0] != 1 || shrink_[1] != 1))
      result_.scale_rows(shrink_);
  }

  WL_DEVICE void start_values(bool accumulate, int piece = 0) {
    if constexpr (kHasCodes) {
      if (piece == 0) v_cursor_.wait_until_full(shared_.turned_pipeline);
      start_multiply_codes(part_, weights_, shared_.turned.items[v_cursor_.stage()], piece * kWidth / kPieces);
    } else {
      v_cursor_.wait_until_full(shared_.v_pipeline);
      start_multiply(result_, weights_, shared_.v[v_cursor_.stage()], accumulate);
    }
  }

  WL_DEVICE void finish_values(int piece = 0) {
    if constexpr (kHasCodes) {
      finish_products<0>(part_, weights_);
      if (piece + 1 == kPieces) v_cursor_.release(shared_.turned_pipeline);
      WL_UNROLL for (int i = 0; i < part_.kCount; ++i) {
        float& sum = result_.values[piece * part_.kCount + i];
        sum = fmaf(static_cast<float>(part_.values[i]), factors_[part_.half_of(i)], sum);
      }
    } else {
      finish_products<0>(result_, weights_);
      v_cursor_.release(shared_.v_pipeline, ptx::cluster_size());
    }
  }

  WL_DEVICE auto& q_pipeline() const { return shared_.q_pipelines[warp_ / 4]; }
  WL_DEVICE auto& queries() const { return shared_.q[q_cursor_.stage()][warp_ / 4]; }

  const ForwardArguments& args_;
  typename Layout::Shared& shared_;
  int warp_;  ///< Counted among the consumers.
  Cursor<Layout::kQueryStages> q_cursor_;
  Cursor<kStages> k_cursor_, v_cursor_;

  const Work* work_;
  u32 tiles_begun_ = 0;
  int blocks_left_, first_key_;
  BlockState state_ = kPartial;
  ScoreStrip<Config> strip_;
  Choose<kHasCodes, CodeRows<Config>, OnlineSoftmax> rows_;
  float shrink_[2];

  Operand<T, Layout::kDepth> query_;
  Accumulator<kKeys> scores_;
  Operand<Choose<kHasCodes, typename CodeRows<Config>::Weight, T>, kKeys> weights_;
  Accumulator<kWidth> result_;

  // For codes: the products themselves, and what those with V are multiplied by.
  Accumulator<kKeys, Sum> dots_;
  Accumulator<kWidth / kPieces, Sum> part_;
  float factors_[2], next_factors_[2];
};

}  // namespace warploom::device
