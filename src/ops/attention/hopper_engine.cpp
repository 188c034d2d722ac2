#include <algorithm>
#include <array>
#include <numeric>

#include "core/arithmetic.hpp"
#include "ops/attention/block_mask.hpp"
#include "ops/attention/forward_launch.hpp"
#include "runtime/tensor_map.hpp"

namespace warploom::attention_ops {
namespace {

/// How tiles reach blocks. This is decided at each launch, and needs no other kernel.
enum Schedule {
  kAutomatic,
  kFixed,   ///< Dealt out in order.
  kQueued,  ///< Taken from a counter, which evens out tiles of different cost but has to be reset first.
  kPaired,  ///< Dealt out to clusters of two blocks, which share each load of K and V.
};

struct RegisterSplit {
  int producer, consumer;
};

/// By the way of loading keys, and the number of computing warpgroups. Each split adds up to what the block was
/// launched with.
constexpr std::array<std::array<RegisterSplit, 5>, 3> kRegisters{{{{{}, {255, 255}, {24, 240}, {32, 160}, {32, 112}}},
                                                                  {{{}, {255, 255}, {40, 232}, {32, 160}, {32, 112}}},
                                                                  {{{}, {255, 255}, {72, 216}, {56, 152}, {64, 104}}}}};

device::KeyLoad key_load_for(const Traits& traits) {
  if (!traits.paged()) return device::kLoadTensor;
  // A box has to cover the eight rows over which the swizzle repeats.
  return traits.format == CacheFormat::plain && traits.page_size % 8 == 0 ? device::kLoadPages : device::kLoadByThreads;
}

class HopperLauncher final : public Launcher {
 public:
  HopperLauncher(const Traits& traits, GpuInfo gpu, Knobs& knobs)
      : traits_(traits), gpu_(std::move(gpu)), key_load_(key_load_for(traits)) {
    tile_.slice_values(traits, 256);
    const bool narrow = traits.key_channels <= 64 && traits.value_channels <= 64 && !traits.has_bias &&
                        !traits.follows_blocks() && traits.dropout != device::kGiven &&
                        key_load_ != device::kLoadByThreads;
    warpgroups_ = knobs.choose("warpgroups", narrow ? 3 : 2, 1, 4);
    tile_.rows = 64 * warpgroups_;
    tile_.staged = static_cast<device::Staged>(traits.key_channels <= 256 ? traits.stageable : 0);
    stages_ = 2;

    tile_.keys = 128;
    while (tile_.keys > 16 && (shared_bytes() > gpu_.shared_bytes_per_block || spare_registers() < 0))
      tile_.keys -= traits.follows_blocks() ? tile_.keys / 2 : 16;
    tile_.keys = knobs.choose("block_keys", tile_.keys, 16, 256, 16);
    // A third stage hides a miss in L2, and the producer's pause between tiles.
    stages_ = 3;
    stages_ = knobs.choose("stages", shared_bytes() <= gpu_.shared_bytes_per_block ? 3 : 2, 2, 6);
    query_in_registers_ =
        knobs.choose("query_in_registers", spare_registers() >= traits.key_channels / 4 ? 1 : 0, 0, 1) != 0;
    schedule_ = static_cast<Schedule>(knobs.choose("schedule", kAutomatic, kAutomatic, kPaired));
    knobs.require(shared_bytes() <= gpu_.shared_bytes_per_block, "its tiles exceed shared memory");
    tile_.require_fit_to_blocks(traits, knobs);
    knobs.require(!traits.follows_blocks() || schedule_ != kPaired, "with a mask, tiles cannot share their loads");
    knobs.require(spare_registers() >= -16, "its accumulators exceed the registers");
    knobs.require(!traits.ragged || schedule_ == kAutomatic || schedule_ == kQueued,
                  "lengths on the device need the queue");
  }

  std::vector<KernelSource> sources() const override {
    std::vector sources{forward_source("attention_hopper", "ops/attention/hopper_kernel.cuh", traits_, tile_)
                            .constant("kWarpgroups", warpgroups_)
                            .constant("kStages", stages_)
                            .constant("kKeyLoad", key_load_)
                            .constant("kQueryInRegisters", query_in_registers_)
                            .constant("kProducerRegisters", registers().producer)
                            .constant("kConsumerRegisters", registers().consumer)
                            .constant("kSharedBytes", shared_bytes()),
                        queue_source(traits_)};
    DerivedBlocks::add_source(sources, traits_);
    return sources;
  }

  std::size_t workspace_size(const Operation& operation) const override {
    const Problem& problem = as_problem(operation);
    return DerivedBlocks(problem).bytes() + (schedule_for(problem) == kQueued ? queue_bytes(problem, tile_) : 0);
  }

