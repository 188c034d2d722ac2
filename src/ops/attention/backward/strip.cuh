// A warp's 16 rows in a pass: from dot products to weights and to the gradients of those products.
#pragma once

#include "device/ptx/sync.cuh"
#include "ops/attention/backward/slots.cuh"
#include "ops/attention/backward/terms.cuh"
#include "ops/attention/row_writer.cuh"

namespace warploom::device {

template <class Config>
class GradientStrip {
  using Own = Slots<Config>;
  static constexpr bool kHasMasks = Config::kHasMask || Config::kHasMaskRule,
                        kHasTerms = Config::kTermUse != kIgnoreTerms;

  static constexpr bool kHasCodes = Config::kMultipliesCodes;
  static constexpr bool kMeasures = Config::kMeasuresDots && Config::kTransposed && Config::kMakesFirst;
  static constexpr bool kReadsEarly = Config::kTransposed && Config::kHasSpareRegisters;

 public:
  using Block = Accumulator<Config::kBlockKeys>;
  /// Whether `weigh` already needs the flows, which are the products of the output's gradient with the values.
  static constexpr bool kWeighsFlows = Config::kMakesFirst && (Config::kDropout != kNoDropout || kHasTerms);
  static constexpr bool kStartsFlows =
      Config::kTransposed && Config::kMakesFirst && !kWeighsFlows && !kReadsEarly && !kHasCodes;

  WL_DEVICE void begin(const PassArguments& args, const Work& work, int first_row) {
    const Sequence& sequence = work.sequence;
    scores_.begin(args.scores, work, first_row);
    real_rows_ = sequence.queries - first_row;
    largest_ = 0;
    if constexpr (kHasCodes) {
      const auto scale = [&](int which) {
        return head_scale(args.scales[which].view, sequence, work.head / args.scales[which].group);
      };
      dot_scale_ = scale(0) * scale(1) * (Config::kPlainScores ? args.scores.scalars.log2_unit : 1);
      flow_scale_ = scale(2) * scale(3);
    }
    if constexpr (kHasTerms) terms_.begin(args, work);
    if constexpr (!Config::kTransposed) {
      const float* first =
          Own::statistics(args.slots, args.slots.first(sequence.batch, work.head, sequence.query_start) + first_row);
      WL_UNROLL for (int i = 0; i < 2 * Own::kKinds; ++i) {
        row_statistics_[i / 2][i % 2] =
            real_rows_ > 0 ? *Own::statistic(first, static_cast<Statistic>(i / 2), thread_row(i % 2)) : 0;
      }
    }
  }

  /// Comes before a block's products, since shared memory is slow to answer while they read it. With no registers for
  /// the pivots, the flows can at least start from their offsets.
  WL_DEVICE void read_statistics(const float* statistics, Block& flows) {
    WL_UNROLL for (int i = 0; i < Block::kCount; ++i) {
      if (kStartsFlows) flows.values[i] = -statistic(statistics, kOffset, i);
      if (kReadsEarly && Block::half_of(i) == 0) pivots_[place_of(i)] = statistic(statistics, kPivot, i);
    }
  }

  template <class Tile>
  WL_DEVICE void read(Tile& tile, int first_row, KeyStep step) {
    scores_.read(tile, first_row, step);
  }
  /// Finds which scores are seen while the products run, since `weigh` has no registers to spare for that.
  WL_DEVICE void fetch(const PassArguments& args, KeyStep step) {
    scores_.fetch(args.scores, step);
    const bool is_partial = kHasMasks && step.state == kPartial;
    hides_ =
        is_partial || scores_.meets_end(step.first_key) || scores_.meets_beginning(step.first_key) || real_rows_ < 16;
    if (!hides_) return;
    const auto band = scores_.band(args.scores, step.first_key);
    WL_UNROLL for (int half = 0; half < 2; ++half) {
      seen_[half] = thread_row(half) < real_rows_ ? bits_before(band.ends[half]) : 0;
      if constexpr (Config::kHasLeftWindow) seen_[half] &= ~bits_before(band.begin + 8 * half);
    }
    if (is_partial) {
      WL_UNROLL for (int i = 0; i < Block::kCount; ++i) {
        if (!(scores_.is_kept_by_mask(i) & scores_.is_kept_by_rule(args.scores, step.first_key, i)))
          seen_[Block::half_of(i)] &= ~(1U << place_of(i));
      }
    }
    WL_UNROLL for (int half = 0; half < 2; ++half) ptx::forget_uses(seen_[half]);
  }

  /// Calls `use` with the weights that multiply V, and leaves in `dots` what `differentiate` needs. `statistics` are
  /// those of the block's columns, if those are queries.
  template <class Use>
  WL_DEVICE void weigh(const PassArguments& args, KeyStep step, const float* statistics, Block& dots, Block& flows,
                       const Use& use) {
    if (hides_) {
      weigh_block<true>(args, step, statistics, dots, flows, use);
    } else {
      weigh_block<false>(args, step, statistics, dots, flows, use);
    }
  }

  /// Leaves the gradients of the dot products in `dots`, but for `PassArguments::factor`.
  WL_DEVICE void differentiate(const float* statistics, Block& dots, const Block& flows) {
    WL_UNROLL for (int i = 0; i < Block::kCount; ++i) {
      dots.values[i] *= kStartsFlows ? flows.values[i] : excess(statistics, flows, i);
      if constexpr (kMeasures) largest_ = ptx::max_keeping_nan(largest_, fabsf(dots.values[i]));
    }
  }

