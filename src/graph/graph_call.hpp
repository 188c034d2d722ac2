#pragma once

#include "graph/compiled_graph.hpp"

namespace warploom::graph {

/// One call of a graph: its arguments checked, and the values of its symbols.
class GraphCall {
 public:
  /// Reads the inputs, which is enough to know the outputs' shapes.
  GraphCall(const CompiledGraph& graph, Bindings bindings);

  Dims shape_of_port(int port) const;
  /// Checks everything else and chooses the kernels. With `planning`, addresses may be null.
  void prepare(bool planning, bool many, const Config* knobs = nullptr);

  Device device() const { return device_; }
  const Variant* variant() const { return variant_; }  ///< Null on the CPU.
  std::size_t workspace_size() const { return workspace_size_; }
  void set_workspace(void* memory);

  void run_reference() const { graph::run_reference(graph_.definition, bindings_, symbols_.data()); }
  /// All have the same variant.
  static void launch(std::span<GraphCall> calls, Stream stream);

 private:
  void check_inputs() const;
  /// Gives whether some tensor reaches so far that offsets need 64 bits.
  bool check_overlaps(std::span<const Layout> layouts, bool planning) const;
  void plan_workspace();
  Tensor view(const View& view) const;
  std::vector<Tensor> views(const std::vector<View>& all) const;

  const CompiledGraph& graph_;
  std::vector<const Binding*> bindings_;  ///< For each port.
  std::vector<std::int64_t> symbols_;
  Device device_;
  const Variant* variant_ = nullptr;
  std::vector<FusedStage::Launch> launches_;
  std::size_t workspace_size_ = 0, external_bytes_ = 0;
  std::byte* workspace_ = nullptr;
};

}  // namespace warploom::graph
