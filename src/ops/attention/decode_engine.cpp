#include <algorithm>
#include <bit>

#include "core/arithmetic.hpp"
#include "ops/attention/decode_arguments.cuh"
#include "ops/attention/forward_launch.hpp"

namespace warploom::attention_ops {
namespace {

using device::Divisor, device::kMathWarps;

constexpr int kMostRows = 32, kInvariantTeam = 64, kMostScoutedEntries = 512;
/// What the driver keeps of a multiprocessor's shared memory for each block.
constexpr int kReservedBytes = 1024;

class DecodeLauncher final : public Launcher {
 public:
  DecodeLauncher(const Traits& traits, GpuInfo gpu, Knobs& knobs) : traits_(traits), gpu_(std::move(gpu)) {
    tile_.slice_channels = std::min(round_up<int>(traits.value_channels, 64), 128);
    // Tiles of 20 to 40 KB spread the cost of a step and leave room for several blocks.
    tile_.keys = 128;
    while (tile_.keys > 16 && tile_.keys * key_bytes() > 40 << 10) tile_.keys /= 2;
    stages_ = 2;
    while (tile_.keys > 16 && !fits(1, 16)) tile_.keys /= 2;
    tile_.keys = knobs.choose("ring_keys", tile_.keys, 16, 256, 16);
    knobs.require((tile_.keys & (tile_.keys - 1)) == 0, "ring_keys is not a power of two");

    // A wide result needs more registers than two blocks would leave.
    resident_ = knobs.choose("resident_blocks", traits.value_channels <= 256 && fits(2, 8) ? 2 : 1, 1, 4);
    // More than 128 KB in flight on a multiprocessor only lengthens the queues.
    const int tile_bytes = tile_.keys * key_bytes();
    stages_ = 3;
    if (resident_ * tile_bytes >= 64 << 10 || !fits(resident_, resident_ == 1 ? 16 : 8)) stages_ = 2;
    stages_ = knobs.choose("ring_stages", stages_, 2, 8);
    unit_tiles_ = knobs.choose("unit_tiles", tile_bytes < 24 << 10 ? 2 : 1, 0, 16);
    scouted_tiles_ = knobs.choose("scouted_tiles", gpu_.architecture >= 90 ? 2 : 0, 0, 16);
    knobs.require(fits(1, 16), "its tiles exceed shared memory");
  }

  std::vector<KernelSource> sources() const override {
    KernelSource decode = forward_source("attention_decode", "ops/attention/decode_kernel.cuh", traits_, tile_);
    KernelSource merge = row_source("attention_decode_merge", "ops/attention/decode_merge_kernel.cuh", traits_, tile_);
    for (KernelSource* source : {&decode, &merge}) {
      source->constant("kRaggedQueries", traits_.ragged_queries)
          .constant("kAppends", traits_.appends)
          .constant("kBatchInvariant", traits_.batch_invariant);
    }
    rope_ops::add_rope_config(decode, traits_.tokens)
        .constant("kStages", stages_)
        .constant("kStrips", divide_up(tile_.keys, 16 * kMathWarps))
        .constant("kResidentBlocks", resident_)
        .constant("kQueryOffset", query_offset());
    return {decode, merge};
  }

  std::size_t workspace_size(const Operation& operation) const override {
    const Grid grid = grid_for(as_problem(operation));
    return sizeof(float) * grid.slots * grid.rows * device::part_row_floats(traits_.value_channels);
  }

  void launch(const Operation& operation, std::span<const Kernel> kernels, void* workspace,
              cuda::Stream stream) const override {
    const Problem& problem = as_problem(operation);
    const Grid grid = grid_for(problem);
    // Enough threads for a unit in two parts to take one round.
    const int merge_copies = std::min(divide_up(grid.rows * traits_.value_channels, 8 * device::kMergeThreadsPerSlot),
                                      traits_.batch_invariant ? 1 : 8);
    device::DecodeArguments arguments{.lengths = batch_lengths(problem),
                                      .key_heads = static_cast<int>(problem.k.size(2)),
                                      .group = Divisor::of(static_cast<int>(problem.heads / problem.k.size(2))),
                                      .pass_rows = Divisor::of(grid.rows),
                                      .team = Divisor::of(grid.team),
                                      .step_shift = grid.step_shift,
                                      .unit_steps = grid.unit_steps,
                                      // One warp would take too long over the lengths of a large batch.
                                      .scouted_tiles = problem.batch <= kMostScoutedEntries ? scouted_tiles_ : 0,
                                      .merge_copies = Divisor::of(merge_copies),
                                      .parts = static_cast<float*>(workspace),
                                      .forward = forward_arguments(problem, gpu_, nullptr)};
    arguments.queries = problem.steps ? problem.steps->queries : device::TokenRows{arguments.forward.q};
    if (problem.steps) arguments.tokens = problem.steps->keys_and_values;
    kernels[0].launch({grid.blocks, device::kDecodeThreads, shared_bytes(grid.rows)}, arguments, stream);
    if (grid.slots > 0)
      kernels[1].launch({grid.blocks * merge_copies, 2 * device::kMergeThreadsPerSlot, 64}, arguments, stream);
  }

