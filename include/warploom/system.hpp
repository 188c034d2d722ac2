#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "warploom/export.hpp"
#include "warploom/stream.hpp"
#include "warploom/tensor.hpp"

namespace warploom {

/// What engines need to know about a GPU.
struct GpuInfo {
  std::string name;
  int architecture = 0;  ///< Compute capability times ten: 90 for an H100.
  int multiprocessors = 0;
  int shared_bytes_per_block = 0;
  int l2_bytes = 0;
  std::size_t memory_bytes = 0;

  friend bool operator==(const GpuInfo&, const GpuInfo&) = default;
};

/// What Warploom found on this machine.
struct SystemInfo {
  std::string version;
  std::string driver;  ///< The CUDA version that the driver supports. Empty if there is none.
  std::string driver_problem;
  std::string nvrtc;  ///< Version and path. Empty if there is none.
  std::string nvrtc_problem;
  std::string cache_directory;  ///< Empty if kernels cannot be kept on disk.
  std::vector<GpuInfo> gpus;
};

WARPLOOM_API std::string_view version();

/// Never throws for a missing driver or NVRTC: the result says what is missing.
WARPLOOM_API SystemInfo system_info();

/// Zero if there is no driver.
WARPLOOM_API int gpu_count();
WARPLOOM_API const GpuInfo& gpu_info(Device device);

/// The usual GPU of an architecture, such as the H100 SXM for 90.
WARPLOOM_API GpuInfo typical_gpu(int architecture);
/// A GPU that need not exist. Calls on it check their arguments and choose their kernels, for `compile_bundle`, but run
/// nothing. Its tensors need no addresses.
WARPLOOM_API Device target_gpu(const GpuInfo& info);

/// Adds a folder in which to look for NVRTC, cuBLASLt and cuSPARSELt. Call it before the first GPU operation.
WARPLOOM_API void add_library_directory(const std::string& directory);

/// Waits for the work queued on a stream.
WARPLOOM_API void synchronize(Device device, Stream stream = {});

/// Whether a finished operation on `device` met a bad index or length since the last call. Clears the flag.
/// It does not wait for queued work.
WARPLOOM_API bool take_index_error(Device device);

}  // namespace warploom
