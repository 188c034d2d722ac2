// What the engines share on the host.
#pragma once

#include "ops/attention/arguments.cuh"
#include "ops/attention/engines.hpp"

namespace warploom::attention_ops {

/// The size of a tile.
struct TileShape {
  int rows = 0, keys = 0;
  int slice_channels = 0, slices = 1;  ///< Wide results take several passes, which each compute the scores.
  device::Staged staged = device::kStagedNothing;
  bool transposed = false;  ///< Its rows are keys.

  /// Into the widest equal slices of at most `limit` channels.
  void slice(int channels, int limit, int multiple);
  void slice_values(const Traits& traits, int limit);
  /// For each stage.
  int staged_bytes() const;
  void require_fit_to_blocks(const Traits& traits, const Knobs& knobs) const;
};

/// The config fields that say which keys a row sees, and how it is written.
KernelSource row_source(std::string_view name, std::string_view file, const Traits& traits, const TileShape& tile);
/// With those of the score rule.
KernelSource forward_source(std::string_view name, std::string_view file, const Traits& traits, const TileShape& tile);

device::ForwardArguments forward_arguments(const Problem& problem, const GpuInfo& gpu, void* queue);

/// `problem` is not transposed, though the tile may be.
device::StagedScores staged_scores(const Problem& problem, const TileShape& tile);

/// The same scores with the keys as rows. Its `q`, `k` and `v` stay as they were.
Problem transposed(Problem problem);

device::BatchLengths batch_lengths(const Problem& problem);

/// Exact, or an upper bound if lengths live on the device.
std::int64_t tile_count(const Problem& problem, const TileShape& tile);

KernelSource queue_source(const Traits& traits);
std::size_t queue_bytes(const Problem& problem, const TileShape& tile);
void prepare_queue(const Kernel& kernel, const Problem& problem, const TileShape& tile, void* queue,
                   cuda::Stream stream, bool for_gradients = false);

}  // namespace warploom::attention_ops
