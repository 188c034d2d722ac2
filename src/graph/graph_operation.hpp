// A graph of fused kernels as the tuner sees it: the family "graph", whose knobs override those of every kernel.
#pragma once

#include "graph/graph_call.hpp"

namespace warploom::graph {

/// The knobs that a scope or the tuning store gives this call, or null. With a `stream`, any observer sees the call
/// first.
const Config* chosen_knobs(const CompiledGraph& graph, Bindings bindings, Device device, const Stream* stream);

}  // namespace warploom::graph
