#pragma once

#include <random>
#include <vector>
#include <warploom/array.hpp>

/// Normal bfloat16 values on the CPU.
inline warploom::Array random_array(const warploom::Dims& shape) {
  static std::mt19937 generator;
  std::normal_distribution<double> normal;
  std::vector<double> values(warploom::Tensor(nullptr, warploom::bf16, shape).element_count());
  for (double& value : values) value = normal(generator);
  return {warploom::bf16, shape, values};
}
