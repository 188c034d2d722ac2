// What the host passes to the decode kernel and its merge, and what passes between those two.
#pragma once

#include "device/divisor.cuh"
#include "ops/attention/arguments.cuh"

namespace warploom::device {

/// A block's warps: those that compute, and one each to load keys, load values, append and scout.
inline constexpr int kMathWarps = 4, kKeyWarp = 4, kAppendWarp = 6, kScoutWarp = 7, kDecodeThreads = 32 * 8;
inline constexpr int kMergeThreadsPerSlot = 64;
/// Under batch invariance, a sequence gains a block for each this many tiles.
inline constexpr int kLeastInvariantShare = 8;

/// A run of one unit's tiles; see decode_schedule.cuh.
struct alignas(16) Segment {
  Sequence sequence;
  KeyRange range;  ///< What the sequence's queries see.
  int key_head;
  int first_row, rows;  ///< Rows count the heads of the group first, and then the queries.
  int first_key, tiles;
  int part, parts;  ///< The blocks that share a unit are neighbours.
};

/// Only a block's first and last segments can be parts, so it has two slots for them.
WL_SHARED int slot_of(int block, int part) { return 2 * block + (part == 0 ? 1 : 0); }

/// A row of a part is its result before division, and then its largest score and its sum.
WL_SHARED constexpr int part_row_floats(int channels) { return (channels + 3) / 4 * 4 + 4; }

struct DecodeArguments {
  BatchLengths lengths;
  int key_heads;
  Divisor group;
  Divisor pass_rows;  ///< The most rows in a unit, and so in a slot.
  Divisor team;       ///< How many blocks share the batch, or under batch invariance each entry.
  int step_shift;     ///< Keys are shared out 2^step_shift at a time: a tile, unless their count would overflow.
  int unit_steps;     ///< What it costs to start and end a unit.
  int scouted_tiles;
  Divisor merge_copies;  ///< Blocks of the merge kernel for each block here.
  float* parts;
  ForwardArguments forward;
  TokenRows queries;
  NewTokens tokens;

  WL_SHARED int head_of(const Segment& segment, int row) const {
    return segment.key_head * group.value + (segment.first_row + row) % group;
  }
  WL_SHARED int query_of(const Segment& segment, int row) const { return (segment.first_row + row) / group; }
};

WL_SHARED int first_new_key(const Sequence& sequence) { return sequence.keys - sequence.queries; }

WL_SHARED Token token_of(const Sequence& sequence, int query) {
  const int start = first_new_key(sequence);
  return {Token::kReal, sequence.batch, sequence.query_start + query, start, start + query, sequence.keys};
}

}  // namespace warploom::device
