#include "core/arithmetic.hpp"
#include "ops/attention/backward/launcher.hpp"
#include "ops/attention/score_rule.hpp"
#include "runtime/tensor_map.hpp"

namespace warploom::attention_ops {
namespace {

constexpr int kRows = 128, kWidest = 256;

class HopperBackwardLauncher final : public BackwardLauncher {
 public:
  HopperBackwardLauncher(const BackwardTraits& traits, bool is_long, const GpuInfo& gpu, Knobs& knobs)
      : BackwardLauncher(traits, gpu) {
    const bool may_sum = !traits.deterministic && traits.targets == 0 && traits.forward.key_channels <= 128 &&
                         traits.forward.value_channels <= 128;
    choose_passes(kWidest, may_sum && knobs.choose("one_pass", is_long ? 1 : 0, 0, 1) != 0);
    if (traits.has_groups) heads_per_tile_ = knobs.choose("heads_per_tile", 0, 0, 64);
    for (Pass& pass : passes_) {
      const std::string name = !pass.tile.transposed ? "q_" : pass.makes_first ? "k_" : "v_";
      Rings& rings = rings_.emplace_back();
      const auto fits = [&] { return shared_bytes(pass, rings) <= gpu.shared_bytes_per_block; };
      pass.tile.rows = kRows;
      pass.tile.keys = 128;
      pass.tile.staged = static_cast<device::Staged>(traits.forward.stageable);
      if (spare_registers(pass) < 0 || !fits() || (pass.sums_queries && traits.forward.key_channels > 64))
        pass.tile.keys = 64;
      if (!fits()) pass.tile.staged = device::kStagedNothing;
      pass.tile.keys = knobs.choose(name + "block", pass.tile.keys, 64, 128, 64);
      knobs.require(!pass.sums_queries || pass.tile.keys == 64 || traits.forward.key_channels <= 64,
                    "its sums exceed the registers");
      const auto grow = [&](int& stages) {
        ++stages;
        stages -= fits() ? 0 : 1;
      };
      grow(rings.second), grow(rings.owned), grow(rings.first), grow(rings.second);
      rings.first = knobs.choose(name + "stages", rings.first, 2, 4);
      rings.second = knobs.choose(name + "second_stages", rings.second, 1, 4);
      rings.owned = knobs.choose(name + "owned_stages", rings.owned, 1, 2);
      knobs.require(fits(), "its tiles exceed shared memory");
    }
  }

 private:
  struct Rings {
    int first = 2, second = 1, owned = 1;
  };

  /// What a thread has left after its gradients, a block of scores with their bias and masks, and bookkeeping.
  int spare_registers(const Pass& pass) const {
    const Traits& traits = traits_.forward;
    const int sums =
        ((pass.makes_first ? pass.first_depth(traits) : 0) + (pass.makes_second ? pass.second_depth(traits) : 0)) / 2;
    const int masks = (traits.has_mask ? 1 : 0) + (traits.dropout == device::kGiven ? 1 : 0);
    const int bytes = (pass.makes_first ? 8 : 6) + (traits.has_bias ? size_of(traits.bias_type) : 0) + 2 * masks;
    const bool is_plain =
        leaves_factor_out(traits) && !traits.has_softcap && !traits.mask_mod && traits.dropout == device::kNoDropout;
    return 240 - sums - pass.tile.keys * bytes / 8 - (is_plain ? 40 : 56);
  }

  int shared_bytes(const Pass& pass, const Rings& rings) const {
    const auto row = [&](int depth, bool is_summed) {
      return round_up(depth, 64) * (!traits_.multiplies_codes ? 2 : is_summed ? 3 : 1);
    };
    const auto first = [&](bool is_summed) { return row(pass.first_depth(traits_.forward), is_summed); };
    const auto second = [&](bool is_summed) { return row(pass.second_depth(traits_.forward), is_summed); };
    const int statistics =
        pass.tile.transposed ? rings.first * pass.tile.keys * (leaves_factor_out(traits_.forward) ? 8 : 12) : 0;
    return rings.owned * kRows * (first(pass.sums_queries) + (pass.makes_first ? second(false) : 0)) +
           pass.tile.keys * (rings.first * first(true) + rings.second * second(pass.makes_second)) +
           (pass.sums_queries ? 4 * kRows * pass.tile.keys + 32768 : 0) + rings.first * pass.tile.staged_bytes() +
           round_up(statistics + 640, 1024);
  }

