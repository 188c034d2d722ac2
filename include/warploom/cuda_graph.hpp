#pragma once

#include <functional>
#include <memory>
#include <span>

#include "warploom/stream.hpp"

struct CUgraph_st;  // What cudaGraph_t and CUgraph point to, and so on.
struct CUgraphNode_st;
struct CUgraphExec_st;

namespace warploom {

/// Calls of Warploom as one node of a CUDA graph that the caller builds. None of the caller's streams is captured.
///
///     CudaGraphNode node(graph, {}, gpu(), [&](Stream stream) { plan.run(bindings, stream); });
///     cudaGraphInstantiate(&executable, graph);
///     node.rebind(executable, [&](Stream stream) { plan.run(other_bindings, stream); });
///
/// It owns the scratch memory of calls that bring none, so it must outlive their runs, which must not overlap.
class WARPLOOM_API CudaGraphNode {
 public:
  /// They go on the stream that they are given, where nothing runs.
  using Calls = std::function<void(Stream)>;

  CudaGraphNode(CUgraph_st* graph, std::span<CUgraphNode_st* const> dependencies, Device device, const Calls& calls);

  CUgraphNode_st* handle() const { return handle_; }
  /// Gives later launches of `executable` other addresses and scalars. Sizes and options that change the number of
  /// kernels are refused, and leave it as it was.
  void rebind(CUgraphExec_st* executable, const Calls& calls);

 private:
  Device device_;
  std::shared_ptr<Allocator> scratch_;
  CUgraphNode_st* handle_ = nullptr;
};

}  // namespace warploom
