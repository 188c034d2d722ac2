#include "runtime/cuda_api.hpp"

#include <gtest/gtest.h>

#if __has_include(<cuda.h>)
#include <cuda.h>

namespace warploom::cuda {
namespace {

TEST(CudaApi, AgreesWithTheToolkit) {
  const std::vector<std::pair<int, int>> constants{
      {kOutOfMemory, CUDA_ERROR_OUT_OF_MEMORY},
      {kNotReady, CUDA_ERROR_NOT_READY},
      {kEventUntimed, CU_EVENT_DISABLE_TIMING},
      {kNoDevice, CUDA_ERROR_NO_DEVICE},
      {kMultiprocessorCount, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT},
      {kL2Bytes, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE},
      {kCapabilityMajor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR},
      {kCapabilityMinor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR},
      {kSharedBytesOptIn, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN},
      {kFunctionMaxDynamicShared, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES},
      {kLaunchClusterDimension, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION},
      {kLaunchOverlapsPrevious, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION},
      {kCaptureThreadLocal, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL},
      {kCaptureRelaxed, CU_STREAM_CAPTURE_MODE_RELAXED},
      {kHostMapped, CU_MEMHOSTALLOC_DEVICEMAP},
      {kStreamNonBlocking, CU_STREAM_NON_BLOCKING},
      {kAllocationPinned, CU_MEM_ALLOCATION_TYPE_PINNED},
      {kLocationDevice, CU_MEM_LOCATION_TYPE_DEVICE},
      {kPoolReleaseThreshold, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD},
      {kMapTf32, CU_TENSOR_MAP_DATA_TYPE_TFLOAT32},
      {kMapSwizzle32, CU_TENSOR_MAP_SWIZZLE_32B},
      {kMapSwizzle64, CU_TENSOR_MAP_SWIZZLE_64B},
      {kMapU8, CU_TENSOR_MAP_DATA_TYPE_UINT8},
      {kMapU16, CU_TENSOR_MAP_DATA_TYPE_UINT16},
      {kMapU32, CU_TENSOR_MAP_DATA_TYPE_UINT32},
      {kMapSwizzle128, CU_TENSOR_MAP_SWIZZLE_128B},
      {kMapPromote128, CU_TENSOR_MAP_L2_PROMOTION_L2_128B},
      {sizeof(LaunchAttribute), sizeof(CUlaunchAttribute)},
      {offsetof(LaunchAttribute, value), offsetof(CUlaunchAttribute, value)},
      {sizeof(LaunchConfig), sizeof(CUlaunchConfig)},
      {offsetof(LaunchConfig, attributes), offsetof(CUlaunchConfig, attrs)},
      {sizeof(PoolProperties), sizeof(CUmemPoolProps)},
      {offsetof(PoolProperties, location_id), offsetof(CUmemPoolProps, location.id)}};
  for (std::size_t i = 0; i < constants.size(); ++i)
    EXPECT_EQ(constants[i].first, constants[i].second) << "entry " << i;
}

}  // namespace
}  // namespace warploom::cuda
#else
TEST(CudaApi, AgreesWithTheToolkit) { GTEST_SKIP() << "cuda.h is not installed"; }
#endif
