// The entry points of libcuda.so.1. Work runs at once, in the calling thread, unless its stream is being captured.
//
// WARPLOOM_SIM_GPUS lists the architectures to pose as, such as "90" or "80,86". A module's PTX is read from
// WARPLOOM_DUMP_DIR, where the library's dump switch leaves it under the kernel's name.
#include <chrono>
#include <cstring>
#include <fstream>
#include <list>
#include <memory>
#include <mutex>
#include <sstream>
#include <utility>

#include "runtime/cuda_api.hpp"
#include "sim/machine.hpp"
#include "sim/tensor_map.hpp"

namespace cuda = warploom::cuda;

namespace warploom::cuda {

struct ContextHandle {
  int architecture;
};
struct FunctionHandle {
  sim::Program program;
  Context context;
  unsigned max_shared_bytes = 48 << 10;
};
struct ModuleHandle {
  std::unique_ptr<FunctionHandle> function;
};
struct EventHandle {
  std::chrono::steady_clock::time_point time;
};

}  // namespace warploom::cuda

/// Nodes run in the order in which they were added.
struct CUgraph_st {
  std::vector<sim::Deferred> nodes;
  bool allocates = false;
};
struct CUgraphExec_st : CUgraph_st {};
struct CUgraphNode_st {
  std::size_t first, count;  ///< A child graph's nodes among its parent's.
};

struct CUstream_st {
  std::unique_ptr<CUgraph_st> capture;
};

