#pragma once

#include <map>

#include "support/buffer.hpp"

namespace warploom::test {

struct Feed {
  Dims shape;
  Buffer::Filler filler{};  ///< Normal values by default.
  Layout layout{};
};

struct GraphInputs {
  std::map<std::string, Feed> tensors;
  std::map<std::string, double> scalars{};
  std::map<std::string, Layout> output_layouts{};
  /// Of each row's norm, beyond the rounding of its type. Zero asks for the same bits.
  double tolerance = 2e-6;
  double floor = 1e-30;
};

/// Runs the plan fused on the GPU, in poisoned and guarded buffers, and compares each output with the CPU's.
testing::AssertionResult matches_reference(const GraphPlan& plan, const GraphInputs& inputs);

/// Whether a saved and loaded copy has the same bytes, key, ports and fused kernels.
testing::AssertionResult survives_saving(const Graph& graph);

inline GraphPlan lazily(const Graph& graph) { return graph.compile({.lazy = true}); }
int kernels_in(const GraphPlan& plan);

}  // namespace warploom::test
