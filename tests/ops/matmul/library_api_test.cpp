#include "ops/matmul/library_api.hpp"

#include <gtest/gtest.h>

#if __has_include(<cublasLt.h>) && __has_include(<crt/host_defines.h>)
#include <cublasLt.h>
#endif

namespace warploom::matmul_ops::lt {
namespace {

TEST(CublasLtApi, AgreesWithTheToolkit) {
#if defined(CUBLAS_VER_MAJOR) && CUBLAS_VER_MAJOR >= 13
  const std::vector<std::pair<int, int>> constants{
      {data_type(f16), CUDA_R_16F},
      {data_type(bf16), CUDA_R_16BF},
      {data_type(f32), CUDA_R_32F},
      {data_type(i8), CUDA_R_8I},
      {data_type(i32), CUDA_R_32I},
      {data_type(e4m3), CUDA_R_8F_E4M3},
      {data_type(e5m2), CUDA_R_8F_E5M2},
      {data_type(u8), CUDA_R_4F_E2M1},
      {kCompute32F, CUBLAS_COMPUTE_32F},
      {kCompute32I, CUBLAS_COMPUTE_32I},
      {kComputeTf32, CUBLAS_COMPUTE_32F_FAST_TF32},
      {kPointerMode, CUBLASLT_MATMUL_DESC_POINTER_MODE},
      {kTransposeA, CUBLASLT_MATMUL_DESC_TRANSA},
      {kTransposeB, CUBLASLT_MATMUL_DESC_TRANSB},
      {kEpilogue, CUBLASLT_MATMUL_DESC_EPILOGUE},
      {kBias, CUBLASLT_MATMUL_DESC_BIAS_POINTER},
      {kMultiprocessors, CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET},
      {kScaleA, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER},
      {kScaleB, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER},
      {kFastAccumulation, CUBLASLT_MATMUL_DESC_FAST_ACCUM},
      {kScaleModeA, CUBLASLT_MATMUL_DESC_A_SCALE_MODE},
      {kScaleModeB, CUBLASLT_MATMUL_DESC_B_SCALE_MODE},
      {kOnDevice, CUBLASLT_POINTER_MODE_DEVICE},
      {kAddBias, CUBLASLT_EPILOGUE_BIAS},
      {kScalesOf16, CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3},
      {kScalesOf128, CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F},
      {kScalesOfSquares, CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F},
      {kScalesOf32, CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0},
      {kBatchCount, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT},
      {kBatchStride, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET},
      {kMostWorkspace, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES},
      {kReductionSchemes, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK},
      {kFirstAlignment, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES},
      {kLastAlignment, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES},
      {kReduceInComputeType, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE},
      {sizeof(Heuristic), sizeof(cublasLtMatmulHeuristicResult_t)},
      {offsetof(Heuristic, workspace_size), offsetof(cublasLtMatmulHeuristicResult_t, workspaceSize)}};
  for (std::size_t i = 0; i < constants.size(); ++i) EXPECT_EQ(constants[i].first, constants[i].second) << i;
#else
  GTEST_SKIP() << "needs cublasLt.h from CUDA 13";
#endif
}

}  // namespace
}  // namespace warploom::matmul_ops::lt