  WL_DEVICE void end(const PassArguments& args) const {
    if constexpr (kMeasures) raise_amax(args.dots_amax, largest_ * fabsf(args.factor));
    if constexpr (kHasTerms)
      terms_.finish(args, {scores_.inputs(args.scores, 0, 0, 0), scores_.inputs(args.scores, 0, 2, 0)});
  }

 private:
  /// Of value `i`, among this thread's columns.
  static WL_DEVICE constexpr int place_of(int i) { return i / 4 * 2 + i % 2; }

  /// A bit for each of those that is less than `column` from the first.
  static WL_DEVICE u32 bits_before(int column) {
    const int inside = clamp(column, 0, Config::kBlockKeys);
    return (u64{1} << (inside / 8 * 2 + min(inside % 8, 2))) - 1;
  }

  WL_DEVICE float statistic(const float* columns, Statistic kind, int i) const {
    if constexpr (!Config::kTransposed) return row_statistics_[kind][Block::half_of(i)];
    const float4 four =
        *reinterpret_cast<const float4*>(Own::statistic(columns + 2 * thread_column(), kind, i / 8 * 16));
    return i % 8 < 4 ? (i % 2 == 0 ? four.x : four.y) : i % 2 == 0 ? four.z : four.w;
  }

  WL_DEVICE float excess(const float* statistics, const Block& flows, int i) const {
    const float offset = statistic(statistics, kOffset, i);
    return kHasCodes ? fmaf(flows.values[i], flow_scale_, -offset) : flows.values[i] - offset;
  }

  /// The pivot of a huge score may have been rounded to below it.
  WL_DEVICE float weight_of(const PassArguments& args, const float* statistics, int i, float score) const {
    const float pivot = kReadsEarly ? pivots_[place_of(i)] : statistic(statistics, kPivot, i);
    float exponent =
        fmaf(score, kHasCodes && Config::kPlainScores ? dot_scale_ : args.scores.scalars.log2_unit, -pivot);
    if constexpr (Config::kShiftsScores) exponent = fmaf(score - pivot, kLog2E, -statistic(statistics, kLogSum, i));
    return ptx::exp2(ptx::min_keeping_nan(exponent, 0));
  }

  template <bool kHides, class Use>
  WL_DEVICE void weigh_block(const PassArguments& args, KeyStep step, const float* statistics, Block& dots,
                             Block& flows, const Use& use) {
    Block weights;
    WL_UNROLL for (int first = 0; first < Block::kCount; first += 8) {
      const auto kept = scores_.dropout.kept(args.scores, step.first_key, first / 8);
      WL_UNROLL for (int i = first; i < first + 8; ++i) {
        const float dot = kHasCodes && !Config::kPlainScores ? dots.values[i] * dot_scale_ : dots.values[i];
        const ScoreInputs in = scores_.inputs(args.scores, step.first_key, i, dot);
        float weight = weight_of(args, statistics, i, Config::score_rule(in));
        if constexpr (kHides) weight = (seen_[Block::half_of(i)] & 1U << place_of(i)) != 0 ? weight : 0;
        weights.values[i] = kept.weights[i - first] ? weight : 0;
        if constexpr (kWeighsFlows && Config::kDropout != kNoDropout)
          flows.values[i] = kept.weights[i - first] ? flows.values[i] * args.scores.dropout.scale : 0;
        if constexpr (kHasTerms) {
          if (weight != 0) terms_.add(args, in, Block::half_of(i), weight * excess(statistics, flows, i));
        }
        // Where a score is hidden, the user's rule may have no derivative.
        dots.values[i] =
            Config::kHasScoreMod && Config::kHasDerivative && weight == 0 ? 0 : weight * Config::score_derivative(in);
      }
    }
    use(weights);
  }

  ScoreStrip<Config> scores_;
  TermSums<Config> terms_;
  int real_rows_;
  bool hides_;
  float dot_scale_, flow_scale_;  ///< For products of codes.
  float largest_;
  u32 seen_[2];  ///< A bit for each of a thread's columns, in each of its rows.
  float pivots_[Config::kBlockKeys / 4];
  float row_statistics_[Own::kKinds][2];
};

/// The gradients of the owned side's pair, for a warp's 16 rows. The second is that of V.
template <class Config>
struct OwnedGradients {
  Accumulator<Config::kFirstWidth> first;
  Accumulator<Config::kSecondWidth> second;

  WL_DEVICE void clear() {
    if constexpr (Config::kMakesFirst) first.clear();
    if constexpr (Config::kMakesSecond) second.clear();
  }

  WL_DEVICE void write(const PassArguments& args, const Work& work, int first_row) {
    if constexpr (Config::kMakesSecond)
      write_one<Config::kValueChannels>(second, args.results[1], args.encodings[1], work, first_row,
                                        args.scores.dropout.scale);
    if constexpr (Config::kMakesFirst)
      write_one<Config::kKeyChannels>(first, args.results[0], args.encodings[0], work, first_row, args.factor);
  }

 private:
  template <int kChannels, int kWidth>
  static WL_DEVICE void write_one(Accumulator<kWidth>& sums, const Grouped& result, const Encoding& encoding,
                                  const Work& work, int first_row, float factor) {
    const int head = work.head / result.group;
    if (Config::kTransposed && Config::kHasGroups && result.is_partial != 0) {
      RowWriter<float, round_up(kChannels, 2), kWidth>(result.view, work.sequence, head, first_row, work.first_channel)
          .template write<Config::kRagged, true>(sums, {factor, factor});
    } else {
      RowWriter<typename Config::Gradient, kChannels, kWidth>(result.view, work.sequence, head, first_row,
                                                              work.first_channel)
          .template write<Config::kRagged, Config::kChunkedGradients, Config::kEncodes>(sums, {factor, factor},
                                                                                        encoding);
    }
  }
};

}  // namespace warploom::device
