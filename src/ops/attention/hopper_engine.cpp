#include <algorithm>
#include <numeric>

#include "core/arithmetic.hpp"
#include "ops/attention/block_mask.hpp"
#include "ops/attention/restaging.hpp"
#include "ops/attention/short_tiles.hpp"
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

/// The shortest line of a swizzled tile that holds a row.
int line_bytes(int row_bytes) { return row_bytes <= 64 ? 64 : 128; }

device::KeyLoad key_load_for(const Traits& traits) {
  if (!traits.paged()) return device::kLoadTensor;
  // A box has to cover the eight rows over which the swizzle repeats.
  return traits.format == CacheFormat::plain && traits.page_size % 8 == 0 ? device::kLoadPages : device::kLoadByThreads;
}

class HopperLauncher final : public Launcher {
 public:
  HopperLauncher(const Traits& traits, const ShortTiles& usual, GpuInfo gpu, Knobs& knobs)
      : traits_(traits), gpu_(std::move(gpu)), key_load_(key_load_for(traits)) {
    tile_.slice_values(traits, 256);
    // Codes take wide values in two equal pieces.
    if (has_codes() && tile_.slice_channels > 128) tile_.slice_channels = round_up(tile_.slice_channels, 64);
    const bool narrow = traits.key_channels <= 64 && traits.value_channels <= 64 && !traits.has_bias &&
                        !traits.follows_blocks() && traits.dropout != device::kGiven &&
                        key_load_ != device::kLoadByThreads;
    warpgroups_ = knobs.choose("warpgroups", usual.warpgroups != 0 ? usual.warpgroups : narrow ? 3 : 2, 1, 4);
    tile_.rows = 64 * warpgroups_;
    tile_.staged = static_cast<device::Staged>(traits.key_channels <= 256 ? traits.stageable : 0);
    tile_.keys = 64;
    resident_ = warpgroups_ == usual.warpgroups ? usual.resident_blocks : 1;
    while (resident_ > 1 && (shared_bytes() > room() || spare_registers() < 0)) --resident_;
    resident_ = knobs.choose("resident_blocks", resident_, 1, 8 / (warpgroups_ + 1));
    const int may_overlap = !has_codes() || tile_.slice_channels <= 128 ? 1 : 0;
    overlaps_ = knobs.choose("overlaps", has_codes() && warpgroups_ > 2 ? 0 : may_overlap, 0, may_overlap) != 0;

    tile_.keys = usual.keys;
    const int fewest_keys = has_codes() ? 64 : 16;
    while (tile_.keys > fewest_keys && (shared_bytes() > room() || spare_registers() < 0))
      tile_.keys -= traits.follows_blocks() || has_codes() ? tile_.keys / 2 : 16;
    tile_.keys = knobs.choose("block_keys", tile_.keys, fewest_keys, has_codes() ? 128 : 256, fewest_keys);
    // A third stage hides a miss in L2, and the producer's pause between tiles.
    stages_ = 3;
    stages_ = knobs.choose("stages", shared_bytes() <= room() ? 3 : 2, 2, 6);
    query_stages_ = 2;
    query_stages_ =
        knobs.choose("query_stages", (has_codes() || usual.warpgroups != 0) && shared_bytes() <= room() ? 2 : 1, 1, 5);
    const int may_hold = has_codes() ? 0 : 1;
    query_in_registers_ = knobs.choose("query_in_registers",
                                       spare_registers() >= traits.key_channels / 4 ? may_hold : 0, 0, may_hold) != 0;
    schedule_ = static_cast<Schedule>(knobs.choose("schedule", kAutomatic, kAutomatic, kPaired));
    knobs.require(shared_bytes() <= room(), "its tiles exceed shared memory");
    tile_.require_fit_to_blocks(traits, knobs);
    knobs.require(!traits.follows_blocks() || schedule_ != kPaired, "with a mask, tiles cannot share their loads");
    knobs.require(spare_registers() >= -16, "its accumulators exceed the registers");
    // The assembler holds each instruction to the registers that the block was launched with.
    knobs.require(std::max(tile_.keys, tile_.slice_channels) / 2 + 32 <= launch_registers(),
                  "its products exceed the registers");
    knobs.require(!traits.ragged || schedule_ == kAutomatic || schedule_ == kQueued,
                  "lengths on the device need the queue");
  }

