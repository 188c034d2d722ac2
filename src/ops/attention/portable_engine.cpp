#include "core/arithmetic.hpp"
#include "ops/attention/block_mask.hpp"
#include "ops/attention/restaging.hpp"

namespace warploom::attention_ops {
namespace {

class PortableLauncher final : public Launcher {
 public:
  PortableLauncher(const Traits& traits, GpuInfo gpu, Knobs& knobs) : traits_(traits), gpu_(std::move(gpu)) {
    const bool wide_type = traits.element == f32, has_codes = is_code(traits.element);
    tile_.slice_values(traits, wide_type || has_codes ? 128 : 256);
    // A second strip halves the traffic from shared memory, if its accumulators fit the registers. For Blackwell
    // the compiler needs a few more than there are.
    const bool roomy = size_of(traits.element) == 2 && tile_.slice_channels <= 128 && !traits.has_bias &&
                       !traits.has_mask && traits.dropout == device::kNoDropout && !traits.score_mod &&
                       !traits.mask_mod;
    strips_ = knobs.choose("strips", roomy && traits.key_channels <= 128 && gpu_.architecture < 100 ? 2 : 1, 1,
                           has_codes ? 1 : 2);
    warps_ = 4;
    tile_.keys = has_codes ? device::kScaleBlock : wide_type || strips_ * tile_.slice_channels > 192 ? 32 : 64;
    while (shared_bytes() > gpu_.shared_bytes_per_block && (tile_.keys > 16 || warps_ > 1)) {
      (tile_.keys > 16 ? tile_.keys : warps_) /= 2;
    }
    warps_ = knobs.choose("warps", warps_, 1, 8);
    tile_.keys = knobs.choose("block_keys", tile_.keys, has_codes ? 32 : 16, 128, has_codes ? 32 : 16);
    tile_.rows = 16 * strips_ * warps_;
    tile_.require_fit_to_blocks(traits, knobs);
    knobs.require(shared_bytes() <= gpu_.shared_bytes_per_block, "its tiles exceed shared memory");
  }

  std::vector<KernelSource> sources() const override {
    std::vector sources{forward_source("attention_portable", "ops/attention/portable_kernel.cuh", traits_, tile_)
                            .constant("kWarps", warps_)
                            .constant("kStrips", strips_)
                            .constant("kAlignedQueries", traits_.aligned_queries)
                            .constant("kSharedBytes", shared_bytes())};
    if (traits_.ragged) sources.push_back(queue_source(traits_));
    DerivedBlocks::add_source(sources, traits_);
    return sources;
  }

  std::size_t workspace_size(const Operation& operation) const override {
    const Problem& problem = as_problem(operation);
    return DerivedBlocks(problem).bytes() + (traits_.ragged ? queue_bytes(problem, tile_) : 0);
  }

  void launch(const Operation& operation, std::span<const Kernel> kernels, void* workspace,
              cuda::Stream stream) const override {
    const Problem& problem = as_problem(operation);
    const DerivedBlocks blocks(problem);
    device::ForwardArguments arguments =
        forward_arguments(problem, gpu_, static_cast<std::byte*>(workspace) + blocks.bytes());
    arguments.block_mask = blocks.prepare(kernels, workspace, stream);
    if (traits_.ragged) prepare_queue(kernels[1], problem, tile_, arguments.queue, stream);
    const LaunchShape shape{static_cast<int>(tile_count(problem, tile_)), 32 * warps_, shared_bytes()};
    kernels[0].launch(shape, arguments, stream);
  }

 private:
  int shared_bytes() const {
    const auto row_bytes = [&](int channels) {
      return round_up(round_up(channels, 16) * size_of(traits_.element), 32);
    };
    return (16 * strips_ * warps_ + tile_.keys) * row_bytes(traits_.key_channels) +
           tile_.keys * (row_bytes(tile_.slice_channels) + (traits_.element == f32 ? 16 : 0));
  }

  Traits traits_;
  GpuInfo gpu_;
  TileShape tile_;
  int warps_ = 0, strips_ = 0;
};

class PortableEngine final : public Engine {
 public:
  std::string_view name() const override { return "portable"; }

  std::optional<std::string> objection(const Operation& operation, const GpuInfo& /*gpu*/) const override {
    if (as_problem(operation).traits.element == f64) return "float64 runs only on the CPU";
    return std::nullopt;
  }

  std::unique_ptr<Launcher> configure(const Operation& operation, const GpuInfo& gpu, Knobs& knobs) const override {
    const Traits& traits = as_problem(operation).traits;
    const bool takes_codes = traits.scaling == device::kByHead && (!traits.interleaved || traits.aligned) &&
                             traits.key_channels <= 256 && (traits.element == i8 || gpu.architecture >= 89);
    const ForwardSteps steps{.widens = is_code(traits.element) && !takes_codes};
    return steps.before(std::make_unique<PortableLauncher>(steps.after(traits), gpu, knobs), traits);
  }
};

}  // namespace

const Engine& portable_engine() {
  static const PortableEngine engine;
  return engine;
}

}  // namespace warploom::attention_ops
