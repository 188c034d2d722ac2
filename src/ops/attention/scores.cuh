// Turns a strip's dot products into scores: the score rule, then the masks.
//
// With `Config::kTransposed` the arguments describe the transposed problem, whose rows are the keys. Only rules and
// dropout can tell.
#pragma once

#include "device/math.cuh"
#include "ops/attention/block_walk.cuh"
#include "ops/attention/dropout.cuh"

namespace warploom::device {

/// The variables of score_rule.cpp.
struct ScoreInputs : ScoreScalars {
  const Table* tables;
  float dot, bias, slope;
  float distance;  ///< The key's position less that of the row's diagonal.
  int batch, head, query, key;
  float lead;  ///< key - query
};

/// What one warp needs to know about its 16 rows for the length of a tile.
template <class Config>
class ScoreStrip {
 public:
  static constexpr int kKeys = Config::kBlockKeys;
  using Layout = Accumulator<kKeys>;

  /// The columns of a block that each of a thread's rows sees, counted from its first.
  struct Band {
    int begin, ends[2];

    WL_DEVICE bool has_begun(int i) const {
      return !Config::kHasLeftWindow || Layout::column_of(i) - 8 * Layout::half_of(i) >= begin;
    }
    WL_DEVICE bool has_ended(int i) const { return Layout::column_of(i) >= ends[Layout::half_of(i)]; }
  };

  WL_DEVICE void begin(const ForwardArguments& args, const Work& work, int first_row) {
    seen_by_all_ = {visible_keys(args, work.sequence, first_row + 15).begin,
                    visible_keys(args, work.sequence, first_row).end};
    diagonal_key_ = first_row + thread_row(0) + diagonal_of(args, work.sequence);
    keys_ = work.sequence.keys;
    batch_ = work.sequence.batch;
    head_ = work.head;
    position_ = rule_position<Config>(work.sequence, first_row + thread_row(0));
    if constexpr (Config::kHasBias) bias_.begin(args.bias, work, first_row);
    if constexpr (Config::kHasMask) mask_.begin(args.mask, work, first_row);
    if constexpr (Config::kHasAlibi) {
      slope_ = to_float(*address_of<typename Config::Slope>(args.alibi_slopes, batch_, head_, 0));
    }
    dropout.begin(args, work, first_row);
  }

  /// Takes the staged tensor's part of a key block.
  template <class Tile>
  WL_DEVICE void read(Tile& tile, int first_row, KeyStep step) {
    if constexpr (Config::kStaged == kStagedBias) {
      bias_.template read<Config::kTransposed>(tile, first_row);
    } else if (step.state == kPartial) {
      mask_.template read<Config::kTransposed>(tile, first_row);
    }
  }

  /// Starts to read the rest of the bias and the masks.
  WL_DEVICE void fetch(const ForwardArguments& args, KeyStep step) {
    if constexpr (Config::kHasBias && Config::kStaged != kStagedBias) bias_.fetch(args.bias, step.first_key, keys_);
    if (Config::kHasMask && Config::kStaged != kStagedMask && step.state == kPartial)
      mask_.fetch(args.mask, step.first_key, keys_);
    dropout.fetch(args, step.first_key, keys_);
  }

  /// For value `i` of the block.
  WL_DEVICE ScoreInputs inputs(const ForwardArguments& args, int first_key, int i, float dot) const {
    const int column = first_key + thread_column(), across = Layout::column_of(i), down = 8 * Layout::half_of(i);
    // Spares lookups the test for an index from the end.
    if constexpr (Config::kHasMaskRule || Config::kHasScoreMod) __builtin_assume(column >= 0 && column < kNoLimit);
    const auto from = [&](int origin) {
      return static_cast<float>(column - origin) + static_cast<float>(across - down);
    };
    ScoreInputs in{args.scalars, args.tables, dot, 0, slope_, from(diagonal_key_), batch_, head_};
    if constexpr (Config::kHasBias) in.bias = bias_[i];
    in.query = Config::kTransposed ? column + across : position_ + down;
    in.key = Config::kTransposed ? position_ + down : column + across;
    in.lead = Config::kTransposed ? -from(position_) : from(position_);
    return in;
  }

  // For value `i` of a partial block.
  WL_DEVICE bool is_kept_by_mask(int i) const { return !Config::kHasMask || mask_[i]; }
  WL_DEVICE bool is_kept_by_rule(const ForwardArguments& args, int first_key, int i) const {
    return Config::MaskRule::keeps(inputs(args, first_key, i, 0));
  }

  WL_DEVICE bool meets_end(int first_key) const { return first_key + kKeys > seen_by_all_.end; }
  WL_DEVICE bool meets_beginning(int first_key) const {
    return Config::kHasLeftWindow && first_key < seen_by_all_.begin;
  }

  WL_DEVICE Band band(const ForwardArguments& args, int first_key) const {
    // From the upper row's diagonal to this thread's first column.
    const int offset = first_key + thread_column() - diagonal_key_;
    const int in_sequence = keys_ - first_key - thread_column(), in_window = args.window_right + 1 - offset;
    return {-args.window_left - offset, {min(in_window, in_sequence), min(in_window + 8, in_sequence)}};
  }

  WL_DEVICE void apply(Layout& scores, const ForwardArguments& args, KeyStep step) const {
    const auto hide_unless = [&](const auto& is_seen) {
      WL_UNROLL for (int i = 0; i < Layout::kCount; ++i) scores.values[i] = is_seen(i) ? scores.values[i] : -infinity();
    };
    WL_UNROLL for (int i = 0; i < Layout::kCount; ++i) scores.values[i] =
        Config::score_rule(inputs(args, step.first_key, i, scores.values[i]));
    if ((Config::kHasMask || Config::kHasMaskRule) && step.state == kPartial)
      hide_unless([&](int i) { return is_kept_by_mask(i) & is_kept_by_rule(args, step.first_key, i); });
    if (meets_end(step.first_key) || step.state == kEmpty) {
      const Band seen = step.state == kEmpty ? Band{} : band(args, step.first_key);
      hide_unless([&](int i) { return !seen.has_ended(i); });
    }
    if (meets_beginning(step.first_key)) {
      const Band seen = band(args, step.first_key);
      hide_unless([&](int i) { return seen.has_begun(i); });
    }
  }

  /// Comes after the softmax has summed the weights. The epilogue scales up those that stay.
  WL_DEVICE void drop(Layout& weights, const ForwardArguments& args, int first_key) const {
    WL_UNROLL for (int step = 0; step < kKeys / 16 && Config::kDropout != kNoDropout; ++step) {
      const auto kept = dropout.kept(args, first_key, step);
      WL_UNROLL for (int i = 0; i < 8; ++i) weights.values[8 * step + i] =
          kept.weights[i] ? weights.values[8 * step + i] : 0;
    }
  }

  DropoutStrip<Config> dropout;

 private:
  KeyRange seen_by_all_;
  int diagonal_key_, keys_, batch_, head_, position_;
  float slope_ = 0;
  ScoreBlock<typename Config::Bias, kKeys> bias_;
  ScoreBlock<u8, kKeys> mask_;
};

}  // namespace warploom::device
