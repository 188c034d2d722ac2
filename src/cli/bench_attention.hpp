#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "cli/report.hpp"

namespace warploom::cli {

struct AttentionCase {
  int batch = 1, heads = 8, length = 256, head_size = 128;
  std::optional<int> kv_heads, kv_length, value_size;
  std::string dtype = "bfloat16";
  bool causal = false, alibi = false;
  std::optional<std::int64_t> window_left, window_right;
  std::optional<double> softcap;
  std::string engine;
  std::optional<int> gpu;  ///< By default the first GPU, or the CPU if there is none.
  bool cpu = false;
  int seed = 0;
};

/// Runs, checks and times one case. The report's "correct" says whether the check passed.
Report bench_attention(const AttentionCase& spec);

}  // namespace warploom::cli
