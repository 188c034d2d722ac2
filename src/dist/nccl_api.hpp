// The part of NCCL's interface that Warploom uses, so that it builds and runs with no NCCL.
#pragma once

#include <array>
#include <climits>
#include <cstddef>

struct ncclComm;

namespace warploom::nccl {

using Comm = ncclComm*;

inline constexpr int kSuccess = 0, kInProgress = 7;
inline constexpr int kSum = 0, kMax = 2;
inline constexpr int kUint8 = 1, kInt32 = 2, kFloat16 = 6, kFloat32 = 7, kFloat64 = 8, kBfloat16 = 9;
/// 2.19 is the first with registered buffers.
inline constexpr int kOldestVersion = 21900;

struct UniqueId {
  std::array<char, 128> bytes;
};

/// As that version has it. Later ones read it by its size.
struct Config {
  std::size_t size = sizeof(Config);
  unsigned magic = 0xcafebeef, version = kOldestVersion;
  int blocking = 0, cluster_size = INT_MIN, fewest_blocks = INT_MIN, most_blocks = INT_MIN;
  const char* network = nullptr;
  int shares_when_split = INT_MIN, padding = INT_MIN;
};

}  // namespace warploom::nccl
