// One warp's share of decode: eight rows against strips of 16 keys.
//
// The products are transposed, S^T = K Q^T and O^T = V^T P^T, so that keys fill the wide side of mma.sync and the few
// rows its narrow side. A thread holds rows thread_column() and the next. Codes become values only in registers.
#pragma once

#include "ops/attention/decode_arguments.cuh"
#include "ops/attention/scores.cuh"
#include "ops/kv_cache/stored_tile.cuh"

namespace warploom::device {

template <class Config>
class DecodeRows {
  using T = typename Config::Element;
  using Codec = device::Codec<T, Config::kFormat>;
  using Scales = typename Codec::Scales;
  static constexpr int kPairs = Codec::kPairs, kStrips = Config::kStrips, kStepChannels = 16 * kPairs;
  static constexpr int kKeySteps = divide_up(Config::kKeyChannels, kStepChannels),
                       kValueSteps = divide_up(Config::kValueChannels, kStepChannels);

 public:
  /// A row of Q in shared memory. A thread reads the channels that one word of codes holds.
  struct QueryRow {
    struct alignas(4 * kPairs) Pairs {
      u32 words[kPairs];
    };

    Pairs pairs[8 * kKeySteps + 4];  ///< With a spare chunk against bank conflicts.
  };

  WL_DEVICE void begin(const DecodeArguments& decode, const Segment& segment, int first_row) {
    const ForwardArguments& args = decode.forward;
    const Sequence& sequence = segment.sequence;
    WL_UNROLL for (int i = 0; i < 2; ++i) {
      // Spare rows repeat the last one.
      const int row = min(first_row + thread_column() + i, segment.rows - 1);
      const int query = decode.query_of(segment, row), head = decode.head_of(segment, row);
      const KeyRange seen = visible_keys(args, sequence, query);
      Row& own = rows_[i];
      own.first_key = seen.begin;
      own.keys = query < sequence.queries ? max(seen.end - seen.begin, 0) : 0;
      own.diagonal = query + diagonal_of(args, sequence);
      own.batch = sequence.batch;
      own.head = head;
      own.position = rule_position<Config>(sequence, query);
      if constexpr (Config::kHasBias)
        own.bias = address_of<typename Config::Bias>(args.bias.view, sequence.batch, head, query);
      if constexpr (Config::kHasMask) own.mask = address_of<u8>(args.mask.view, sequence.batch, head, query);
      if constexpr (Config::kHasAlibi)
        own.slope = to_float(*address_of<typename Config::Slope>(args.alibi_slopes, sequence.batch, head, 0));
      maximum_[i] = kLowestFloat;
      sum_[i] = 0;
    }
    WL_UNROLL for (int i = 0; i < 4 * kResults; ++i) result_[i / 4][i % 4] = 0;
  }

  /// Attends to the `16 * kStrips` keys from row `first` of the tiles, the first of which is key `first_key`.
  template <class Keys, class Values>
  WL_DEVICE void attend(const ForwardArguments& args, const QueryRow& query, Keys& keys, Values& values, int first,
                        int first_key) {
    float scores[kStrips][4];
    multiply_keys(scores, query, keys, first);
    float top[2] = {maximum_[0], maximum_[1]};
    WL_UNROLL for (int i = 0; i < 4 * kStrips; ++i) {
      float& score = scores[i / 4][i % 4];
      score = score_of(args, rows_[i % 2], first_key + 8 * (i / 2) + lane_index() / 4, score * (1 / Codec::kUnit));
      top[i % 2] = fmaxf(top[i % 2], score);
    }
    if (__any_sync(~0U, top[0] > maximum_[0] || top[1] > maximum_[1])) raise_maximum(top, args.scalars.log2_unit);
    WL_UNROLL for (int strip = 0; strip < kStrips; ++strip) {
      float weights[4];
      WL_UNROLL for (int i = 0; i < 4; ++i) {
        weights[i] = ptx::exp2((scores[strip][i] - maximum_[i % 2]) * args.scalars.log2_unit);
        sum_[i % 2] += weights[i];
      }
      multiply_values(ptx::transpose_matrix(pack<T>(weights[0], weights[1])),
                      ptx::transpose_matrix(pack<T>(weights[2], weights[3])), values, first + 16 * strip);
    }
  }

  WL_DEVICE float2 maximum_and_sum(int i) const {
    return {maximum_[i], across_keys(sum_[i], [](float a, float b) { return a + b; })};
  }

  /// Writes `kWidth` channels of the result, from `first_channel`, to `out[row][channel]`.
  template <int kWidth, class Rows>
  WL_DEVICE void write_slice(Rows& out, int first_channel) const {
    const int element = lane_index() / 4, own_channel = element / 2 * 2 * kPairs + element % 2;
    WL_UNROLL for (int i = 0; i < 4 * kResults; ++i) {
      const int block = i / 4,
                channel = block / kPairs * kStepChannels + i / 2 % 2 * 8 * kPairs + block % kPairs * 2 - first_channel;
      if (channel >= 0 && channel < kWidth)
        out[thread_column() + i % 2][channel + own_channel] = result_[block][i % 4] * (1 / Codec::kUnit);
    }
  }

 private:
  static constexpr int kResults = kValueSteps * kPairs;

