// The angles of rotary embedding, under every scaling. Shared by kernels and the CPU reference.
#pragma once

#include "ops/rope/tokens.cuh"

namespace warploom::device {

inline constexpr double kTurn = 6.283185307179586;

/// What specialises a kernel.
struct TokenTraits {
  u16 channels, first_channel;  ///< No channels means no rotation.
  bool interleaved;
  bool base_varies;  ///< From sequence to sequence.
  bool positioned;   ///< Positions are given.
  /// Of the tensors of tokens, whether or not they are rotated.
  bool biased;
  bool strided;  ///< Some tensor's channels are not adjacent.
  bool unused;
};

struct RopeArguments {
  double log2_base;
  /// Every scaling slows pair i, of frequency f, by the share slowdown * clamp(ramp + ramp_per_pair * i + ramp_per_turn
  /// * f).
  double slowdown, ramp, ramp_per_pair, ramp_per_turn;
  double dynamic_factor, original_length;  ///< The factor is zero unless the base grows with the length.
  float magnitude;
  int backward;
  int logn_length;
  int sections[3], sections_interleaved;
  Indices positions;
  const float* bases;
  i64 bases_stride;
};

/// A channel's role: it becomes itself * cos + partner * sign * sin.
struct RopePair {
  bool rotated;
  int index, partner;
  float sign;
};

WL_SHARED RopePair pair_of(TokenTraits shape, int channel) {
  const int within = channel - shape.first_channel, half = shape.channels / 2, gap = shape.interleaved ? 1 : half;
  if (within < 0 || within >= shape.channels) return {false, 0, channel, 0};
  const bool second = shape.interleaved ? within % 2 == 1 : within >= half;
  return {true, shape.interleaved ? within / 2 : within - (second ? half : 0), second ? channel - gap : channel + gap,
          second ? 1.0F : -1.0F};
}

WL_SHARED double log2_base_for(const RopeArguments& rope, TokenTraits shape, const Token& token) {
  if (!shape.base_varies) return rope.log2_base;
  if (rope.bases != nullptr) return log2(static_cast<double>(rope.bases[token.sequence * rope.bases_stride]));
  if (token.length <= rope.original_length) return rope.log2_base;
  const double growth = rope.dynamic_factor * (token.length / rope.original_length - 1) + 1;
  return rope.log2_base + log2(growth) * shape.channels / (shape.channels > 2 ? shape.channels - 2 : 1);
}

/// Which of time, height and width a pair follows.
WL_SHARED int axis_of(const RopeArguments& rope, int pair) {
  if (rope.sections_interleaved == 0)
    return (pair >= rope.sections[0] ? 1 : 0) + (pair >= rope.sections[0] + rope.sections[1] ? 1 : 0);
  return pair < 3 * (pair % 3 == 1 ? rope.sections[1] : rope.sections[2]) ? pair % 3 : 0;
}

/// In turns a position.
WL_SHARED double frequency_of(const RopeArguments& rope, TokenTraits shape, double log2_base, int pair) {
  const double frequency = exp2(log2_base * (pair * (-2.0 / shape.channels))) * (1 / kTurn);
  const double ramp = rope.ramp + rope.ramp_per_pair * pair + rope.ramp_per_turn * frequency;
  return (rope.backward != 0 ? -frequency : frequency) * (1 - rope.slowdown * fmin(fmax(ramp, 0.0), 1.0));
}

/// From -pi to pi. Whole turns are dropped in double: a float is a tenth of a radian out by position one million.
WL_SHARED double angle_of(const RopeArguments& rope, TokenTraits shape, double frequency, const Token& token,
                          int pair) {
  const double position = shape.positioned
                              ? static_cast<double>(rope.positions.at(token.sequence, axis_of(rope, pair), token.row))
                              : token.position;
  const double turns = position * frequency;
  return (turns - rint(turns)) * kTurn;
}

/// The rows of one tensor of new tokens, with their bias.
struct TokenRows {
  Strided rows, bias;
  int heads;
};

struct RotateArguments {
  TokenBatch tokens;
  TokenRows source;
  Strided out;
  RopeArguments rope;
};

/// A warp takes this many heads of one token, so that it works the angles out once for all of them.
inline constexpr int kHeadsPerTask = 16;

}  // namespace warploom::device