 private:
  struct Grid {
    int rows;  ///< The most in a unit.
    int team, blocks, slots, step_shift, unit_steps;
  };

  /// From capacities alone, so that one captured launch serves any lengths.
  Grid grid_for(const Problem& problem) const {
    const std::int64_t key_heads = problem.k.size(2), group = problem.heads / key_heads;
    const std::int64_t entries = problem.batch + (problem.queries.packed ? 2 : 0);
    const std::int64_t rows =
        group * (problem.decode_up_to != 0 ? std::min(problem.decode_up_to, problem.queries.capacity)
                                           : problem.queries.capacity);
    // Wide queries take room that a second block would use better.
    const int row_limit = fits(std::min(resident_, 2), kMostRows) ? kMostRows : 16;
    const std::int64_t pass_rows =
        std::min({rows, std::int64_t{row_limit}, traits_.batch_invariant ? round_up(group, 8) : rows});
    const std::int64_t passes = divide_up(rows, pass_rows);
    // Steps are counted in 32 bits. There are fewer than 2^31 rows, so one step a unit always fits.
    const std::int64_t all_rows = group * problem.queries.capacity;
    const std::int64_t most_units =
        key_heads * (traits_.batch_invariant  ? passes
                     : problem.queries.packed ? std::min(all_rows / pass_rows + entries, all_rows)
                                              : passes * entries);
    int step_shift = std::countr_zero<unsigned>(tile_.keys), unit_steps = unit_tiles_;
    const auto steps = [&] { return (std::max(problem.keys.capacity - 1, 0) >> step_shift) + 1; };

    for (; most_units * (steps() + unit_steps) > INT32_MAX; unit_steps = 0) ++step_shift;
    int resident = resident_;
    while (resident > 1 && !fits(resident, static_cast<int>(pass_rows))) --resident;
    // With a block for every step there is nothing to balance.
    if (!traits_.batch_invariant && most_units * steps() <= resident * gpu_.multiprocessors) unit_steps = 0;
    const std::int64_t cost = most_units * (steps() + unit_steps);

    const std::int64_t team = traits_.batch_invariant
                                  ? std::min<std::int64_t>(kInvariantTeam, cost / device::kLeastInvariantShare + 1)
                                  : std::min<std::int64_t>(resident * gpu_.multiprocessors, cost);
    const std::int64_t blocks = team * (traits_.batch_invariant ? entries : 1);
    if (blocks >= 1 << 30)
      reject("{}: the batch is {} sequences; expected at most {} with batch_invariant", problem.family().name,
             problem.batch, (1 << 30) / kInvariantTeam - 3);
    return {static_cast<int>(pass_rows),
            static_cast<int>(team),
            static_cast<int>(blocks),
            steps() > 1 ? 2 * static_cast<int>(blocks) : 0,
            step_shift,
            unit_steps};
  }

  /// Of one key and its value, in a tile.
  int key_bytes() const {
    const int bits = device::code_bits(static_cast<int>(traits_.format));
    const auto row = [&](int channels) { return round_up(channels * bits / 8, 32) + (bits < 16 ? 4 : 0); };
    return row(traits_.key_channels) + (traits_.values_in_keys ? 0 : row(traits_.value_channels));
  }

  int query_offset() const {
    const int results = kMathWarps * 8 * (tile_.slice_channels + 6) * 4;
    return stages_ * (round_up(std::max(tile_.keys * key_bytes(), results), 128) + 128) + 768 +
           round_up(4 * traits_.tokens.channels, 128);
  }

  int shared_bytes(int rows) const {
    const int spare = 256 / device::code_bits(static_cast<int>(traits_.format));
    return query_offset() + rows * (2 * round_up<int>(traits_.key_channels, 16) + spare);
  }

  bool fits(int blocks, int rows) const {
    return blocks * (shared_bytes(rows) + kReservedBytes) <= gpu_.shared_bytes_per_block + kReservedBytes;
  }

  Traits traits_;
  GpuInfo gpu_;
  TileShape tile_;
  int stages_ = 0, resident_ = 0, unit_tiles_ = 0, scouted_tiles_ = 0;
};

class DecodeEngine final : public Engine {
 public:
  std::string_view name() const override { return "decode"; }
  bool suits(int size_class) const override { return size_class == kShort; }

  std::optional<std::string> objection(const Operation& operation, const GpuInfo& /*gpu*/) const override {
    const Traits& traits = as_problem(operation).traits;
    if (size_of(traits.element) != 2) return "needs float16 or bfloat16";
    if (traits.out_type != traits.element || traits.encodes) return "has no 8-bit output or amax";
    if (traits.dropout != device::kNoDropout || traits.has_block_mask) return "has no dropout or block mask";
    if (!traits.equal_groups) return "needs as many heads in V as in K";
    return std::nullopt;
  }

  std::unique_ptr<Launcher> configure(const Operation& operation, const GpuInfo& gpu, Knobs& knobs) const override {
    return std::make_unique<DecodeLauncher>(as_problem(operation).traits, gpu, knobs);
  }
};

}  // namespace

const Engine& decode_engine() {
  static const DecodeEngine engine;
  return engine;
}

}  // namespace warploom::attention_ops
