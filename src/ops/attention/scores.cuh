// Turns a strip's dot products into scores: the score rule, then the masks.
#pragma once

#include "device/fragment.cuh"
#include "device/math.cuh"
#include "ops/attention/work.cuh"

namespace warploom::device {

/// A block of a bias or a mask in the accumulator's layout. It stays packed until used, so that fetching it early
/// costs few registers and no wait.
template <class T, int kColumns>
class ScoreBlock {
 public:
  /// `rows` point at key 0. Keys past `keys` are not read.
  WL_DEVICE void fetch(const ScoreTensor& tensor, const T* const (&rows)[2], int first_key, int keys) {
    const int key = first_key + thread_column();
    if (tensor.paired != 0 && first_key + kColumns <= keys) {
      WL_UNROLL for (int i = 0; i < kCount; i += 2) {
        const T* pair = rows[Layout::half_of(i)] + key + Layout::column_of(i);
        if constexpr (sizeof(T) == 4) {
          const uint2 both = __ldg(reinterpret_cast<const uint2*>(pair));
          words_[i] = both.x;
          words_[i + 1] = both.y;
        } else {
          words_[i / 2] =
              sizeof(T) == 2 ? __ldg(reinterpret_cast<const u32*>(pair)) : __ldg(reinterpret_cast<const u16*>(pair));
        }
      }
      return;
    }
    WL_UNROLL for (int i = 0; i < kCount; ++i) {
      const int column = key + Layout::column_of(i);
      const u32 bits = column < keys ? load_bits(rows[Layout::half_of(i)] + column * tensor.view.column) : 0;
      if constexpr (sizeof(T) == 4) {
        words_[i] = bits;
      } else {
        words_[i / 2] = i % 2 == 0 ? bits : words_[i / 2] | bits << 8 * sizeof(T);
      }
    }
  }

  WL_DEVICE auto operator[](int i) const {
    if constexpr (sizeof(T) == 4) {
      return __uint_as_float(words_[i]);
    } else if constexpr (sizeof(T) == 2) {
      return unpack<T>(words_[i / 2], i % 2);
    } else {
      return (words_[i / 2] & 0xff << i % 2 * 8) != 0;
    }
  }

 private:
  using Layout = Accumulator<kColumns>;
  static constexpr int kCount = Layout::kCount;

  static WL_DEVICE u32 load_bits(const T* address) {
    if constexpr (sizeof(T) == 4) return __ldg(reinterpret_cast<const u32*>(address));
    if constexpr (sizeof(T) == 2) return __ldg(reinterpret_cast<const u16*>(address));
    return __ldg(reinterpret_cast<const u8*>(address));
  }

  u32 words_[sizeof(T) == 4 ? kCount : kCount / 2];
};

/// The variables of score_rule.cpp.
struct ScoreInputs : ScoreScalars {
  float dot, bias, slope, distance;
};

/// What one warp needs to know about its 16 rows for the length of a tile.
template <class Config>
class ScoreStrip {
 public:
  static constexpr int kKeys = Config::kBlockKeys;
  using Bias = typename Config::Bias;

  WL_DEVICE void begin(const ForwardArguments& args, const Work& work, int first_row) {
    seen_by_all_ = {visible_keys(args, work.sequence, first_row + 15).begin,
                    visible_keys(args, work.sequence, first_row).end};
    diagonal_key_ = first_row + thread_row(0) + diagonal_of(args, work.sequence);
    keys_ = work.sequence.keys;
    const int batch = work.sequence.batch;
    WL_UNROLL for (int half = 0; half < 2; ++half) {
      // Padding rows borrow a real row's bias and mask; the epilogue discards what they compute.
      const int row = max(min(first_row + thread_row(half), work.sequence.queries - 1), 0);
      if constexpr (Config::kHasBias) bias_rows_[half] = address_of<Bias>(args.bias.view, batch, work.head, row);
      if constexpr (Config::kHasMask) mask_rows_[half] = address_of<u8>(args.mask.view, batch, work.head, row);
    }
    if constexpr (Config::kHasAlibi) {
      slope_ = to_float(*address_of<typename Config::Slope>(args.alibi_slopes, batch, work.head, 0));
    }
  }

  /// Starts to read the bias and the mask of a key block, for the next `apply`.
  WL_DEVICE void fetch(const ForwardArguments& args, int first_key) {
    if constexpr (Config::kHasBias) bias_.fetch(args.bias, bias_rows_, first_key, keys_);
    if constexpr (Config::kHasMask) mask_.fetch(args.mask, mask_rows_, first_key, keys_);
  }

  WL_DEVICE void apply(Accumulator<kKeys>& scores, const ForwardArguments& args, int first_key) const {
    using Layout = Accumulator<kKeys>;
    // From the upper row's diagonal to this thread's first column.
    const int offset = first_key + thread_column() - diagonal_key_;
    WL_UNROLL for (int i = 0; i < Layout::kCount; ++i) {
      ScoreInputs inputs{args.scalars, scores.values[i]};
      if constexpr (Config::kHasBias) inputs.bias = bias_[i];
      if constexpr (Config::kHasAlibi) {
        inputs.slope = slope_;
        inputs.distance =
            static_cast<float>(offset) + static_cast<float>(Layout::column_of(i) - 8 * Layout::half_of(i));
      }
      scores.values[i] = Config::score_rule(inputs);
      if constexpr (Config::kHasMask) scores.values[i] = mask_[i] ? scores.values[i] : -infinity();
    }

    if (first_key + kKeys > seen_by_all_.end) {
      const int in_sequence = keys_ - first_key - thread_column(), in_window = args.window_right + 1 - offset;
      const int ends[2] = {min(in_window, in_sequence), min(in_window + 8, in_sequence)};
      scores.for_each([&](float& score, int half, int column) { score = column < ends[half] ? score : -infinity(); });
    }
    if (Config::kHasLeftWindow && first_key < seen_by_all_.begin) {
      const int begin = -args.window_left - offset;
      scores.for_each(
          [&](float& score, int half, int column) { score = column - 8 * half >= begin ? score : -infinity(); });
    }
  }

 private:
  KeyRange seen_by_all_;
  int diagonal_key_, keys_;
  float slope_;
  const Bias* bias_rows_[2];
  const u8* mask_rows_[2];
  ScoreBlock<Bias, kKeys> bias_;
  ScoreBlock<u8, kKeys> mask_;
};

}  // namespace warploom::device
