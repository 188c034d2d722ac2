// Which weights dropout keeps.
#pragma once

#include "device/ptx/mma.cuh"
#include "ops/attention/score_block.cuh"

namespace warploom::device {

/// For one warp's 16 rows. See `DropoutArguments` for the order of the draws.
template <class Config>
class DropoutStrip {
 public:
  /// Whether each of a thread's eight weights in 16 columns stays.
  struct Kept {
    bool weights[8];
  };

  WL_DEVICE void begin(const ForwardArguments& args, const Work& work, int first_row) {
    if constexpr (Config::kDropout == kDrawn) {
      seed_ = args.dropout.seed.at(0, 0, 0);
      batch_ = work.sequence.batch;
      head_ = work.head;
      first_row_ = first_row;
    }
    if constexpr (Config::kDropout == kGiven) mask_.begin(args.dropout.mask, work, first_row);
  }

  WL_DEVICE void fetch(const ForwardArguments& args, int first_key, int keys) {
    if constexpr (Config::kDropout == kGiven) mask_.fetch(args.dropout.mask, first_key, keys);
  }

  WL_DEVICE Kept kept(const ForwardArguments& args, int first_key, int step) const {
    Kept kept;
    if constexpr (Config::kDropout == kDrawn) {
      const int column = first_key + 16 * step;
      const int query = Config::kTransposed ? column : first_row_, key = Config::kTransposed ? first_row_ : column;
      Philox draws = dropout_draws(seed_, batch_, head_, query + thread_row(0), key + thread_column());
      WL_UNROLL for (int i = 0; i < 4; ++i) {
        const u32 word = Config::kTransposed ? ptx::transpose_matrix(draws.words[i % 2 * 2 + i / 2]) : draws.words[i];
        kept.weights[2 * i] = word << 16 >= args.dropout.threshold;
        kept.weights[2 * i + 1] = word >= args.dropout.threshold;
      }
    } else {
      WL_UNROLL for (int i = 0; i < 8; ++i) kept.weights[i] = Config::kDropout == kNoDropout || mask_[8 * step + i];
    }
    return kept;
  }

 private:
  u64 seed_;
  int batch_, head_, first_row_;
  ScoreBlock<u8, Config::kBlockKeys> mask_;
};

}  // namespace warploom::device
