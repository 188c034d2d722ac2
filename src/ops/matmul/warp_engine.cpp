// The skinny and the portable engine, which are one kernel with different shapes.
#include <algorithm>
#include <bit>
#include <numeric>

#include "core/arithmetic.hpp"
#include "ops/matmul/choice.hpp"
#include "ops/matmul/launcher.hpp"

namespace warploom::matmul_ops {
namespace {

int choose_power_of_two(Knobs& knobs, const char* name, int preferred, int low, int high) {
  const int value = knobs.choose(name, std::clamp(preferred, low, high), low, high);
  knobs.require(std::has_single_bit<unsigned>(value), "sizes are powers of two");
  return value;
}

class WarpLauncher final : public ProductLauncher {
 public:
  WarpLauncher(const Problem& problem, const GpuInfo& gpu, bool skinny, Knobs& knobs)
      : ProductLauncher(problem, gpu, Tier::warp), skinny_(skinny) {
    const WarpShape usual = fitted(skinny ? choose_skinny(problem, gpu) : choose_portable(problem, gpu));
    rows_ = choose_power_of_two(knobs, "rows", usual.rows, 1, skinny ? 64 : 256);
    columns_ = knobs.choose("columns", usual.columns, 16 * sides(), 256, 16 * sides());
    divide_among_warps(knobs);
    capped_ = problem.device().is_gpu() && gpu.multiprocessors < gpu_info(problem.device()).multiprocessors;

    // Half of the shared memory lets the next kernel, or a second block, start beside this one.
    // A wide tile of codes gains more from long stages, which spread the loop's overhead.
    const bool is_long = skinny && widens() && columns_ >= 128;
    const int whole = gpu.shared_bytes_per_block, half = is_long ? whole : (whole - 1024) / 2;
    const int least_steps = deep_ == 1 ? 2 : 1;
    stages_ = is_long ? 2 : 3;
    steps_ = std::clamp(static_cast<int>(std::bit_floor<unsigned>((is_long ? 65536 : 16384) / (64 * columns_ * deep_))),
                        least_steps, 8);
    while (steps_ > least_steps && shared_bytes() > half) steps_ /= 2;
    steps_ = choose_power_of_two(knobs, "steps", steps_, least_steps, 8);
    const int budget = shared_bytes() <= half ? half : whole;
    for (stages_ = skinny ? 8 : 4; stages_ > 2 && shared_bytes() > budget;) --stages_;
    stages_ = knobs.choose("stages", stages_, 2, 16);
    knobs.require(shared_bytes() <= whole, "it needs too much shared memory");
    const bool is_light = traits().b.bits() == 16 || (rows_ <= 16 * down_ && sums_per_thread() <= 16 &&
                                                      traits().b.depth_to_scale == 128 && !traits().a.scaled);
    resident_ =
        2 * shared_bytes() + 1024 <= whole && !is_long && (warps() <= 4 || (sums_per_thread() <= 32 && is_light)) ? 2
                                                                                                                  : 1;
    // A narrow tile of codes is over so soon that starting under the previous kernel pays. More would crowd L2.
    const bool can_prefetch = traits().b.major == device::kDepthMajor,
               is_short = skinny && can_prefetch && columns_ <= 32;
    const int usual_prefetch = !is_short                              ? 0
                               : traits().b.bits() == 8               ? 1
                               : traits().b.bits() == 4 && rows_ <= 2 ? 4
                                                                      : 0;
    prefetch_ = knobs.choose("prefetch", usual_prefetch, 0, can_prefetch ? 64 : 0);
    tile_ = {rows_, columns_ / sides(), depth(), gpu.multiprocessors * resident_};
    choose_schedule(knobs, usual.split);
  }

 private:
  bool widens() const { return size_of(traits().a.type) > size_of(traits().b.type); }
  int warps() const { return down_ * across_ * deep_; }
  int warp_columns() const { return columns_ / sides() / across_; }
  int sums_per_thread() const { return divide_up(rows_, 16) / down_ * columns_ / across_ / 2; }
  int step_depth() const { return 512 / traits().b.bits(); }
  int depth() const { return step_depth() * steps_ * deep_; }

  /// Shrinks a tile until two stages of two steps fit, with room for their scales.
  WarpShape fitted(WarpShape shape) const {
    while (true) {
      const int left = (traits().a.major == device::kDepthMajor ? shape.rows : round_up(shape.rows, 16)) *
                       step_depth() * size_of(traits().a.type),
                right = 64 * shape.columns;
      const int scales = traits().a.scaled || traits().b.scaled ? 16 << 10 : 1024;
      const bool can_narrow = shape.columns > 16 * sides();
      if (4 * (left + right) + scales <= gpu_.shared_bytes_per_block || (!can_narrow && shape.rows <= 16)) return shape;
      if (shape.rows > 16 && (left > right || !can_narrow)) {
        shape.rows /= 2;
      } else {
        shape.columns = static_cast<int>(std::bit_floor<unsigned>(shape.columns - 1));
      }
    }
  }

