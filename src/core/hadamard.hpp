#pragma once

#include <vector>

namespace warploom {

/// device/hadamard.cuh on the CPU, with the same bits in float.
template <class Real>
void spread_outliers(std::vector<Real>& row) {
  for (const auto& [a, b] : {std::pair{2, 4}, {1, 8}, {16, 32}}) {
    const std::vector<Real> before = row;
    for (std::size_t i = 0; i < row.size(); ++i) {
      row[i] = ((before[i] + before[i ^ a]) + (before[i ^ b] + before[i ^ a ^ b])) / 2 - before[i];
    }
  }
}

}  // namespace warploom
