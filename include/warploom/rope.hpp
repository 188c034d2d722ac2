#pragma once

#include <array>
#include <optional>

#include "warploom/export.hpp"
#include "warploom/stream.hpp"
#include "warploom/tensor.hpp"

namespace warploom {

enum class RopeScaling { none, linear, dynamic, yarn, llama3 };

/// Rotary position embedding. Pair i turns by base^(-2i / channels) radians a position, before scaling.
struct Rope {
  double base = 10000;
  int channels = 0;  ///< How many are rotated. Zero means all from `first_channel` on.
  int first_channel = 0;
  bool interleaved = false;  ///< Pairs are (2i, 2i + 1), not (i, i + channels / 2).

  RopeScaling scaling = RopeScaling::none;
  double factor = 1;
  double original_length = 0;            ///< The trained context, for dynamic, yarn and llama3.
  double beta_fast = 32, beta_slow = 1;  ///< YaRN's ramp, in turns over the trained context.
  bool truncate = true;                  ///< Whether that ramp starts and ends on whole pairs.
  double attention_factor = 0;           ///< Scales the rotated channels. Zero means 1, or YaRN's 0.1 ln(factor) + 1.
  double low_freq_factor = 1, high_freq_factor = 4;  ///< Llama-3's ramp.

  std::array<int, 3> sections{};      ///< M-RoPE: how many pairs follow time, height and width.
  bool sections_interleaved = false;  ///< Pairs take the three in turn, not in runs.

  /// int32 or int64, shaped like the tokens: [batch, position] or [token]. M-RoPE adds a first axis of three.
  /// By default a token's position is its place in its sequence.
  std::optional<Tensor> positions{};
  std::optional<Tensor> bases{};  ///< float32 [batch]: a base for each sequence.
};

struct RopeOptions {
  std::optional<Tensor> starts{};      ///< int32 [batch]: the place of each sequence's first token. Zero by default.
  std::optional<Tensor> cu_seqlens{};  ///< int32 [batch + 1], for packed tokens.
  bool backward = false;               ///< Turns the other way, which gives the gradient.
};

/// Rotates `x`, which is [batch, position, head, channel] or [token, head, channel], into `out`.
WARPLOOM_API void apply_rope(const Tensor& out, const Tensor& x, const Rope& rope = {}, const RopeOptions& options = {},
                             Stream stream = {});

}  // namespace warploom
