#include "ops/attention/short_tiles.hpp"

#include "core/arithmetic.hpp"

namespace warploom::attention_ops {
namespace {

constexpr int kOneStep = 0, kOneWarpgroup = 1, kTwoWarpgroups = 2;
constexpr std::array<ShortTiles, 3> kChoices{{{1, 3, 64}, {1, 2, 128}, {2, 1, 128}}};

/// Packed sequences differ, and the host knows only their mean.
int typical_length(const Lengths& side, int batch) {
  return side.packed ? std::min(side.longest, divide_up(side.capacity, std::max(batch, 1)) * 3 / 2) : side.longest;
}

}  // namespace

int forward_size_class(const Problem& problem, const GpuInfo& /*gpu*/) {
  const Traits& traits = problem.traits;
  const int queries = typical_length(problem.queries, problem.batch),
            keys = typical_length(problem.keys, problem.batch);
  if (traits.batch_invariant || traits.paged() || std::max(queries, keys) > 512 ||
      std::max(traits.key_channels, traits.value_channels) * size_of(traits.element) > 128)
    return kLong;
  if (keys <= 64) return kShortTiles + kOneStep;
  const int strips = divide_up(queries, 64);
  return strips % 3 == 0 ? kLong : kShortTiles + (strips == 8 ? kTwoWarpgroups : kOneWarpgroup);
}

ShortTiles short_tiles_of(int size_class) {
  return size_class < kShortTiles ? ShortTiles{} : kChoices.at(size_class - kShortTiles);
}

}  // namespace warploom::attention_ops