  struct Row {
    int first_key, diagonal, batch, head, position;
    u32 keys;
    float slope;
    const typename Config::Bias* bias;
    const u8* mask;
  };

  template <class Combine>
  static WL_DEVICE float across_keys(float value, const Combine& combine) {
    WL_UNROLL for (int distance = 4; distance < kWarpSize; distance *= 2) value =
        combine(value, __shfl_xor_sync(~0U, value, distance));
    return value;
  }

  /// For words whose halves belong to these two rows.
  template <class Tile>
  static WL_DEVICE Scales scales_of(Tile& tile, int low_row, int high_row) {
    if constexpr (Codec::kQuantised) return Codec::scales(tile.parameters[low_row], tile.parameters[high_row]);
    return {};
  }

  template <class Tile>
  static WL_DEVICE void multiply_keys(float (&scores)[kStrips][4], const QueryRow& query, Tile& keys, int first) {
    // Products into one accumulator wait for each other, so a lone strip alternates between two.
    constexpr int kChains = kStrips == 1 ? 2 : 1;
    float chains[kChains * kStrips][4];
    Scales scales[2 * kStrips];
    WL_UNROLL for (int i = 0; i < 4 * kChains * kStrips; ++i) chains[i / 4][i % 4] = 0;
    WL_UNROLL for (int i = 0; i < 2 * kStrips; ++i) scales[i] =
        scales_of(keys, first + 8 * i + lane_index() / 4, first + 8 * i + lane_index() / 4);
    WL_UNROLL for (int step = 0; step < kKeySteps; ++step) {
      const auto low = query.pairs[8 * step + lane_index() % 4], high = query.pairs[8 * step + 4 + lane_index() % 4];
      WL_UNROLL for (int strip = 0; strip < kStrips; ++strip) {
        u32 codes[4], operand[4];
        load_operand_step(codes, keys.rows, first + 16 * strip, 16 * step);
        WL_UNROLL for (int pair = 0; pair < kPairs; ++pair) {
          WL_UNROLL for (int i = 0; i < 4; ++i) operand[i] =
              Codec::scaled_pair(codes[i], pair, scales[2 * strip + i % 2]);
          ptx::mma<T>(chains[strip + (step * kPairs + pair) % kChains], operand, low.words[pair], high.words[pair]);
        }
      }
    }
    WL_UNROLL for (int i = 0; i < 4 * kStrips; ++i) scores[i / 4][i % 4] =
        kChains == 1 ? chains[i / 4][i % 4] : chains[0][i % 4] + chains[1][i % 4];
  }

  static WL_DEVICE float score_of(const ForwardArguments& args, const Row& row, int key, float dot) {
    bool visible = static_cast<u32>(key - row.first_key) < row.keys;
    ScoreInputs inputs{args.scalars,
                       args.tables,
                       dot,
                       0,
                       0,
                       0,
                       row.batch,
                       row.head,
                       row.position,
                       key,
                       static_cast<float>(key - row.position)};
    if constexpr (Config::kHasBias) inputs.bias = visible ? load_constant(row.bias + key * args.bias.view.column) : 0;
    if constexpr (Config::kHasMask) visible = visible && __ldg(row.mask + key * args.mask.view.column) != 0;
    if constexpr (Config::kHasAlibi) {
      inputs.slope = row.slope;
      inputs.distance = static_cast<float>(key - row.diagonal);
    }
    return visible && Config::MaskRule::keeps(inputs) ? Config::score_rule(inputs) : -infinity();
  }

  WL_DEVICE void raise_maximum(const float (&tops)[2], float log2_unit) {
    WL_UNROLL for (int i = 0; i < 2; ++i) {
      const float top = across_keys(tops[i], [](float a, float b) { return fmaxf(a, b); });
      const float shrink = ptx::exp2((maximum_[i] - top) * log2_unit);
      maximum_[i] = top;
      sum_[i] *= shrink;
      WL_UNROLL for (int j = 0; j < 2 * kResults; ++j) result_[j / 2][j % 2 * 2 + i] *= shrink;
    }
  }

  template <class Tile>
  WL_DEVICE void multiply_values(u32 early_weights, u32 late_weights, Tile& values, int first) {
    const int lane = lane_index(), own = first + thread_column();
    const Scales scales[2] = {scales_of(values, own, own + 1), scales_of(values, own + 8, own + 9)};
    WL_UNROLL for (int step = 0; step < kValueSteps; ++step) {
      u32 codes[4], operand[4];
      ptx::load_matrices_transposed(
          codes, shared_address(values.rows.chunk(first + lane % 8 + lane / 16 * 8, 16 * step + lane / 8 % 2 * 8)));
      WL_UNROLL for (int pair = 0; pair < kPairs; ++pair) {
        WL_UNROLL for (int i = 0; i < 4; ++i) operand[i] = Codec::scaled_pair(codes[i], pair, scales[i / 2]);
        ptx::mma<T>(result_[step * kPairs + pair], operand, early_weights, late_weights);
      }
    }
  }

  Row rows_[2];
  float maximum_[2], sum_[2];  ///< The sum covers this thread's keys only.
  float result_[kResults][4];
};

}  // namespace warploom::device