  KernelSource source_of(std::size_t pass) const override {
    const Rings& rings = rings_[pass];
    KernelSource source =
        pass_source("attention_backward_hopper", "ops/attention/backward/hopper_kernel.cuh", passes_[pass]);
    if (traits_.multiplies_codes) source.include("device/ptx/wgmma_shared.cuh");
    return source.type("Code", traits_.multiplies_codes ? traits_.code_type : u8)
        .type("SeedCode", traits_.multiplies_codes ? traits_.seed_type : u8)
        .constant("kStages", rings.first)
        .constant("kSecondStages", rings.second)
        .constant("kOwnedStages", rings.owned)
        .constant("kHasSpareRegisters", spare_registers(passes_[pass]) >= 8 && passes_[pass].tile.keys == 64)
        .constant("kSharedBytes", shared_bytes(passes_[pass], rings));
  }

  void launch_pass(std::size_t number, const BackwardProblem& problem, const device::PassArguments& arguments,
                   std::int64_t tiles, const Kernel& kernel, cuda::Stream stream) const override {
    const Pass& pass = passes_[number];
    const Problem& p = problem.forward;
    const bool owns_keys = pass.tile.transposed;
    const std::array inputs{&p.q, &p.k, &p.v, &problem.seed};
    const auto map = [&](int which, int rows) {
      device::TileMaps maps{make_tensor_map(inputs[which]->transpose(1, 2), {1, 1, rows, 64})};
      if (traits_.multiplies_codes) {
        const Tensor& codes = problem.codes[which].codes;
        maps.codes = make_tensor_map(codes.transpose(1, 2), {1, 1, rows, codes.size(3) <= 64 ? 64 : 128});
      }
      return maps;
    };
    const device::HopperPassArguments all{
        .owned_maps = {map(owns_keys ? 1 : 0, kRows), map(owns_keys ? 2 : 3, kRows)},
        .streamed_maps = {map(owns_keys ? 0 : 1, pass.tile.keys), map(owns_keys ? 3 : 2, pass.tile.keys)},
        .staged = staged_scores(p, pass.tile),
        .pass = arguments,
        .owned_batched = (owns_keys ? p.keys : p.queries).packed ? 0 : 1,
        .streamed_batched = (owns_keys ? p.queries : p.keys).packed ? 0 : 1};
    kernel.launch({static_cast<int>(std::min<std::int64_t>(tiles, gpu_.multiprocessors)), 3 * kRows,
                   shared_bytes(pass, rings_[number])},
                  all, stream);
  }

  std::vector<Rings> rings_;
};

class HopperBackwardEngine final : public Engine {
 public:
  std::string_view name() const override { return "hopper"; }

  std::optional<std::string> objection(const Operation& operation, const GpuInfo& gpu) const override {
    const BackwardTraits traits = restaged(as_backward(operation).traits, false);
    if (gpu.architecture != 90) return "needs a Hopper GPU";
    if (size_of(traits.forward.element) != 2) return "needs float16 or bfloat16";
    if (std::max(traits.forward.key_channels, traits.forward.value_channels) > kWidest)
      return "takes head sizes up to 256";
    if (!traits.mappable_inputs)
      return "needs queries, keys, contiguous channels, and addresses and strides in whole 16 bytes";
    return std::nullopt;
  }

  std::unique_ptr<Launcher> configure(const Operation& operation, const GpuInfo& gpu, Knobs& knobs) const override {
    const BackwardTraits& traits = as_backward(operation).traits;
    const bool codes =
        traits.mappable_codes && std::max(traits.forward.key_channels, traits.forward.value_channels) <= 128;
    auto passes = std::make_unique<HopperBackwardLauncher>(restaged(traits, codes), operation.size_class(gpu) == kLong,
                                                           gpu, knobs);
    return with_restaging(std::move(passes), traits, codes);
  }
};

}  // namespace

const Engine& hopper_backward_engine() {
  static const HopperBackwardEngine engine;
  return engine;
}

}  // namespace warploom::attention_ops
