// The part of cuBLASLt's and cuSPARSELt's ABI that Warploom uses, so that building needs neither.
// tests/ops/matmul/library_api_test.cpp compares it with cublasLt.h where that is installed.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "warploom/dtype.hpp"

namespace warploom::matmul_ops::lt {

/// A cudaDataType. Bytes stand for pairs of E2M1.
constexpr int data_type(DType type) {
  constexpr std::array kTypes{-1, 33, 3, 10, -1, 30, 28, 29, 2, 14, 0, 1};
  return kTypes.at(static_cast<std::size_t>(type));
}

inline constexpr int kCompute32F = 68, kCompute32I = 72, kComputeTf32 = 77;
inline constexpr int kPointerMode = 2, kTransposeA = 3, kTransposeB = 4, kEpilogue = 7, kBias = 8,
                     kMultiprocessors = 15, kScaleA = 17, kScaleB = 18, kFastAccumulation = 25, kScaleModeA = 31,
                     kScaleModeB = 32;
inline constexpr int kOnDevice = 1, kAddBias = 4, kScalesOf16 = 1, kScalesOf32 = 2, kScalesOf128 = 4,
                     kScalesOfSquares = 5;
inline constexpr int kBatchCount = 5, kBatchStride = 6;
inline constexpr int kMostWorkspace = 1, kReductionSchemes = 3, kFirstAlignment = 5, kLastAlignment = 8;
inline constexpr unsigned kReduceInComputeType = 2;

struct Heuristic {
  std::array<std::uint64_t, 8> algorithm;
  std::size_t workspace_size;
  int state;
  float waves;
  std::array<int, 4> reserved;
};

}  // namespace warploom::matmul_ops::lt
