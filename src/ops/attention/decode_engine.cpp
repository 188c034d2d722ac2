#include <algorithm>

#include "core/arithmetic.hpp"
#include "ops/attention/decode_arguments.cuh"
#include "ops/attention/forward_launch.hpp"

namespace warploom::attention_ops {
namespace {

using device::kDecodeThreads, device::kDecodeWarps;

constexpr int kMostRows = 32, kInvariantTeam = 64;
/// What the driver keeps of a multiprocessor's shared memory for each block.
constexpr int kReservedBytes = 1024;

class DecodeLauncher final : public Launcher {
 public:
  DecodeLauncher(const Traits& traits, GpuInfo gpu, Knobs& knobs) : traits_(traits), gpu_(std::move(gpu)) {
    tile_.slice_channels = std::min(round_up<int>(traits.value_channels, 64), 128);
    // Tiles of 20 to 40 KB spread the cost of a step and leave room for several blocks.
    tile_.keys = 128;
    while (tile_.keys > 16 && tile_.keys * key_bytes() > (tile_.keys == 128 ? 24 << 10 : 40 << 10)) tile_.keys /= 2;
    stages_ = 2;
    while (tile_.keys > 16 && !fits(1, 16)) tile_.keys /= 2;
    tile_.keys = knobs.choose("ring_keys", tile_.keys, 16, 256, 16);
    knobs.require((tile_.keys & (tile_.keys - 1)) == 0, "ring_keys is not a power of two");

    stages_ = 3;
    resident_ = traits.value_channels <= 192 && fits(3, 8) ? 3 : 2;
    if (!fits(resident_, 8)) stages_ = 2;
    if (!fits(resident_, 8)) resident_ = 1;
    resident_ = knobs.choose("resident_blocks", resident_, 1, 6);
    stages_ = knobs.choose("ring_stages", stages_, 2, 7);
    unit_tiles_ = knobs.choose("unit_tiles", tile_.keys * key_bytes() > 24 << 10 ? 1 : 2, 0, 16);
    knobs.require(fits(1, 16), "its tiles exceed shared memory");
  }

  std::vector<KernelSource> sources() const override {
    KernelSource decode = forward_source("attention_decode", "ops/attention/decode_kernel.cuh", traits_, tile_);
    rope_ops::add_rope_config(decode, traits_.rope)
        .constant("kStages", stages_)
        .constant("kStrips", divide_up(tile_.keys, 16 * kDecodeWarps))
        .constant("kResidentBlocks", resident_)
        .constant("kUnitTiles", unit_tiles_)
        .constant("kQueryOffset", query_offset())
        .constant("kAppends", traits_.appends)
        .constant("kBatchInvariant", traits_.batch_invariant);
    return {decode, row_source("attention_decode_merge", "ops/attention/decode_merge_kernel.cuh", traits_)};
  }

  std::size_t workspace_size(const Operation& operation) const override {
    const Grid grid = grid_for(as_problem(operation));
    return grid.slots *
           (sizeof(device::Segment) + sizeof(float) * grid.rows * device::part_row_floats(traits_.value_channels));
  }

  void launch(const Operation& operation, std::span<const Kernel> kernels, void* workspace,
              cuda::Stream stream) const override {
    const Problem& problem = as_problem(operation);
    const Grid grid = grid_for(problem);
    auto* slots = grid.slots > 0 ? static_cast<device::Segment*>(workspace) : nullptr;
    device::DecodeArguments arguments{.forward = forward_arguments(problem, gpu_, nullptr),
                                      .lengths = batch_lengths(problem),
                                      .key_heads = static_cast<int>(problem.k.size(2)),
                                      .pass_rows = grid.rows,
                                      .team_blocks = grid.team,
                                      .slots = slots,
                                      .parts = reinterpret_cast<float*>(slots + grid.slots)};
    arguments.queries = problem.steps ? problem.steps->queries : device::TokenRows{arguments.forward.q};
    if (problem.steps) arguments.tokens = problem.steps->keys_and_values;
    kernels[0].launch({grid.blocks, kDecodeThreads, shared_bytes(grid.rows)}, arguments, stream);
    if (grid.slots > 0) kernels[1].launch({grid.slots, kDecodeThreads}, arguments, stream);
  }

 private:
  struct Grid {
    int rows;  ///< The most in a unit.
    int team, blocks, slots;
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
    const int tiles = std::max(divide_up(problem.keys.capacity, tile_.keys), 1);
    const double entry_cost = static_cast<double>(divide_up(rows, pass_rows) * key_heads) * (tiles + unit_tiles_);
    int resident = resident_;
    while (resident > 1 && !fits(resident, static_cast<int>(pass_rows))) --resident;

    const double team =
        traits_.batch_invariant
            ? std::min<double>(kInvariantTeam, entry_cost / device::kLeastInvariantShare + 1)
            : std::min<double>(resident * gpu_.multiprocessors, entry_cost * static_cast<double>(entries));
    const std::int64_t blocks = static_cast<int>(team) * (traits_.batch_invariant ? entries : 1);
    if (blocks >= 1 << 30)
      reject("{}: the batch is {} sequences; expected at most {} with batch_invariant", problem.family().name,
             problem.batch, (1 << 30) / kInvariantTeam - 3);
    return {static_cast<int>(pass_rows), static_cast<int>(team), static_cast<int>(blocks),
            tiles > 1 ? 2 * static_cast<int>(blocks) : 0};
  }

  /// Of one key and its value, in a tile.
  int key_bytes() const {
    const int bits = device::code_bits(static_cast<int>(traits_.format));
    const auto row = [&](int channels) { return round_up(channels * bits / 8, 32) + 16 + (bits < 16 ? 4 : 0); };
    return row(traits_.key_channels) + (traits_.values_in_keys ? 0 : row(traits_.value_channels));
  }

  int query_offset() const {
    const int results = kDecodeWarps * 8 * (tile_.slice_channels + 6) * 4;
    return stages_ * std::max(tile_.keys * key_bytes(), results) + 896;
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
  int stages_ = 0, resident_ = 0, unit_tiles_ = 0;
};

class DecodeEngine final : public Engine {
 public:
  std::string_view name() const override { return "decode"; }
  bool suits(int size_class) const override { return size_class == kShort; }

  std::optional<std::string> objection(const Operation& operation, const GpuInfo& gpu) const override {
    const Traits& traits = as_problem(operation).traits;
    if (gpu.architecture < 80) return "needs Ampere or later";
    if (size_of(traits.element) != 2) return "needs float16 or bfloat16";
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
