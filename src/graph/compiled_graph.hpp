#pragma once

#include <deque>

#include "graph/fused_stage.hpp"
#include "graph/fusion.hpp"

namespace warploom::graph {

/// A graph's kernels for one GPU and one set of layouts.
struct Variant {
  Variant(const Definition& definition, std::vector<Layout> all, const GpuInfo& info, const Gpu* device,
          const GraphOptions& options);

  std::vector<Layout> layouts;
  const Config* knobs = nullptr;  ///< Those that tuning chose.
  const Gpu* gpu;
  Schedule schedule;
  std::deque<std::optional<FusedStage>> stages;  ///< Empty for an external call.
  /// For each temporary, its part of the workspace. Those that are never needed at once share one.
  std::vector<int> regions;
  int region_count = 0;
  const Variant* next = nullptr;
};

}  // namespace warploom::graph

namespace warploom {

/// What a `GraphPlan` points to.
class CompiledGraph {
 public:
  CompiledGraph(const Graph& graph, const GraphOptions& given);

  /// The first call with these layouts fuses the graph. Later ones take no lock.
  const graph::Variant& variant(const Gpu& gpu, std::span<const graph::Layout> layouts, const Config* knobs) const;
  graph::Schedule row_major_schedule() const;
  std::vector<KernelInfo> kernels() const;

  const Graph source;
  const GraphOptions options;
  const graph::Definition definition;
  std::vector<Port> ports;  ///< The inputs and then the outputs.
  /// It has only fused kernels, and no knobs of its own. Products and attention are tuned one by one.
  bool is_tunable = false;
  std::array<char, 32> fingerprint{};  ///< Of its formulas, for the tuning store.

 private:
  const graph::Variant& add_variant(std::vector<graph::Layout> layouts, const GpuInfo& info, const Gpu* gpu,
                                    const Config* knobs = nullptr) const;

  mutable std::mutex mutex_;
  mutable std::deque<graph::Variant> variants_;
  mutable std::atomic<const graph::Variant*> newest_{};
};

}  // namespace warploom
