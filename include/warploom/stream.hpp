#pragma once

#include <cstddef>

#include "warploom/export.hpp"
#include "warploom/tensor.hpp"

struct CUstream_st;  // What cudaStream_t and CUstream point to.

namespace warploom {

/// Gives eager calls their scratch memory.
class WARPLOOM_API Allocator {
 public:
  virtual ~Allocator() = default;
  /// Memory aligned to 16 bytes, usable by work queued on `stream` from now on.
  virtual void* allocate(std::size_t bytes, Device device, CUstream_st* stream) = 0;
  /// Called once the work is queued, not finished: the memory may be reused only in stream order.
  virtual void release(void* memory, Device device, CUstream_st* stream) noexcept = 0;
};

/// Where a call is queued, and where its scratch memory comes from. A `cudaStream_t` converts to it.
struct Stream {
  Stream(CUstream_st* stream = nullptr, Allocator* scratch = nullptr) : handle(stream), allocator(scratch) {}

  CUstream_st* handle;   ///< Null is CUDA's legacy default stream.
  Allocator* allocator;  ///< Null is Warploom's stream-ordered pool.
};

}  // namespace warploom
