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
  HopperLauncher(const Problem& problem, const GpuInfo& gpu, const HopperShape& usual, Knobs& knobs)
      : ProductLauncher(problem, gpu, usual.widens ? Tier::hopper_widening : Tier::hopper) {
    shape_.rows = knobs.choose("rows", usual.rows, 64, 256, 64);
    shape_.columns = knobs.choose("columns", usual.columns, 32, 256, 32);
    shape_.sharing = static_cast<Sharing>(knobs.choose("sharing", usual.sharing, kSharesNothing, kSharesA));
    if (const char* flaw = flaw_of(shape_, traits(), sides())) knobs.require(false, flaw);
    tile_ = {shape_.rows * (shape_.sharing == kSharesB ? 2 : 1),
             shape_.columns / sides() * (shape_.sharing == kSharesA ? 2 : 1), 128 / size_of(traits().a.type),
             gpu.multiprocessors / blocks()};
    choose_schedule(knobs, usual.split);
    if (staging_.leaves_codes())
      code_stages_ = knobs.choose("code_stages", std::clamp(40960 / code_slot_bytes(), 2, 8), 2, 16);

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

  int producer_warps() const { return widening_warps(shape_, traits()); }

  int code_slot_bytes() const {
    const FactorTraits& b = traits().b;
    if (!staging_.leaves_codes()) return 32;
    const int words = (b.scaled ? (b.bits() == 4 && b.depth_to_scale == 16 ? 2 : 1) : 0) + (b.has_zeros ? 1 : 0);
    return round_up(shape_.columns * b.bits() / 2, 32 * producer_warps()) * (16 + 4 * words) + 48;
  }

  int shared_bytes() const {
    const int scale_columns = std::gcd<int>(traits().b.rows_to_scale, shape_.columns / sides());
    const int scales = (traits().a.scaled ? shape_.rows : 2) +
                       (traits().b.scaled && !staging_.leaves_codes() ? shape_.columns / scale_columns : 2);
    const int stage = (shape_.rows + shape_.columns) * 128 + 4 * scales + 16;
    return round_up(stages_ * stage + code_stages_ * code_slot_bytes() + warps() * slots_.count * slots_.bytes, 1024);
  }

  KernelSource product_source() const override {
    const bool threads_copy = traits().a.indexed || traits().grouping == device::kGroupedDepth;
    const int registers = producer_warps() == 8                  ? 128
                          : staging_.leaves_codes()              ? 120
                          : threads_copy && !staging_.promotes() ? 72
                                                                 : 40;
    return source_with("matmul_hopper", "ops/matmul/hopper_kernel.cuh", slots_, splits_ != 1)
        .constant("kTileRows", shape_.rows)
        .constant("kTileColumns", shape_.columns)
        .constant("kSharesA", shape_.sharing == kSharesA)
        .constant("kSharesB", shape_.sharing == kSharesB)
        .constant("kStages", stages_)
        .constant("kCodeStages", code_stages_)

        .constant("kProducerWarps", producer_warps())
        .constant("kProducerRegisters", registers)
        .constant("kConsumerRegisters", producer_warps() == 8 ? 504 - 2 * registers : (504 - registers) / 16 * 8)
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
    const auto last_map = [&](const Tensor& matrices, const FactorTraits& own, int rest) {
      return rest != 0 && own.major == device::kDepthMajor ? factor_map(matrices, own, rest, false)
                                                           : device::TensorMap{};
    };
    arguments.last_rows_map = last_map(problem.a.data, traits().a, problem.arguments.rows % shape_.rows);
    for (int side = 0; side < sides() && !staging_.leaves_codes(); ++side) {
      const int columns = shape_.columns / sides();
      arguments.b_maps[side] = factor_map(problem.b[side].data, traits().b, columns, shape_.sharing == kSharesB);
      arguments.last_columns_maps[side] =
          last_map(problem.b[side].data, traits().b, problem.arguments.columns % columns);
    }
    for (int i = 0; i < std::ssize(epilogue_->outputs) && splits_ == 1; ++i) {
      if ((traits().aligned_outputs >> i & 1) != 0 && epilogue_->outputs[i].folding == device::kNotFolded)
        arguments.output_maps[i] = make_tensor_map(problem.output(i), {1, 1, 16, slots_.chunk_columns});
    }
    kernel.launch(
        {std::min(tiles, tile_.at_once) * blocks(), 32 * (warps() + producer_warps()), shared_bytes(), blocks()},
        arguments, stream);
  }

  HopperShape shape_;
  Slots slots_{};
  int stages_ = 0, code_stages_ = 1;
};

class HopperEngine final : public Engine {
 public:
  std::string_view name() const override { return "hopper"; }
  bool suits(int size_class) const override { return engine_of(size_class) == EngineName::kHopper; }

  std::optional<std::string> objection(const Operation& operation, const GpuInfo& gpu) const override {
    const char* reason = hopper_objection(as_problem(operation).traits, gpu);
    return reason == nullptr ? std::nullopt : std::optional<std::string>(reason);
  }

  std::unique_ptr<Launcher> configure(const Operation& operation, const GpuInfo& gpu, Knobs& knobs) const override {
    const Problem& problem = as_problem(operation);
    HopperShape usual = choose_hopper(problem, gpu).shape;
    if (Staging(problem.traits, Tier::hopper_widening, gpu.architecture).leaves_codes())
      usual.widens = knobs.choose("widens", usual.widens ? 1 : 0, 0, 1) != 0;
    return std::make_unique<HopperLauncher>(problem, gpu, usual, knobs);
  }

  std::vector<Config> alternatives(const Operation& operation, const GpuInfo& gpu,
                                   std::span<const Knob> /*usual*/) const override {
    std::vector<Config> configs;
    for (const HopperShape& shape : plausible_hopper_shapes(as_problem(operation), gpu)) {
      configs.push_back({{"rows", shape.rows},
                         {"columns", shape.columns},
                         {"sharing", shape.sharing},
                         {"splits", shape.split ? 0 : 1}});
      if (Staging(as_problem(operation).traits, Tier::hopper_widening, gpu.architecture).leaves_codes())
        configs.back()["widens"] = shape.widens ? 1 : 0;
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
