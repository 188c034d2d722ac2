#pragma once

#include "graph/tuning.hpp"
#include "runtime/kernel_source.hpp"

namespace warploom::graph {

struct FusedSource {
  KernelSource source;
  Indices words;  ///< What the launch passes.
  int entries;    ///< How many calls one launch takes.
  int exchanged;  ///< The most values that a thread hands over at once.
  int staged_bytes;
};

/// The text holds no name that a user chose, and no size that is dynamic.
FusedSource fused_source(const Program& program, std::span<const Buffer> buffers, const Tuning& tuning);

}  // namespace warploom::graph
