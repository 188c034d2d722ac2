#pragma once

#include "device/math.cuh"
#include "device/ptx/sync.cuh"
#include "device/warp_row.cuh"
#include "ops/rope/angles.cuh"

namespace warploom::device {

template <class Config>
WL_DEVICE constexpr TokenTraits token_traits() {
  return {Config::kRopeChannels, Config::kRopeFirstChannel, Config::kRopeInterleaved, Config::kRopeBaseVaries,
          Config::kRopePositioned};
}

/// One head of one token, with its bias if it has one.
template <class Config>
class TokenRow {
  using T = typename Config::Element;

 public:
  WL_DEVICE TokenRow(const TokenRows& source, const Token& token, int head)
      : source_(source),
        row_(address_of<T>(source.rows, token.sequence, head, token.row)),
        bias_(address_of<T>(source.bias, 0, head, 0)) {}

  WL_DEVICE float operator()(int channel) const {
    const float value = load_constant(row_ + channel * (Config::kStridedTokens ? source_.rows.column : 1));
    if (!Config::kBiasedTokens || source_.bias.data == nullptr) return value;
    return value + load_constant(bias_ + channel * (Config::kStridedTokens ? source_.bias.column : 1));
  }

 private:
  const TokenRows& source_;
  const T *row_, *bias_;
};

/// The frequencies, in shared memory, unless each sequence has its own.
template <class Config>
struct RopeTable {
  static constexpr int kPairs = Config::kRopeBaseVaries ? 0 : Config::kRopeChannels / 2;
  double frequencies[kPairs + 1];

  /// By the block's first `threads`. A barrier must follow.
  WL_DEVICE void fill(const RopeArguments& rope, int threads) {
    WL_NO_UNROLL for (int pair = static_cast<int>(threadIdx.x); pair < kPairs; pair += threads) {
      frequencies[pair] = frequency_of(rope, token_traits<Config>(), rope.log2_base, pair);
    }
  }
};

/// One token's rotation, for a warp.
template <class Config>
class Rotary {
 public:
  using Row = WarpRow<Config::kKeyChannels>;

  WL_DEVICE Rotary(const RopeArguments& rope, const RopeTable<Config>& table, const Token& token) {
    const double log2_base = log2_base_for(rope, shape(), token);
    WL_UNROLL for (int i = 0; i < Row::kCount; ++i) {
      if (!may_rotate(i)) continue;
      const RopePair pair = pair_of(shape(), Row::channel_of(i));
      const double frequency =
          Config::kRopeBaseVaries ? frequency_of(rope, shape(), log2_base, pair.index) : table.frequencies[pair.index];
      const auto angle = static_cast<float>(angle_of(rope, shape(), frequency, token, pair.index));
      cosines_[i] = rope.magnitude * ptx::cos(angle);
      sines_[i] = rope.magnitude * pair.sign * ptx::sin(angle);
    }
  }

  /// `row` was filled from `source`. A partner is read from there again: it is in L1, and may belong to any lane.
  WL_DEVICE void apply(Row& row, const TokenRow<Config>& source) const {
    WL_UNROLL for (int i = 0; i < Row::kCount; ++i) {
      if (!may_rotate(i)) continue;
      const RopePair pair = pair_of(shape(), Row::channel_of(i));
      if (pair.rotated) row.values[i] = fmaf(source(pair.partner), sines_[i], row.values[i] * cosines_[i]);
    }
  }

 private:
  static WL_DEVICE constexpr TokenTraits shape() { return token_traits<Config>(); }

  static WL_DEVICE constexpr bool may_rotate(int i) {
    return i / 2 * 64 < shape().first_channel + shape().channels && i / 2 * 64 + 64 > shape().first_channel;
  }

  float cosines_[Row::kCount], sines_[Row::kCount];
};

WL_DEVICE float logn_factor(const RopeArguments& rope, const Token& token) {
  if (rope.logn_length == 0 || token.position <= rope.logn_length) return 1;
  return ptx::log2(static_cast<float>(token.position)) *
         ptx::reciprocal(ptx::log2(static_cast<float>(rope.logn_length)));
}

/// A whole kernel: warps call `run(token, first_head, end_head)` until every head of every token is done.
template <class Run>
WL_DEVICE void for_each_token(const TokenBatch& batch, int heads, int heads_per_task, const Run& run) {
  ptx::wait_for_previous_kernel();
  bool disordered = false;
  WL_NO_UNROLL for (int sequence = static_cast<int>(threadIdx.x); batch.offsets && sequence < batch.sequences;
                    sequence += blockDim.x) {
    disordered |= !offsets_in_order(batch, sequence);
  }
  const bool ordered = __syncthreads_or(disordered) == 0;
  const int groups = divide_up(heads, heads_per_task);
  for_each_warp_task(i64{batch.entries} * batch.rows * groups, [&](i64 task) {
    const Token token = locate_token(batch, task / groups, ordered);
    const int first_head = static_cast<int>(task % groups) * heads_per_task;
    if (token.state == Token::kBad) *batch.error_flag = 1;
    if (token.state != Token::kSkipped) run(token, first_head, min(first_head + heads_per_task, heads));
  });
}

}  // namespace warploom::device
