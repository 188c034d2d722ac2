#pragma once

#include <cstddef>
#include <cstdint>

struct CUstream_st;
struct CUgraph_st;
struct CUgraphNode_st;
struct CUgraphExec_st;

// The part of the CUDA driver's ABI that Warploom uses, so that building needs no toolkit.
// tests/runtime/cuda_api_test.cpp compares it with cuda.h where that is installed.
namespace warploom::cuda {

using Result = int;
using Context = struct ContextHandle*;
using Module = struct ModuleHandle*;
using Function = struct FunctionHandle*;
using Event = struct EventHandle*;
using Graph = CUgraph_st*;
using GraphNode = CUgraphNode_st*;
using GraphExec = CUgraphExec_st*;
using MemoryPool = struct MemoryPoolHandle*;
using Stream = CUstream_st*;

inline constexpr Result kSuccess = 0, kOutOfMemory = 2, kNoDevice = 100, kNotReady = 600;
inline constexpr int kMultiprocessorCount = 16, kL2Bytes = 38, kCapabilityMajor = 75, kCapabilityMinor = 76,
                     kSharedBytesOptIn = 97;
inline constexpr int kFunctionMaxDynamicShared = 8;
inline constexpr int kLaunchClusterDimension = 4, kLaunchOverlapsPrevious = 6;
inline constexpr int kCaptureThreadLocal = 1, kCaptureRelaxed = 2;
inline constexpr unsigned kHostMapped = 2, kStreamNonBlocking = 1, kEventUntimed = 2;
inline constexpr int kAllocationPinned = 1, kLocationDevice = 1, kPoolReleaseThreshold = 4;
inline constexpr int kMapU8 = 0, kMapU16 = 1, kMapU32 = 2, kMapTf32 = 11, kMapSwizzle32 = 1, kMapSwizzle64 = 2,
                     kMapSwizzle128 = 3, kMapPromote128 = 2;

struct LaunchAttribute {
  int id;
  alignas(8) unsigned value[16];
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  Stream stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct PoolProperties {
  int allocation_type, handle_types, location_type, location_id;
  std::byte reserved[72];
};

// X(member, exported symbol, parameters). Device addresses are passed as pointers, which the ABI treats alike.
#define WL_CUDA_FUNCTIONS(X)                                                                            \
  X(init, cuInit, unsigned)                                                                             \
  X(version, cuDriverGetVersion, int*)                                                                  \
  X(error_name, cuGetErrorName, Result, const char**)                                                   \
  X(error_string, cuGetErrorString, Result, const char**)                                               \
  X(device_count, cuDeviceGetCount, int*)                                                               \
  X(device, cuDeviceGet, int*, int)                                                                     \
  X(device_name, cuDeviceGetName, char*, int, int)                                                      \
  X(device_attribute, cuDeviceGetAttribute, int*, int, int)                                             \
  X(device_memory, cuDeviceTotalMem_v2, std::size_t*, int)                                              \
  X(retain_primary_context, cuDevicePrimaryCtxRetain, Context*, int)                                    \
  X(current_context, cuCtxGetCurrent, Context*)                                                         \
  X(set_context, cuCtxSetCurrent, Context)                                                              \
  X(synchronize_context, cuCtxSynchronize, void)                                                        \
  X(load_module, cuModuleLoadData, Module*, const void*)                                                \
  X(module_function, cuModuleGetFunction, Function*, Module, const char*)                               \
  X(set_function_attribute, cuFuncSetAttribute, Function, int, int)                                     \
  X(launch, cuLaunchKernelEx, const LaunchConfig*, Function, void**, void**)                            \
  X(encode_tensor_map, cuTensorMapEncodeTiled, void*, int, unsigned, void*, const std::uint64_t*,       \
    const std::uint64_t*, const unsigned*, const unsigned*, int, int, int, int)                         \
  X(allocate, cuMemAlloc_v2, void**, std::size_t)                                                       \
  X(free, cuMemFree_v2, void*)                                                                          \
  X(allocate_host, cuMemHostAlloc, void**, std::size_t, unsigned)                                       \
  X(free_host, cuMemFreeHost, void*)                                                                    \
  X(copy, cuMemcpy, void*, const void*, std::size_t)                                                    \
  X(create_pool, cuMemPoolCreate, MemoryPool*, const PoolProperties*)                                   \
  X(set_pool_attribute, cuMemPoolSetAttribute, MemoryPool, int, void*)                                  \
  X(allocate_async, cuMemAllocFromPoolAsync, void**, std::size_t, MemoryPool, Stream)                   \
  X(free_async, cuMemFreeAsync, void*, Stream)                                                          \
  X(create_stream, cuStreamCreate, Stream*, unsigned)                                                   \
  X(create_urgent_stream, cuStreamCreateWithPriority, Stream*, unsigned, int)                           \
  X(wait_for_event, cuStreamWaitEvent, Stream, Event, unsigned)                                         \
  X(capture_status, cuStreamIsCapturing, Stream, int*)                                                  \
  X(destroy_stream, cuStreamDestroy_v2, Stream)                                                         \
  X(synchronize_stream, cuStreamSynchronize, Stream)                                                    \
  X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, int*)                                     \
  X(begin_capture, cuStreamBeginCapture_v2, Stream, int)                                                \
  X(end_capture, cuStreamEndCapture, Stream, Graph*)                                                    \
  X(create_graph, cuGraphCreate, Graph*, unsigned)                                                      \
  X(add_child_graph, cuGraphAddChildGraphNode, GraphNode*, Graph, const GraphNode*, std::size_t, Graph) \
  X(set_child_graph, cuGraphExecChildGraphNodeSetParams, GraphExec, GraphNode, Graph)                   \
  X(instantiate_graph, cuGraphInstantiateWithFlags, GraphExec*, Graph, unsigned long long)              \
  X(launch_graph, cuGraphLaunch, GraphExec, Stream)                                                     \
  X(destroy_graph, cuGraphDestroy, Graph)                                                               \
  X(destroy_graph_exec, cuGraphExecDestroy, GraphExec)                                                  \
  X(create_event, cuEventCreate, Event*, unsigned)                                                      \
  X(destroy_event, cuEventDestroy_v2, Event)                                                            \
  X(query_event, cuEventQuery, Event)                                                                   \
  X(record_event, cuEventRecord, Event, Stream)                                                         \
  X(elapsed_milliseconds, cuEventElapsedTime, float*, Event, Event)

struct Driver {
#define WL_MEMBER(member, symbol, ...) Result (*member)(__VA_ARGS__) = nullptr;
  WL_CUDA_FUNCTIONS(WL_MEMBER)
#undef WL_MEMBER
};

}  // namespace warploom::cuda