  void divide_among_warps(Knobs& knobs) {
    const int strips = divide_up(rows_, 16), most_across = columns_ / sides() / 16;
    down_ = choose_power_of_two(knobs, "warps_down", strips / (widens() || strips <= 4 ? 2 : 4), 1, strips);
    int across = std::clamp(std::min(divide_up(columns_, columns_ % 32 == 0 ? 32 : 16), 8 / down_), 1, most_across);
    while (most_across % across != 0) --across;
    across_ = knobs.choose("warps_across", across, 1, most_across);
    knobs.require(most_across % across_ == 0, "a warp's columns are a multiple of 16");
    knobs.require(traits().b.major == device::kDepthMajor || std::has_single_bit<unsigned>(columns_),
                  "transposed weights need a power of two");
    // The order of a sum depends on nothing else.
    int deep = traits().batch_invariant ? 1 : static_cast<int>(std::bit_floor<unsigned>(8 / (down_ * across_)));
    while (deep > 1 &&
           3 * deep * (rows_ * step_depth() * size_of(traits().a.type) + 64 * columns_) > gpu_.shared_bytes_per_block)
      deep /= 2;
    deep_ = choose_power_of_two(knobs, "warps_deep", deep, 1, 16);
    knobs.require(warps() <= 16 && sums_per_thread() <= (warps() > 8 ? 32 : 128), "it needs too many registers");
  }

  int shared_bytes() const {
    const FactorTraits &a = traits().a, &b = traits().b;
    const int spans = depth() / std::gcd(std::gcd<int, int>(a.depth_to_scale, b.depth_to_scale), step_depth());
    const auto scales = [&](bool used, int lines) {
      return round_up(used ? 4 * spans * (lines + 2) * (b.has_zeros ? 2 : 1) : 8, 8) + 8;
    };
    const int stage = (a.major == device::kDepthMajor ? rows_ : round_up(rows_, 16)) * depth() * size_of(a.type) +
                      columns_ * depth() * b.bits() / 8;
    const int ring = stages_ * stage + 2 * (scales(a.scaled, rows_) + sides() * scales(b.scaled, columns_ / sides()));
    const int ending =
        down_ * across_ * slots_for(warp_columns()).bytes + (deep_ == 1 ? 512 : warps() * 128 * sums_per_thread());
    return round_up(std::max(ring, ending), 1024);
  }

  KernelSource product_source() const override {
    return source_with(skinny_ ? "matmul_skinny" : "matmul_portable", "ops/matmul/warp_kernel.cuh",
                       slots_for(warp_columns()), splits_ != 1)
        .constant("kTileRows", rows_)
        .constant("kTileColumns", columns_)
        .constant("kWarpsDown", down_)
        .constant("kWarpsAcross", across_)
        .constant("kWarpsDeep", deep_)
        .constant("kSteps", steps_)
        .constant("kPersistent", capped_)
        .constant("kStages", stages_)
        .constant("kPrefetchStages", prefetch_)
        .constant("kReadsOnce", skinny_)
        .constant("kFullFloats", traits().a.type == f32 && !traits().tf32)
        .constant("kResidentBlocks", warps() <= 8 ? resident_ : 1)
        .constant("kSharedBytes", shared_bytes());
  }

  void launch_product(const Problem& problem, int tiles, const Kernel& kernel, cuda::Stream stream) const override {
    kernel.launch({capped_ ? std::min(tiles, gpu_.multiprocessors) : tiles, 32 * warps(), shared_bytes()},
                  problem.arguments, stream);
  }

  bool skinny_, capped_ = false;
  int rows_ = 0, columns_ = 0, down_ = 0, across_ = 0, deep_ = 0, steps_ = 0, stages_ = 0, resident_ = 1, prefetch_ = 0;
};

class WarpEngine final : public Engine {
 public:
  explicit WarpEngine(bool skinny) : skinny_(skinny) {}

  std::string_view name() const override { return skinny_ ? "skinny" : "portable"; }
  bool suits(int size_class) const override {
    return engine_of(size_class) == (skinny_ ? EngineName::kSkinny : EngineName::kPortable);
  }

  std::optional<std::string> objection(const Operation& /*operation*/, const GpuInfo& /*gpu*/) const override {
    return std::nullopt;
  }

  std::unique_ptr<Launcher> configure(const Operation& operation, const GpuInfo& gpu, Knobs& knobs) const override {
    return std::make_unique<WarpLauncher>(as_problem(operation), gpu, skinny_, knobs);
  }

  std::vector<Config> alternatives(const Operation& operation, const GpuInfo& gpu,
                                   std::span<const Knob> /*usual*/) const override {
    const Problem& problem = as_problem(operation);
    std::vector<Config> configs{Config{{"splits", 1}}};  // It needs no workspace of its own.
    if (skinny_
            ? typical_rows(problem) > 128
            : hopper_objection(problem.traits, gpu) == nullptr && problem.traits.b.bits() == problem.traits.a.bits())
      return configs;
    for (const int rows : skinny_ ? std::vector{choose_skinny(problem, gpu).rows} : std::vector{64, 128}) {
      for (int columns = skinny_ ? 16 : 64; columns <= 256; columns *= 2) {
        const bool few_tiles =
            divide_up(problem.arguments.columns, columns) * divide_up<std::int64_t>(problem.arguments.rows, rows) <
            gpu.multiprocessors;
        for (int splits = few_tiles ? 0 : 1; splits <= 1; ++splits)
          configs.push_back({{"rows", rows}, {"columns", columns}, {"splits", splits}});
      }
    }
    return configs;
  }

 private:
  bool skinny_;
};

}  // namespace

const Engine& skinny_engine() {
  static const WarpEngine engine(true);
  return engine;
}

const Engine& portable_engine() {
  static const WarpEngine engine(false);
  return engine;
}

}  // namespace warploom::matmul_ops