  void launch(const Operation& operation, std::span<const Kernel> kernels, void* workspace,
              cuda::Stream stream) const override {
    const Problem& problem = as_problem(operation);
    const Schedule schedule = schedule_for(problem);
    const int sharers = schedule == kPaired ? 2 : 1;
    const auto map = [](const Tensor& tensor, int rows) {
      return make_tensor_map(tensor.transpose(1, 2), {1, 1, rows, 64});
    };
    const auto key_map = [&](const Tensor& tensor) {
      return key_load_ == device::kLoadByThreads ? device::TensorMap{}
                                                 : map(tensor, std::gcd(traits_.page_size, tile_.keys) / sharers);
    };
    const DerivedBlocks blocks(problem);
    void* queue = schedule == kQueued ? static_cast<std::byte*>(workspace) + blocks.bytes() : nullptr;
    device::HopperArguments arguments{.q_map = map(problem.q, 64),
                                      .k_map = key_map(problem.k),
                                      .v_map = key_map(problem.v),
                                      .staged = staged_scores(problem, tile_),
                                      .forward = forward_arguments(problem, gpu_, queue),
                                      .q_batched = problem.queries.packed ? 0 : 1,
                                      .kv_batched = problem.keys.packed ? 0 : 1};
    arguments.forward.block_mask = blocks.prepare(kernels, workspace, stream);
    if (schedule == kQueued) prepare_queue(kernels[1], problem, tile_, queue, stream);
    const auto workers = std::min<std::int64_t>(tiles(problem, sharers), gpu_.multiprocessors / sharers);
    kernels[0].launch({static_cast<int>(workers) * sharers, 128 * (warpgroups_ + 1), shared_bytes(), sharers},
                      arguments, stream);
  }

 private:
  std::int64_t tiles(const Problem& problem, int sharers) const {
    return tile_count(problem, {tile_.rows * sharers, tile_.keys, tile_.slice_channels, tile_.slices});
  }

  Schedule schedule_for(const Problem& problem) const {
    if (schedule_ != kAutomatic) return schedule_;
    if (traits_.ragged) return kQueued;
    const std::int64_t rounds = divide_up(tiles(problem, 1), gpu_.multiprocessors);
    if (traits_.has_left_window || traits_.has_right_window || traits_.follows_blocks())
      return rounds > 2 ? kQueued : kFixed;
    return rounds > 1 && divide_up(tiles(problem, 2), gpu_.multiprocessors / 2) == rounds ? kPaired : kFixed;
  }

  /// Walking a block mask takes as many as walking a page table.
  RegisterSplit registers() const {
    return kRegisters[traits_.follows_blocks() ? device::kLoadPages : key_load_][warpgroups_];
  }

  int shared_bytes() const {
    const int key_row = round_up<int>(traits_.key_channels, 64) * 2, value_row = round_up(tile_.slice_channels, 64) * 2;
    return tile_.rows * key_row + stages_ * (tile_.keys * (key_row + value_row) + tile_.staged_bytes()) + 1024;
  }

  /// What a thread has left after the scores, the weights, the result, a block of bias and mask, and bookkeeping.
  int spare_registers() const {
    const int bias = traits_.has_bias ? tile_.keys * size_of(traits_.bias_type) / 8 + 8 : 0;
    const int masks = (traits_.has_mask ? 1 : 0) + (traits_.dropout == device::kGiven ? 1 : 0);
    const int rules = traits_.score_mod || traits_.mask_mod || traits_.dropout == device::kDrawn ? 16 : 0;
    const int mask = std::max(masks * (tile_.keys / 4 + 8), rules);
    return registers().consumer - tile_.keys * 3 / 4 - tile_.slice_channels / 2 - bias - mask - 32;
  }

  Traits traits_;
  GpuInfo gpu_;
  device::KeyLoad key_load_;
  TileShape tile_;
  int warpgroups_ = 0, stages_ = 0;
  bool query_in_registers_ = false;
  Schedule schedule_ = kAutomatic;
};

class HopperEngine final : public Engine {
 public:
  std::string_view name() const override { return "hopper"; }

  std::optional<std::string> objection(const Operation& operation, const GpuInfo& gpu) const override {
    const Traits& traits = as_problem(operation).traits;
    if (gpu.architecture != 90) return "needs a Hopper GPU";
    if (size_of(traits.element) != 2) return "needs float16 or bfloat16";
    if (!traits.mappable_queries || !traits.mappable_keys)
      return "needs keys, contiguous channels, and addresses and strides in whole 16 bytes";
    return std::nullopt;
  }

  std::unique_ptr<Launcher> configure(const Operation& operation, const GpuInfo& gpu, Knobs& knobs) const override {
    const Traits& traits = as_problem(operation).traits;
    return with_token_steps(std::make_unique<HopperLauncher>(traits, gpu, knobs), traits);
  }
};

}  // namespace

const Engine& hopper_engine() {
  static const HopperEngine engine;
  return engine;
}

}  // namespace warploom::attention_ops
