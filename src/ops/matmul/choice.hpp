// The heuristic: which engine and tile a product gets when it has not been tuned.
#pragma once

#include "ops/matmul/problem.hpp"

namespace warploom::matmul_ops {

inline constexpr int kMostSplits = 128;

/// What the two blocks of a cluster load together.
enum Sharing : int { kSharesNothing, kSharesB, kSharesA };

struct HopperShape {
  int rows = 0, columns = 0;  ///< The columns of both sides of a paired product.
  Sharing sharing = kSharesNothing;
  bool split = false;
  bool widens = false;  ///< Quantised weights are widened in the kernel, and not by one before it.
};

struct WarpShape {
  int rows = 0, columns = 0;
  bool split = false;
};

struct HopperChoice {
  HopperShape shape;
  double microseconds;  ///< Estimated.
};

enum class EngineName : int { kHopper, kSkinny, kPortable, kCublasLt };

/// It holds the best engine, and every engine's shape, since a scope may ask for any of them.
int size_class_of(const Problem& problem, const GpuInfo& gpu);
inline EngineName engine_of(int size_class) { return static_cast<EngineName>(size_class % 4); }

HopperChoice choose_hopper(const Problem& problem, const GpuInfo& gpu);
WarpShape choose_skinny(const Problem& problem, const GpuInfo& gpu);
WarpShape choose_portable(const Problem& problem, const GpuInfo& gpu);
/// Those that the estimate does not rule out.
std::vector<HopperShape> plausible_hopper_shapes(const Problem& problem, const GpuInfo& gpu);

// Each gives null if there is nothing against it. `staged` is what the kernel sees.
const char* hopper_objection(const Traits& traits, const GpuInfo& gpu);
const char* flaw_of(const HopperShape& shape, const Traits& staged, int sides);

/// With one warpgroup multiplying, there is room for two that widen.
int widening_warps(const HopperShape& shape, const Traits& staged);
bool has_folds(const Epilogue& epilogue);
/// Of one matrix, or on average of one group.
int typical_rows(const Problem& problem);
/// Into how many parts a depth of `stages` is cut, so that the tiles fill the GPU.
int splits_to_fill(std::int64_t tiles, int at_once, std::int64_t stages);

}  // namespace warploom::matmul_ops
