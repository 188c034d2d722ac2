// Short sequences are bound by memory and by each tile's latency, so they get tiles and blocks that fit them.
#pragma once

#include "ops/attention/problem.hpp"

namespace warploom::attention_ops {

/// The Hopper engine's defaults for some lengths. With no warpgroups, it keeps those for long sequences.
struct ShortTiles {
  int warpgroups = 0, resident_blocks = 1, keys = 128;
};

/// A size class that is `kLong`, or else says which `ShortTiles` suit the call.
int forward_size_class(const Problem& problem, const GpuInfo& gpu);
ShortTiles short_tiles_of(int size_class);

}  // namespace warploom::attention_ops
