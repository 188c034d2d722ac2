#pragma once

#include "device/philox.cuh"
#include "device/table.cuh"
#include "ops/kv_cache/arguments.cuh"

// What the host passes to the attention kernels.
namespace warploom::device {

/// A window side that cuts nothing. Lengths stay under half of it, so sums of the two fit an int.
inline constexpr int kNoLimit = 1 << 30;

/// One batch entry, with its lengths resolved and made safe.
struct alignas(16) Sequence {
  int batch;
  int query_start;  ///< Its first row in q and out; zero unless they are packed.
  int rows;         ///< Rows to write.
  int queries;      ///< Rows that are real. The rest are padding.
  int key_start;
  int keys;
  int first_block;  ///< How many blocks of rows the earlier sequences have.
  int broken;       ///< A length or an offset was out of range, so the rows become NaN.
};

/// The start of the workspace. A `Sequence` for each block of rows follows it when lengths live on the device.
struct alignas(16) WorkQueue {
  u32 tiles_taken;
  int blocks;
};

/// Where one side's lengths come from. Either vector may be absent.
struct LengthSource {
  IntVector lengths, offsets;
  int capacity;  ///< Positions in the tensor: per sequence, or in all if it is packed.
  int longest;   ///< What bias and mask cover.
  int packed;
};

struct BatchLengths {
  LengthSource queries, keys;
  int batch;
  int decode_up_to;  ///< If not zero, decode takes the sequences with up to this many queries, and forward the rest.
};

struct QueueArguments {
  WorkQueue* queue;
  int* error_flag;
  BatchLengths lengths;  ///< Empty if the host knows them.
  int block_rows;
  int checks_both_sides;  ///< For kernels that go by keys: packed keys that are out of order break every sequence too.
};

/// A bias or a mask.
struct ScoreTensor {
  Strided view;
  int paired;  ///< Columns 2i and 2i + 1 can be read with one aligned access.
};

/// The run-time values of a score rule; see score_rule.cpp.
struct ScoreScalars {
  float scale, softcap, scale_over_softcap;
  float unit, log2_unit;  ///< The rule's result times `unit`, which is positive, is the score.
};

/// How many tensors the rules of a call may look up.
inline constexpr int kMostTables = 8;

/// As in attention_rules.hpp.
inline constexpr int kMaskBlock = 128;
enum BlockState { kEmpty, kPartial, kFull };

struct BlockMaskArguments {
  Strided out, mask;
  Table tables[kMostTables];  // NOLINT(modernize-avoid-c-arrays)
  u32 blocks;
  int heads, queries, keys;
};

enum DropoutKind { kNoDropout, kDrawn, kGiven };

struct DropoutArguments {
  Indices seed;
  ScoreTensor mask;
  u32 threshold;  ///< A weight stays if its 16 random bits, shifted to the top, are at least this.
  float scale;    ///< For those that stay.
};

/// Each square of 16 queries and keys takes 32 sets of draws, which lie as an accumulator's values do. Of query i and
/// key j, the draw is half j % 2 of word (i / 8 % 2) + 2 (j / 8 % 2).
WL_SHARED Philox dropout_draws(u64 seed, u32 batch, u32 head, u32 query, u32 key) {
  return {seed, key / 16 * 4 + key % 8 / 2, query / 16 * 8 + query % 8, head, batch};
}

/// How 8-bit inputs are scaled.
enum Scaling {
  kUnscaled,  ///< They are not 8-bit.
  kByHead,    ///< At most one scale for each head of each sequence.
  kByBlock,   ///< As quantize_kernel.cuh leaves them.
  kFinely,    ///< In any other way. Such inputs are widened first.
};

/// The keys that share a scale under `kByBlock`, and over which 8-bit weights do.
inline constexpr int kScaleBlock = 128;

/// The interleaved layout lays all heads' channels end to end, and keeps each run of this many together. A view's
/// column stride then leads from one run to the next.
inline constexpr int kInterleavedRun = 32;

WL_SHARED i64 interleaved_offset(const Strided& view, int channel_of_all) {
  return channel_of_all / kInterleavedRun * view.column + channel_of_all % kInterleavedRun;
}

/// For a result. Either may be null.
struct Encoding {
  const float* scale;  ///< Divides it.
  u32* amax;           ///< The bits of its largest magnitude before that.
};

struct ForwardArguments {
  CacheArguments cache;  ///< Plain tensors are pools with a page for each batch entry.
  Strided q, out, lse, row_max, row_sum, alibi_slopes, sinks;
  ScoreTensor bias, mask;
  Strided block_mask;         ///< Null if every block is partial.
  Table tables[kMostTables];  // NOLINT(modernize-avoid-c-arrays)
  DropoutArguments dropout;
  ScoreScalars scalars;
  Strided scales[3];  // NOLINT(modernize-avoid-c-arrays): of q, k and v. A null one is 1.
  Encoding encoding;
  u32* weights_amax;
  WorkQueue* queue;  ///< Null if tiles are dealt out in a fixed order.
  int batch, heads, queries, keys;
  int key_group, value_group;  ///< Query heads for each head of K, and of V.
  int window_left, window_right, top_left;
  int section_keys;  ///< How many keys, with their values, are worth keeping in L2 at once.
};

/// Row i's diagonal is key i plus this.
WL_SHARED int diagonal_of(const ForwardArguments& args, const Sequence& sequence) {
  return args.top_left != 0 ? 0 : sequence.keys - sequence.queries;
}

WL_SHARED KeyRange visible_keys(const ForwardArguments& args, const Sequence& sequence, int row) {
  const int diagonal = row + diagonal_of(args, sequence), begin = diagonal - args.window_left,
            end = diagonal + args.window_right + 1;
  return {begin > 0 ? begin : 0, end < sequence.keys ? end : sequence.keys};
}

/// What rules take as the index of a row. Over a cache, that is its position in the sequence.
template <class Config>
WL_SHARED int rule_position(const Sequence& sequence, int row) {
  return Config::kPageSize == 0 ? row : row + sequence.keys - sequence.queries;
}

/// How the Hopper kernel loads keys and values.
enum KeyLoad {
  kLoadTensor,     ///< One box of the copy engine.
  kLoadPages,      ///< A box for each page.
  kLoadByThreads,  ///< A warpgroup gathers the rows, and turns codes into values.
};

/// Which tensor comes through the copy engine; see staged_scores.cuh.
enum Staged { kStagedNothing, kStagedBias, kStagedMask };

struct StagedScores {
  TensorMap map;
  int by_batch, by_head;  ///< Zero where it broadcasts.
};

struct HopperArguments {
  TensorMap q_map, k_map, v_map;
  StagedScores staged;
  ForwardArguments forward;
  int q_batched, kv_batched;  ///< Zero if packed.
};

}  // namespace warploom::device
