#pragma once

#include <random>
#include <vector>
#include <warploom/array.hpp>

/// Normal bfloat16 values on the CPU, in four axes.
inline warploom::Array random_array(const warploom::Dims& shape) {
  static std::mt19937 generator;
  std::normal_distribution<double> normal;
  std::vector<double> values(shape[0] * shape[1] * shape[2] * shape[3]);
  for (double& value : values) value = normal(generator);
  return {warploom::bf16, shape, values};
}
