#pragma once

#include "ops/attention/arguments.cuh"

// What the host passes to the kernels of attention's gradients.
namespace warploom::device {

/// Each query has a slot for its statistics and its sums. A sequence's slots are whole blocks of this many.
inline constexpr int kSlotBlock = 128;

/// The statistics of 16 slots lie together. Only a rule that adds to the scores has the third kind.
enum Statistic {
  kPivot,   ///< What the scores are measured from. Infinite for a row that has no weights.
  kOffset,  ///< The row's output times its gradient, less the gradient of its log-sum-exp.
  kLogSum,  ///< In base 2.
};

struct QuerySlots {
  float* statistics;
  float* sums;  ///< Of the queries' gradients, in pieces of 16 slots by 64 channels, each as a warp holds it.
  i64 per_head, per_batch;

  WL_SHARED i64 first(int batch, int head, int query_start) const {
    return head * per_head + batch * per_batch + query_start - query_start % kSlotBlock;
  }
};

/// The tensors of the score rule that may have a gradient: those that it looks up, and then these.
inline constexpr int kBiasTarget = kMostTables, kSlopesTarget = kMostTables + 1, kTargets = kMostTables + 2;

/// What a pass does with the terms of those gradients.
enum TermUse {
  kIgnoreTerms,
  kAddTerms,
  kMeasureTerms,   ///< Finds the largest, for the next.
  kAddFixedTerms,  ///< As integers, whose order does not matter.
};

/// The unit of those integers is 2 to minus twice this, which leaves room for 2^`headroom` of the largest term.
WL_SHARED int half_shift(u32 largest_bits, int headroom) {
  return ((61 + 126 - headroom - static_cast<int>(largest_bits >> 23)) >> 1);
}

/// A tensor whose heads may each serve several query heads.
struct Grouped {
  Strided view;
  int group;
  int is_partial;  ///< For a result: it is float32, and has a head for each of the tiles'.
};

/// A pass owns a block of one side, whose gradients it keeps in registers, and streams the other side past it.
/// Each side is a pair: Q with the output's gradient, and K with V.
struct PassArguments {
  ForwardArguments scores;  ///< Transposed if the pass owns keys. Its `heads` counts tiles, of `heads_per_tile` each.
  Grouped owned[2], streamed[2], results[2];  // NOLINT(modernize-avoid-c-arrays)
  Grouped scales[4];      // NOLINT(modernize-avoid-c-arrays): of the codes of Q, K, V and the output's gradient.
  Encoding encodings[2];  // NOLINT(modernize-avoid-c-arrays): of the results.
  u32* dots_amax;         ///< Of the dot products' gradients.
  QuerySlots slots;
  int heads_per_tile;
  float factor;             ///< What is left of the derivative of a score by its dot product.
  Table targets[kTargets];  // NOLINT(modernize-avoid-c-arrays)
  int headroom[kTargets];   // NOLINT(modernize-avoid-c-arrays)
  u32* largest_terms;
};

/// With FP8 inputs, the dot products and the flows come from codes, and the sums from values.
struct TileMaps {
  TensorMap values, codes;
};

struct HopperPassArguments {
  TileMaps owned_maps[2], streamed_maps[2];  // NOLINT(modernize-avoid-c-arrays)
  StagedScores staged;
  PassArguments pass;
  int owned_batched, streamed_batched;  ///< Zero if packed.
};

/// For the kernels before and after the passes.
struct QueryArguments {
  ForwardArguments scores;
  Strided seed, lse_seed, gradient;
  Encoding encoding;  ///< Of the gradient.
  QuerySlots slots;
  float factor;
  float* sink_parts;  ///< One for each block.
  u64* cleared;
  i64 cleared_words;
};

/// out = the sum of some terms of `parts`.
struct SumArguments {
  Table out, parts;
  i64 term_stride;
  int terms;
  int out_bits;             ///< Of its significand: 3 or 4 for FP8, 7 for int8, 8, 11 or 24.
  const u32* largest_term;  ///< If not null, the parts are integers.
  int headroom;
  Encoding encoding;
};

}  // namespace warploom::device