namespace {

using cuda::Result;
using sim::require;

/// Few multiprocessors, so that small inputs give each block several tiles.
constexpr int kMultiprocessors = 4;
constexpr Result kFault = 719;

thread_local cuda::Context current_context = nullptr;
thread_local std::string last_fault;
thread_local int capture_mode = 0;

std::string environment(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : otherwise;
}

std::vector<cuda::ContextHandle>& devices() {
  static auto& contexts = *new std::vector([] {
    std::vector<cuda::ContextHandle> found;
    std::istringstream list(environment("WARPLOOM_SIM_GPUS", "90"));
    for (std::string item; std::getline(list, item, ',');) found.push_back({std::stoi(item)});
    return found;
  }());
  return contexts;
}

int shared_limit(int architecture) {
  if (architecture < 80) return (architecture == 75 ? 64 : 96) << 10;
  return (architecture == 90 || architecture == 100 ? 227 : architecture == 80 ? 163 : 99) << 10;
}

/// Turns a fault into an error code, and keeps its text for cuGetErrorString.
template <class Body>
Result guarded(const Body& body) {
  static std::recursive_mutex mutex;
  const std::lock_guard lock(mutex);
  try {
    body();
    return cuda::kSuccess;
  } catch (const std::bad_alloc&) {
    last_fault = "out of memory";
    return cuda::kOutOfMemory;
  } catch (const std::exception& error) {
    last_fault = error.what();
    return kFault;
  }
}

template <class Body>
Result in_context(const Body& body) {
  return guarded([&] {
    require(current_context != nullptr, "no context is current");
    body();
  });
}

template <class T>
Result give(T* out, std::type_identity_t<T> value) {
  *out = value;
  return cuda::kSuccess;
}

template <class T>
Result destroy(T* handle) {
  delete handle;
  return cuda::kSuccess;
}

bool capturing(cuda::Stream stream) { return stream != nullptr && stream->capture; }

void enqueue(cuda::Stream stream, sim::Deferred work) {
  if (capturing(stream)) {
    stream->capture->nodes.push_back(std::move(work));
  } else {
    work();
  }
}

sim::LaunchSpec checked_launch(const cuda::LaunchConfig& config, const cuda::FunctionHandle& function,
                               const void* parameter) {
  const sim::Program& program = function.program;
  const auto* bytes = static_cast<const sim::u8*>(parameter);
  sim::LaunchSpec spec{&program,
                       config.grid[0],
                       config.block[0],
                       config.shared_bytes,
                       1,
                       false,
                       {bytes, bytes + program.parameter_bytes}};
  for (const cuda::LaunchAttribute& attribute : std::span(config.attributes, config.attribute_count)) {
    require(current_context->architecture >= 90, "launch: attribute {} needs Hopper", attribute.id);
    if (attribute.id == cuda::kLaunchClusterDimension) {
      spec.cluster_size = attribute.value[0];
    } else {
      require(attribute.id == cuda::kLaunchOverlapsPrevious, "launch: attribute {} is not simulated", attribute.id);
      spec.overlaps_previous = attribute.value[0] != 0;
    }
  }
  require(function.context == current_context, "launch: the kernel belongs to another context");
  require(config.grid[1] * config.grid[2] * config.block[1] * config.block[2] == 1,
          "launch: only one dimension is simulated");
  require(spec.blocks >= 1 && spec.blocks < 1U << 31, "launch: the grid has {} blocks", spec.blocks);
  require(spec.threads >= 1 && spec.threads <= static_cast<unsigned>(program.max_threads),
          "launch: {} threads, where the kernel allows 1 to {}", spec.threads, program.max_threads);
  require(spec.shared_bytes <= function.max_shared_bytes,
          "launch: {} bytes of shared memory, where the kernel allows {}", spec.shared_bytes,
          function.max_shared_bytes);
  require(spec.cluster_size >= 1 && spec.cluster_size <= 8 && spec.blocks % spec.cluster_size == 0,
          "launch: {} blocks do not form clusters of {}", spec.blocks, spec.cluster_size);
  return spec;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// Declaring them from the library's own list makes a wrong signature a compile error.
namespace warploom::cuda {
#define WL_DECLARE(member, symbol, ...) Result symbol(__VA_ARGS__);
WL_CUDA_FUNCTIONS(WL_DECLARE)

// NOLINTBEGIN(readability-identifier-naming)
Result cuInit(unsigned /*flags*/) { return devices().empty() ? kNoDevice : kSuccess; }
Result cuDriverGetVersion(int* version) { return give(version, 13000); }
Result cuGetErrorName(Result /*result*/, const char** name) { return give(name, "simulator"); }
Result cuGetErrorString(Result result, const char** text) {
  return give(text, result == kNoDevice ? "no GPU" : last_fault.c_str());
}
Result cuDeviceGetCount(int* count) { return give(count, static_cast<int>(devices().size())); }
Result cuDeviceGet(int* device, int index) { return give(device, index); }
Result cuDeviceTotalMem_v2(std::size_t* bytes, int /*device*/) { return give(bytes, std::size_t{16} << 30); }

Result cuDeviceGetName(char* name, int size, int device) {
  std::snprintf(name, size, "simulated sm_%d", devices().at(device).architecture);
  return kSuccess;
}

Result cuDeviceGetAttribute(int* value, int attribute, int device) {
  return guarded([&] {
    const int architecture = devices().at(device).architecture;
    const std::map<int, int> values{{kMultiprocessorCount, kMultiprocessors},
                                    {kL2Bytes, 1 << 20},
                                    {kCapabilityMajor, architecture / 10},
                                    {kCapabilityMinor, architecture % 10},
                                    {kSharedBytesOptIn, shared_limit(architecture)}};
    *value = values.at(attribute);
  });
}

Result cuDevicePrimaryCtxRetain(Context* context, int device) { return give(context, &devices().at(device)); }
Result cuCtxGetCurrent(Context* context) { return give(context, current_context); }
Result cuCtxSetCurrent(Context context) { return give(&current_context, context); }
Result cuCtxSynchronize() {
  return in_context([] {});
}

Result cuModuleLoadData(Module* module, const void* image) {
  return in_context([&] {
    require(std::memcmp(image, "\177ELF", 4) == 0, "the module is not a cubin");
    *module = new ModuleHandle;
  });
}

Result cuModuleGetFunction(Function* function, Module module, const char* name) {
  return in_context([&] {
    const std::string path = fmt::format("{}/{}.ptx", environment("WARPLOOM_DUMP_DIR", "."), name);
    std::ostringstream text;
    require(static_cast<bool>(text << std::ifstream(path).rdbuf()), "cannot read {}; is WARPLOOM_DUMP_DIR set?", path);
    require(text.str().find(fmt::format(".target sm_{}", current_context->architecture)) != std::string::npos,
            "{} was compiled for another GPU", name);
    module->function = std::make_unique<FunctionHandle>(FunctionHandle{sim::parse_ptx(text.str()), current_context});
    *function = module->function.get();
    for (const auto& table : (*function)->program.tables) sim::global_memory().expose(table.data(), table.size());
  });
}

Result cuFuncSetAttribute(Function function, int attribute, int value) {
  return guarded([&] {
    require(attribute == kFunctionMaxDynamicShared, "function attribute {} is not simulated", attribute);
    require(value <= shared_limit(function->context->architecture), "this GPU has no {} bytes of shared memory", value);
    function->max_shared_bytes = value;
  });
}

Result cuLaunchKernelEx(const LaunchConfig* config, Function function, void** parameters, void** /*extra*/) {
  return in_context([&] {
    enqueue(config->stream, [spec = checked_launch(*config, *function, parameters[0])] { sim::run_launch(spec); });
  });
}

Result cuTensorMapEncodeTiled(void* map, int type, unsigned rank, void* address, const std::uint64_t* sizes,
                              const std::uint64_t* strides, const unsigned* box, const unsigned* steps, int interleave,
                              int swizzle, int promotion, int fill) {
  return in_context([&] {
    sim::encode_tensor_map(map, type, rank, address, sizes, strides, box, steps, interleave, swizzle, promotion, fill);
  });
}

Result cuMemAlloc_v2(void** address, std::size_t bytes) {
  return in_context([&] {
    require(bytes > 0, "an allocation of no bytes");
    if (bytes > std::size_t{16} << 30) throw std::bad_alloc();
    *address = sim::global_memory().allocate(bytes);
  });
}

Result cuMemFree_v2(void* address) {
  return guarded([&] { sim::global_memory().free(address); });
}
Result cuMemHostAlloc(void** address, std::size_t bytes, unsigned /*flags*/) { return cuMemAlloc_v2(address, bytes); }
Result cuMemFreeHost(void* address) { return cuMemFree_v2(address); }
Result cuMemcpy(void* to, const void* from, std::size_t bytes) {
  return in_context([&] { std::memcpy(to, from, bytes); });
}
Result cuMemPoolCreate(MemoryPool* pool, const PoolProperties* /*properties*/) { return give(pool, nullptr); }
Result cuMemPoolSetAttribute(MemoryPool /*pool*/, int /*attribute*/, void* /*value*/) { return kSuccess; }

Result cuMemAllocFromPoolAsync(void** address, std::size_t bytes, MemoryPool /*pool*/, Stream stream) {
  if (capturing(stream)) stream->capture->allocates = true;
  return cuMemAlloc_v2(address, bytes);
}

Result cuMemFreeAsync(void* address, Stream stream) {
  // A graph keeps its scratch memory for as long as it can be replayed.
  return guarded([&] { enqueue(stream, [owner = std::shared_ptr<void>(address, cuMemFree_v2)] {}); });
}

Result cuStreamCreate(Stream* stream, unsigned /*flags*/) {
  return in_context([&] { *stream = new CUstream_st; });
}
Result cuStreamCreateWithPriority(Stream* stream, unsigned flags, int /*priority*/) {
  return cuStreamCreate(stream, flags);
}
Result cuStreamIsCapturing(Stream stream, int* status) { return give(status, capturing(stream) ? 1 : 0); }
Result cuStreamWaitEvent(Stream stream, Event /*event*/, unsigned /*flags*/) {
  return in_context([&] { require(!capturing(stream), "a capture of several streams is not simulated"); });
}
Result cuStreamDestroy_v2(Stream stream) { return destroy(stream); }
Result cuStreamSynchronize(Stream stream) {
  return in_context([&] { require(!capturing(stream), "a wait during capture"); });
}
Result cuThreadExchangeStreamCaptureMode(int* mode) { return give(mode, std::exchange(capture_mode, *mode)); }

Result cuStreamBeginCapture_v2(Stream stream, int /*mode*/) {
  return in_context([&] {
    require(stream != nullptr && !capturing(stream), "this stream cannot begin a capture");
    stream->capture = std::make_unique<CUgraph_st>();
  });
}

Result cuStreamEndCapture(Stream stream, Graph* graph) { return give(graph, stream->capture.release()); }
Result cuGraphInstantiateWithFlags(GraphExec* executable, Graph graph, unsigned long long /*flags*/) {
  return give(executable, new CUgraphExec_st{*graph});
}
Result cuGraphCreate(Graph* graph, unsigned /*flags*/) { return give(graph, new CUgraph_st); }

Result cuGraphAddChildGraphNode(GraphNode* node, Graph graph, const GraphNode* /*after*/, std::size_t /*count*/,
                                Graph child) {
  static auto& kept = *new std::list<CUgraphNode_st>;
  return guarded([&] {
    require(!child->allocates, "a child graph allocates memory");
    *node = &kept.emplace_back(CUgraphNode_st{graph->nodes.size(), child->nodes.size()});
    graph->nodes.insert(graph->nodes.end(), child->nodes.begin(), child->nodes.end());
  });
}

Result cuGraphExecChildGraphNodeSetParams(GraphExec executable, GraphNode node, Graph child) {
  return guarded([&] {
    require(child->nodes.size() == node->count, "the child graph has another shape");
    std::ranges::copy(child->nodes, &executable->nodes[node->first]);
  });
}

Result cuGraphDestroy(Graph graph) { return destroy(graph); }
Result cuGraphExecDestroy(GraphExec executable) { return destroy(executable); }

Result cuGraphLaunch(GraphExec executable, Stream stream) {
  return in_context([&] {
    for (const sim::Deferred& node : executable->nodes) enqueue(stream, node);
  });
}

Result cuEventCreate(Event* event, unsigned /*flags*/) { return give(event, new EventHandle); }
Result cuEventQuery(Event /*event*/) { return kSuccess; }
Result cuEventDestroy_v2(Event event) { return destroy(event); }
Result cuEventRecord(Event event, Stream /*stream*/) { return give(&event->time, std::chrono::steady_clock::now()); }

Result cuEventElapsedTime(float* milliseconds, Event start, Event stop) {
  return give(milliseconds, std::chrono::duration<float, std::milli>(stop->time - start->time).count());
}
// NOLINTEND(readability-identifier-naming)

}  // namespace warploom::cuda
}
#pragma GCC visibility pop