  std::vector<KernelSource> sources() const override {
    std::vector sources{forward_source("attention_hopper", "ops/attention/hopper_kernel.cuh", traits_, tile_)
                            .constant("kWarpgroups", warpgroups_)
                            .constant("kStages", stages_)
                            .constant("kResidentBlocks", resident_)
                            .constant("kOverlaps", overlaps_)
                            .constant("kQueryStages", query_stages_)
                            .constant("kKeyLine", key_line())
                            .constant("kValueLine", value_line())
                            .constant("kKeyLoad", key_load_)
                            .constant("kQueryInRegisters", query_in_registers_)
                            .constant("kProducerRegisters", registers().producer)
                            .constant("kConsumerRegisters", registers().consumer)
                            .constant("kSharedBytes", shared_bytes()),
                        queue_source(traits_)};
    if (has_codes()) sources[0].include("device/ptx/wgmma_bytes.cuh");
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
    const auto map = [&](const Tensor& tensor, int rows, int line) {
      return make_tensor_map((traits_.interleaved ? runs_of(tensor) : tensor).transpose(1, 2),
                             {1, 1, rows, line / size_of(traits_.element)});
    };
    const auto key_map = [&](const Tensor& tensor, int line) {
      return key_load_ == device::kLoadByThreads ? device::TensorMap{}
                                                 : map(tensor, std::gcd(traits_.page_size, tile_.keys) / sharers, line);
    };
    const DerivedBlocks blocks(problem);
    void* queue = schedule == kQueued ? static_cast<std::byte*>(workspace) + blocks.bytes() : nullptr;
    device::HopperArguments arguments{.q_map = map(problem.q, 64, key_line()),
                                      .k_map = key_map(problem.k, key_line()),
                                      .v_map = key_map(problem.v, value_line()),
                                      .staged = staged_scores(problem, tile_),
                                      .forward = forward_arguments(problem, gpu_, queue),
                                      .q_batched = problem.queries.packed ? 0 : 1,
                                      .kv_batched = problem.keys.packed ? 0 : 1};
    arguments.forward.block_mask = blocks.prepare(kernels, workspace, stream);
    if (schedule == kQueued) prepare_queue(kernels[1], problem, tile_, queue, stream);
    const auto workers = std::min<std::int64_t>(tiles(problem, sharers), at_once() / sharers);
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
    const std::int64_t rounds = divide_up(tiles(problem, 1), at_once());
    if (traits_.has_left_window || traits_.has_right_window || traits_.follows_blocks())
      return rounds > 2 ? kQueued : kFixed;
    return resident_ == 1 && rounds > 1 && divide_up(tiles(problem, 2), at_once() / 2) == rounds ? kPaired : kFixed;
  }

  bool has_codes() const { return is_code(traits_.element); }
  int room() const { return (gpu_.shared_bytes_per_block + 1024) / resident_ - 1024; }
  int at_once() const { return gpu_.multiprocessors * resident_; }

  int line_for(int channels) const {
    return traits_.interleaved ? device::kInterleavedRun
           : traits_.paged()   ? 128
                               : line_bytes(channels * size_of(traits_.element));
  }
  int key_line() const { return line_for(traits_.key_channels); }
  int value_line() const { return line_for(tile_.slice_channels); }

  int launch_registers() const { return std::min(512 / ((warpgroups_ + 1) * resident_) / 8 * 8, 248); }

