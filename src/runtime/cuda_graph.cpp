#include "warploom/cuda_graph.hpp"

#include <algorithm>
#include <list>

#include "core/fail.hpp"
#include "runtime/gpu.hpp"
#include "runtime/handles.hpp"
#include "warploom/array.hpp"

namespace warploom {
namespace {

/// A child graph may not allocate. Its calls follow each other, so a block that one has released serves the next.
class KeptScratch final : public Allocator {
 public:
  void* allocate(std::size_t bytes, Device device, CUstream_st* /*stream*/) override {
    const auto size = static_cast<std::int64_t>(bytes);
    auto block =
        std::ranges::find_if(blocks_, [&](const Block& own) { return !own.taken && own.memory.size(0) >= size; });
    if (block == blocks_.end()) {
      const RelaxedCaptureScope relaxed;
      block = blocks_.insert(blocks_.end(), {Array(u8, {size}, device)});
    }
    block->taken = true;
    return block->memory.data();
  }

  void release(void* memory, Device /*device*/, CUstream_st* /*stream*/) noexcept override {
    for (Block& block : blocks_) block.taken &= block.memory.data() != memory;
  }

 private:
  struct Block {
    Array memory;
    bool taken = false;
  };
  std::list<Block> blocks_;
};

const Gpu& real_gpu(Device device) {
  if (!device.is_gpu() || device.is_target())
    reject("CudaGraphNode: the device is {}; expected a GPU", to_string(device));
  return Gpu::of(device);
}

}  // namespace

Owned<cuda::Graph> capture(const std::function<void(cuda::Stream)>& work) {
  const Driver& api = driver();
  const auto stream = create(api.create_stream, api.destroy_stream, cuda::kStreamNonBlocking);
  check(api.begin_capture(stream.get(), cuda::kCaptureThreadLocal), "begin a capture");
  cuda::Graph graph = nullptr;
  try {
    work(stream.get());
  } catch (...) {
    if (api.end_capture(stream.get(), &graph) == cuda::kSuccess) api.destroy_graph(graph);
    throw;
  }
  check(api.end_capture(stream.get(), &graph), "end a capture");
  return {graph, api.destroy_graph};
}

CudaGraphNode::CudaGraphNode(CUgraph_st* graph, std::span<CUgraphNode_st* const> dependencies, Device device,
                             const Calls& calls)
    : device_(device), scratch_(std::make_shared<KeptScratch>()) {
  if (graph == nullptr) reject("CudaGraphNode: the graph is null");
  const ContextScope scope(real_gpu(device));
  const auto child = capture([&](cuda::Stream stream) { calls({stream, scratch_.get()}); });
  check(driver().add_child_graph(&handle_, graph, dependencies.data(), dependencies.size(), child.get()),
        "add a node to a graph");
}

void CudaGraphNode::rebind(CUgraphExec_st* executable, const Calls& calls) {
  if (executable == nullptr) reject("CudaGraphNode: the executable graph is null");
  const ContextScope scope(real_gpu(device_));
  const auto child = capture([&](cuda::Stream stream) { calls({stream, scratch_.get()}); });
  check(driver().set_child_graph(executable, handle_, child.get()),
        "rebind a node, whose calls must launch as many kernels as at first, in the graph that it was added to");
}

}  // namespace warploom
