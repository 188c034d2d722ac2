// FasterTransformer's files of tuned products.
#pragma once

#include "cli/model.hpp"
#include "warploom/tuning.hpp"

namespace warploom::cli {

/// Reads gemm_config.in, igemm_config.in, spgemm_config.in or spigemm_config.in. The rows tell which it is.
std::vector<ProductShape> read_gemm_config(const std::filesystem::path& path);

struct TunedShape {
  ProductShape shape;
  Survey survey;
};

/// Writes the best cuBLASLt algorithm of each unbatched product, which are those that FasterTransformer runs with it.
/// Gives how many there were.
int write_gemm_config(const std::filesystem::path& path, const std::vector<TunedShape>& tuned);

}  // namespace warploom::cli
