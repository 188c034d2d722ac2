#include <algorithm>
#include <numeric>

#include "core/arithmetic.hpp"
#include "ops/matmul/choice.hpp"
#include "ops/matmul/launcher.hpp"
#include "runtime/tensor_map.hpp"

namespace warploom::matmul_ops {
namespace {

class HopperLauncher final : public ProductLauncher {
 public:
  HopperLauncher(const Problem& problem, const GpuInfo& gpu, Knobs& knobs)
      : ProductLauncher(problem, gpu, Tier::hopper) {
    const HopperShape usual = choose_hopper(problem, gpu).shape;
    shape_.rows = knobs.choose("rows", usual.rows, 64, 256, 64);
    shape_.columns = knobs.choose("columns", usual.columns, 32, 256, 32);
    shape_.sharing = static_cast<Sharing>(knobs.choose("sharing", usual.sharing, kSharesNothing, kSharesA));
    if (const char* flaw = flaw_of(shape_, traits(), sides())) knobs.require(false, flaw);
    tile_ = {shape_.rows * (shape_.sharing == kSharesB ? 2 : 1),
             shape_.columns / sides() * (shape_.sharing == kSharesA ? 2 : 1), 128 / size_of(traits().a.type),
             gpu.multiprocessors / blocks()};
    choose_schedule(knobs, usual.split);

    // Whatever the ring leaves goes to the slots, up to a whole tile, so that no store has to be waited for.
    slots_ = slots_for(shape_.columns / sides());
    slots_.bulk = true;
    const int chunks = shape_.rows / 16 / warps() * shape_.columns / sides() / slots_.chunk_columns *
                       static_cast<int>(epilogue_->outputs.size());
    slots_.count = std::min(chunks, 2);
    stages_ = kMostStages;
    while (stages_ > 2 && shared_bytes() > gpu.shared_bytes_per_block) --stages_;
    stages_ = knobs.choose("stages", stages_, 2, kMostStages);
    for (slots_.count = chunks; slots_.count > 1 && shared_bytes() > gpu.shared_bytes_per_block;) --slots_.count;
    knobs.require(shared_bytes() <= gpu.shared_bytes_per_block, "it needs too much shared memory");
  }

 private:
  static constexpr int kMostStages = 16;

  int blocks() const { return shape_.sharing == kSharesNothing ? 1 : 2; }
  int warps() const { return shape_.rows == 64 ? 4 : 8; }

  int shared_bytes() const {
    const int scale_columns = std::gcd<int>(traits().b.rows_to_scale, shape_.columns / sides());
    const int scales = (traits().a.scaled ? shape_.rows : 0) + (traits().b.scaled ? shape_.columns / scale_columns : 0);
    return round_up(
        stages_ * ((shape_.rows + shape_.columns) * 128 + 4 * scales + 16) + warps() * slots_.count * slots_.bytes + 16,
        1024);
  }

  KernelSource product_source() const override {
    const bool has_loaders =
        traits().a.indexed || traits().grouping != device::kUngrouped || traits().a.scaled || traits().b.scaled;
    return source_with("matmul_hopper", "ops/matmul/hopper_kernel.cuh", slots_, splits_ != 1)
        .constant("kTileRows", shape_.rows)
        .constant("kTileColumns", shape_.columns)
        .constant("kSharesA", shape_.sharing == kSharesA)
        .constant("kSharesB", shape_.sharing == kSharesB)
        .constant("kStages", stages_)
        .constant("kProducerRegisters", !has_loaders          ? 40
                                        : staging_.promotes() ? 40
                                                              : 72)
        .constant("kSharedBytes", shared_bytes());
  }

  device::TensorMap factor_map(const Tensor& matrices, const FactorTraits& own, int lines, bool shared) const {
    if (own.indexed || matrices.element_count() == 0) return {};
    const int sharers = shared ? 2 : 1;
    return own.major == device::kDepthMajor
               ? make_tensor_map(matrices, {1, 1, lines / sharers, tile_.depth}, traits().tf32)
               : make_tensor_map(matrices.transpose(2, 3), {1, 1, tile_.depth / sharers, 64});
  }

  void launch_product(const Problem& problem, int tiles, const Kernel& kernel, cuda::Stream stream) const override {
    device::HopperProductArguments arguments{
        .a_map = factor_map(problem.a.data, traits().a, shape_.rows, shape_.sharing == kSharesA),
        .product = problem.arguments};
    for (int side = 0; side < sides(); ++side)
      arguments.b_maps[side] =
          factor_map(problem.b[side].data, traits().b, shape_.columns / sides(), shape_.sharing == kSharesB);
    for (int i = 0; i < std::ssize(epilogue_->outputs) && splits_ == 1; ++i) {
      if ((traits().aligned_outputs >> i & 1) != 0 && epilogue_->outputs[i].folding == device::kNotFolded)
        arguments.output_maps[i] = make_tensor_map(problem.output(i), {1, 1, 16, slots_.chunk_columns});
    }
    kernel.launch({std::min(tiles, tile_.at_once) * blocks(), 32 * warps() + 128, shared_bytes(), blocks()}, arguments,
                  stream);
  }

  HopperShape shape_;
  Slots slots_{};
  int stages_ = 0;
};

class HopperEngine final : public Engine {
 public:
  std::string_view name() const override { return "hopper"; }
  bool suits(int size_class) const override { return Choice::engine_of(size_class) == Choice::kHopper; }

  std::optional<std::string> objection(const Operation& operation, const GpuInfo& gpu) const override {
    const char* reason = hopper_objection(as_problem(operation).traits, gpu);
    return reason == nullptr ? std::nullopt : std::optional<std::string>(reason);
  }

  std::unique_ptr<Launcher> configure(const Operation& operation, const GpuInfo& gpu, Knobs& knobs) const override {
    return std::make_unique<HopperLauncher>(as_problem(operation), gpu, knobs);
  }

  std::vector<Config> alternatives(const Operation& operation, const GpuInfo& gpu,
                                   std::span<const Knob> /*usual*/) const override {
    std::vector<Config> configs;
    for (const HopperShape& shape : plausible_hopper_shapes(as_problem(operation), gpu)) {
      configs.push_back({{"rows", shape.rows},
                         {"columns", shape.columns},
                         {"sharing", shape.sharing},
                         {"splits", shape.split ? 0 : 1}});
    }
    return configs;
  }
};

}  // namespace

const Engine& hopper_engine() {
  static const HopperEngine engine;
  return engine;
}

}  // namespace warploom::matmul_ops
