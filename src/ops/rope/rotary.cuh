#pragma once

#include "device/math.cuh"
#include "device/ptx/sync.cuh"
#include "device/warp_row.cuh"
#include "ops/rope/angles.cuh"

namespace warploom::device {

/// One head of one token, with its bias if it has one.
template <class T>
class BiasedRow {
 public:
  WL_DEVICE BiasedRow(const TokenRows& source, const Token& token, int head)
      : source_(source),
        row_(address_of<T>(source.rows, token.sequence, head, token.row)),
        bias_(address_of<T>(source.bias, 0, head, 0)) {}

  WL_DEVICE float operator()(int channel) const {
    const float value = load_constant(row_ + channel * source_.rows.column);
    return source_.bias.data == nullptr ? value : value + load_constant(bias_ + channel * source_.bias.column);
  }

 private:
  const TokenRows& source_;
  const T *row_, *bias_;
};

/// One token's rotation, for a warp.
template <class Config>
class Rotary {
 public:
  using Row = WarpRow<Config::kKeyChannels>;

  WL_DEVICE Rotary(const RopeArguments& rope, const Token& token) {
    const double log2_base = log2_base_for(rope, shape(), token);
    WL_UNROLL for (int i = 0; i < Row::kCount; ++i) {
      if (!may_rotate(i)) continue;
      const RopePair pair = pair_of(shape(), Row::channel_of(i));
      const auto angle = static_cast<float>(angle_of(rope, shape(), log2_base, token, pair.index));
      cosines_[i] = pair.rotated ? rope.magnitude * ptx::cos(angle) : 1;
      sines_[i] = rope.magnitude * pair.sign * ptx::sin(angle);
    }
  }

  /// A partner is read again from memory: it is in L1, and may belong to any lane.
  template <class Value>
  WL_DEVICE Row apply(const Value& value) const {
    Row row;
    row.fill(value);
    WL_UNROLL for (int i = 0; i < Row::kCount; ++i) {
      if (!may_rotate(i)) continue;
      const RopePair pair = pair_of(shape(), Row::channel_of(i));
      if (pair.rotated) row.values[i] = fmaf(value(pair.partner), sines_[i], row.values[i] * cosines_[i]);
    }
    return row;
  }

 private:
  static WL_DEVICE constexpr RopeShape shape() {
    return {Config::kRopeChannels, Config::kRopeFirstChannel, Config::kRopeInterleaved, Config::kRopeBaseVaries};
  }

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
  for (int sequence = static_cast<int>(threadIdx.x); batch.offsets && sequence < batch.sequences;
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
