// What the host passes to the decode kernel and its merge, and what passes between those two.
#pragma once

#include "ops/attention/arguments.cuh"

namespace warploom::device {

inline constexpr int kDecodeWarps = 4, kDecodeThreads = 32 * kDecodeWarps;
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
  ForwardArguments forward;
  BatchLengths lengths;
  int key_heads;
  int pass_rows;    ///< The most rows in a unit, and so in a slot.
  int team_blocks;  ///< How many blocks share the batch, or under batch invariance each entry.
  Segment* slots;   ///< Null if no unit can be cut.
  float* parts;
  TokenRows queries;
  NewTokens tokens;
};

}  // namespace warploom::device