  /// The consumers get all that the producer can spare of what the block was launched with.
  RegisterSplit registers() const {
    const int total = launch_registers() * (warpgroups_ + 1);
    const bool is_busy = key_load_ == device::kLoadPages || traits_.follows_blocks() || has_codes();
    const int least = key_load_ == device::kLoadByThreads ? (warpgroups_ <= 2 ? 72 : 56) : is_busy ? 32 : 24;
    const int consumer = std::min((total - least) / warpgroups_ / 8 * 8, 256);
    return {total - warpgroups_ * consumer, consumer};
  }

  int shared_bytes() const {
    const int key_row = round_up(traits_.key_channels * size_of(traits_.element), key_line()),
              value_row = round_up(tile_.slice_channels * size_of(traits_.element), value_line()) +
                          (has_codes() ? tile_.slice_channels : 0);
    return query_stages_ * tile_.rows * key_row +
           stages_ * (tile_.keys * (key_row + value_row) + tile_.staged_bytes()) + 1024;
  }

  /// What a thread has left after the scores, the weights, the result, a block of bias and mask, and bookkeeping.
  int spare_registers() const {
    const int bias = traits_.has_bias ? tile_.keys * size_of(traits_.bias_type) / 8 + 8 : 0;
    const int masks = (traits_.has_mask ? 1 : 0) + (traits_.dropout == device::kGiven ? 1 : 0);
    const int rules = traits_.score_mod || traits_.mask_mod || traits_.dropout == device::kDrawn ? 16 : 0;
    const int mask = std::max(masks * (tile_.keys / 4 + 8), rules);
    const int weights = tile_.keys * size_of(traits_.element) / 8, scores = tile_.keys / 2;
    const int part = !has_codes() ? 0 : tile_.slice_channels / (tile_.slice_channels > 128 ? 4 : 2);
    const int block = overlaps_ ? scores + weights + part : std::max(scores, weights + part);
    return registers().consumer - block - tile_.slice_channels / 2 - bias - mask - (has_codes() ? 16 : 32);
  }

  Traits traits_;
  GpuInfo gpu_;
  device::KeyLoad key_load_;
  TileShape tile_;
  int warpgroups_ = 0, resident_ = 1, stages_ = 2, query_stages_ = 1;
  bool overlaps_ = true, query_in_registers_ = false;
  Schedule schedule_ = kAutomatic;
};

ForwardSteps steps_for(const Traits& traits) {
  const bool takes_codes =
      std::max(traits.key_channels, traits.value_channels) <= 256 && traits.mappable_queries && traits.mappable_keys;
  return {.widens = is_code(traits.element) && !(takes_codes && traits.scaling == device::kByHead),
          .quantizes = traits.quantized_type != boolean && takes_codes && traits.key_channels % 8 == 0 &&
                       traits.value_channels % 8 == 0,
          .aligns_bias = traits.unaligned_bias && traits.key_channels <= 256};
}

class HopperEngine final : public Engine {
 public:
  std::string_view name() const override { return "hopper"; }

  std::optional<std::string> objection(const Operation& operation, const GpuInfo& gpu) const override {
    const Traits traits = steps_for(as_problem(operation).traits).after(as_problem(operation).traits);
    if (gpu.architecture != 90) return "needs a Hopper GPU";
    if (size_of(traits.element) > 2) return "needs 16-bit or 8-bit inputs";
    if (!traits.mappable_queries || !traits.mappable_keys)
      return "needs keys, contiguous channels, and addresses and strides in whole 16 bytes";
    return std::nullopt;
  }

  std::unique_ptr<Launcher> configure(const Operation& operation, const GpuInfo& gpu, Knobs& knobs) const override {
    const Traits& traits = as_problem(operation).traits;
    const ForwardSteps steps = steps_for(traits);
    return steps.before(
        std::make_unique<HopperLauncher>(steps.after(traits), short_tiles_of(operation.size_class(gpu)), gpu, knobs),
        traits);
  }
};

}  // namespace

const Engine& hopper_engine() {
  static const HopperEngine engine;
  return engine;
}

}  // namespace warploom::attention_ops
