#include "ops/matmul/choice.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/arithmetic.hpp"
#include "ops/matmul/engines.hpp"
#include "ops/matmul/staging.hpp"

namespace warploom::matmul_ops {
namespace {

constexpr std::array<std::array<int, 2>, 13> kTiles{{{128, 256},
                                                     {256, 128},
                                                     {128, 224},
                                                     {128, 192},
                                                     {128, 160},
                                                     {128, 128},
                                                     {128, 96},
                                                     {128, 64},
                                                     {128, 32},
                                                     {64, 256},
                                                     {64, 128},
                                                     {64, 64},
                                                     {64, 32}}};

// Times are in microseconds. The constants are fitted to tuning runs over random shapes on an H100.
constexpr double kHopperStart = 2.7, kSkinnyStart = 1.7, kFinish = 2;

double soft_maximum(std::initializer_list<double> times) {
  double sum = 0;
  for (const double time : times) sum += time * time * time * time;
  return std::sqrt(std::sqrt(sum));
}

bool can_split(const Problem& problem) {
  return problem.traits.grouping == device::kUngrouped && !problem.traits.batch_invariant;
}

double weights_in(const Problem& problem) {
  return static_cast<double>(problem.arguments.columns) * problem.sides() * problem.arguments.depth *
         problem.arguments.matrices;
}

double terms_in(const Problem& problem) { return weights_in(problem) * typical_rows(problem); }

/// What memory alone would take.
double reading(const Problem& problem, const Traits& staged) {
  const device::ProductArguments& args = problem.arguments;
  const double rows = static_cast<double>(typical_rows(problem)) * args.matrices;
  return (weights_in(problem) * staged.b.bits() / 8 +
          rows * (1.0 * args.depth * size_of(staged.a.type) + 2.0 * args.columns)) /
         3e6;
}

class HopperModel {
 public:
  HopperModel(const Problem& problem, const GpuInfo& gpu, Tier tier)
      : problem_(problem),
        gpu_(gpu),
        staging_(problem.traits, tier, gpu.architecture),
        stages_(divide_up<std::int64_t>(staging_.depth(problem) * size_of(staging_.traits().a.type), 128)) {
    if (problem.traits.grouping == device::kGroupedDepth) stages_ = stages_ / problem.arguments.matrices + 1;
  }

  template <class Visit>
  void for_each_shape(const Visit& visit) const {
    for (const auto& [rows, columns] : kTiles) {
      for (const Sharing sharing : {kSharesNothing, kSharesB, kSharesA}) {
        HopperShape shape{rows, columns, sharing, false, staging_.leaves_codes()};
        if (flaw_of(shape, staging_.traits(), problem_.sides()) != nullptr) continue;
        // A tile that straddles squares of scales multiplies by more of them.
        if (staging_.promotes() && staging_.traits().b.scaled && !std::has_single_bit<unsigned>(columns)) continue;
        const std::int64_t blocks = blocks_for(shape);
        visit(shape, microseconds(shape, blocks, 1));
        if (!can_split(problem_) || 2 * blocks > gpu_.multiprocessors) continue;
        shape.split = true;
        if (const int splits = splits_to_fill(blocks, gpu_.multiprocessors, stages_); splits > 1)
          visit(shape, microseconds(shape, blocks * splits, splits));
      }
    }
  }

  std::int64_t blocks_for(const HopperShape& shape) const {
    const device::ProductArguments& args = problem_.arguments;
    const int down = shape.sharing == kSharesB ? 2 : 1, across = shape.sharing == kSharesA ? 2 : 1;
    const std::int64_t rows =
        problem_.traits.grouping == device::kGroupedRows
            ? std::max(args.rows / (shape.rows * down) + args.matrices / 2, std::min(args.matrices, args.rows))
            : std::int64_t{args.matrices} * divide_up(args.rows, shape.rows * down);
    return rows * divide_up(args.columns, shape.columns / problem_.sides() * across) * down * across;
  }

 private:
  /// Of the tensor cores, L2, the loop's latency and the widening, the slowest sets the pace.
  double stage_microseconds(const HopperShape& shape, std::int64_t blocks) const {
    const FactorTraits& b = staging_.traits().b;
    const double rows = std::min(shape.rows, problem_.arguments.rows), columns = shape.columns;
    const double busy = std::min(static_cast<double>(blocks) / gpu_.multiprocessors, 1.0);
    const double products = 1.58e-5 * shape.rows * (columns + 20) *
                            (!staging_.promotes() ? 1
                             : shape.rows == 64   ? 1.76
                                                  : 1.16);
    const double lines = rows / (shape.sharing == kSharesA ? 2 : 1) +
                         columns / (shape.sharing == kSharesB ? 2 : 1) * (shape.widens ? b.bits() / 16.0 : 1);
    const int warps = widening_warps(shape, staging_.traits()),
              passes = divide_up(shape.columns * b.bits() / 2, 32 * warps);
    const double widening = shape.widens ? passes * (warps == 8 ? 0.5 : 0.4) * (b.bits() == 8 ? 0.7 : 1) : 0;
    // Neighbours that read the same weights have their requests merged, which a shared input gives up.
    // In a single wave, that holds for shared weights too.
    const double sharing = shape.sharing == kSharesB            ? (blocks <= gpu_.multiprocessors ? 1.3 : 1.07)
                           : shape.sharing == kSharesNothing    ? 1
                           : blocks <= 2 * gpu_.multiprocessors ? 1.3
                                                                : 1.09;
    // One multiprocessor cannot keep more than this in flight from memory.
    const double streaming = typical_rows(problem_) <= shape.rows && !shape.widens ? 3e-3 * columns : 0;
    return sharing *
           soft_maximum({products, 1.28e-3 * lines * busy, 0.138 + 1.8e-4 * (rows + columns), widening, streaming});
  }

  double microseconds(const HopperShape& shape, std::int64_t blocks, int splits) const {
    const double area = shape.rows * shape.columns;
    const double tile =
        stage_microseconds(shape, blocks) * static_cast<double>(divide_up(stages_, splits)) + 0.37 + 3.6e-5 * area;
    const double waves = static_cast<double>(divide_up(blocks, gpu_.multiprocessors));
    const double partial_sums =
        static_cast<double>(blocks) * std::min(shape.rows, problem_.arguments.rows) * shape.columns;
    const double rewriting = staging_.rewrites(true) ? 0.9 + 6.2e-7 * weights_in(problem_) : 0;
    return kHopperStart + (shape.sharing == kSharesNothing ? 0 : 0.45) +
           soft_maximum({reading(problem_, staging_.traits()), waves * tile}) +
           (splits > 1 ? kFinish + 3.2e-6 * partial_sums : 0) + rewriting;
  }

  const Problem& problem_;
  const GpuInfo& gpu_;
  Staging staging_;
  std::int64_t stages_;
};

template <class Visit>
void for_each_hopper_shape(const Problem& problem, const GpuInfo& gpu, const Visit& visit) {
  HopperModel(problem, gpu, Tier::hopper).for_each_shape(visit);
  if (Staging(problem.traits, Tier::hopper_widening, gpu.architecture).leaves_codes())
    HopperModel(problem, gpu, Tier::hopper_widening).for_each_shape(visit);
}

std::int64_t tiles_of(const Problem& problem, const WarpShape& shape) {
  const device::ProductArguments& args = problem.arguments;
  const int matrices =
      problem.traits.grouping == device::kGroupedRows ? std::min(args.matrices, args.rows) : args.matrices;
  return std::int64_t{matrices} * divide_up(typical_rows(problem), shape.rows) *
         divide_up(args.columns, shape.columns / problem.sides());
}

bool is_worth_splitting(const Problem& problem, const WarpShape& shape, const GpuInfo& gpu) {
  return can_split(problem) && 2 * tiles_of(problem, shape) <= gpu.multiprocessors &&
         problem.arguments.depth / 8 * problem.traits.b.bits() * std::int64_t{shape.columns} > 1 << 18;
}

int skinny_rows(const Problem& problem) {
  // Groups differ, so their tiles get room to spare.
  const std::int64_t rows =
      std::int64_t{typical_rows(problem)} * (problem.traits.grouping == device::kGroupedRows ? 2 : 1);
  return rows <= 2 && !has_folds(*problem.epilogue)
             ? 2
             : static_cast<int>(std::clamp<std::uint64_t>(std::bit_ceil<std::uint64_t>(rows),
                                                          has_folds(*problem.epilogue) ? 16 : 8, 64));
}

/// Widening takes longer than reading, so what counts is the work of the busiest multiprocessor.
std::pair<WarpShape, double> choose_widening_skinny(const Problem& problem, const GpuInfo& gpu) {
  std::pair<WarpShape, double> best{{}, HUGE_VAL};
  const int rows = skinny_rows(problem), depth = problem.arguments.depth;
  for (const int columns : {16, 32, 64, 128, 192, 224, 256}) {
    if (columns % (16 * problem.sides()) != 0 || (rows > 32 && !std::has_single_bit<unsigned>(columns))) continue;
    const std::int64_t tiles = tiles_of(problem, {rows, columns});
    for (const int splits : {1, can_split(problem) ? splits_to_fill(tiles, gpu.multiprocessors, depth / 256) : 1}) {
      if (splits > 1 && !std::has_single_bit<unsigned>(columns)) continue;
      const double block = 1 + 1e-3 * depth / splits * (columns * (0.0116 + 9e-4 * std::max(rows, 16)) + 0.014 * rows);
      const double time = kSkinnyStart + static_cast<double>(divide_up(tiles * splits, gpu.multiprocessors)) * block +
                          (splits > 1 ? kFinish + 1.5 : 0);
      if (time < best.second) best = {{rows, columns, splits > 1}, time};
    }
  }
  return best;
}

/// cuBLASLt has many more tiles, so a product that it can run stays here only if our tile fills the GPU.
bool suits_cublaslt(const Problem& problem, const GpuInfo& gpu) {
  if (problem.traits.a.type == i8 || cublaslt_engine().objection(problem, gpu)) return false;
  const device::ProductArguments& args = problem.arguments;
  const HopperShape shape = choose_hopper(problem, gpu).shape;
  const std::int64_t blocks = HopperModel(problem, gpu, Tier::hopper).blocks_for(shape);
  if (problem.traits.a.scaled && gpu.architecture == 90) return args.rows > 128 && args.depth > 4096;
  if (shape.split || (problem.traits.a.is_fp8() && args.rows <= 128 && shape.columns > 128)) return true;
  // Up to here memory sets the pace, and rows that are not there cost nothing.
  if (args.rows <= 128) return blocks > gpu.multiprocessors || 100 * blocks < 95 * gpu.multiprocessors;
  if (problem.traits.a.is_fp8() && args.depth > 4096) return true;  // Its longest FP8 loops are up to 4% faster.
  const double room =
      static_cast<double>(round_up<std::int64_t>(blocks, gpu.multiprocessors)) * shape.rows * shape.columns;
  return shape.rows * shape.columns < 128 * 256 || 1.0 * args.rows * args.columns * args.matrices < 0.96 * room;
}

EngineName engine_for(const Problem& problem, const GpuInfo& gpu) {
  const Traits& traits = problem.traits;
  const Staging warp(traits, Tier::warp, gpu.architecture);
  const bool has_hopper = hopper_objection(traits, gpu) == nullptr,
             is_float = warp.traits().a.type == f32 && !traits.tf32;
  const int rows = typical_rows(problem);
  // Within an engine, every tile adds in the same order.
  if (traits.batch_invariant)
    return has_hopper && !is_float ? EngineName::kHopper : rows <= 64 ? EngineName::kSkinny : EngineName::kPortable;
  if (has_hopper && warp.leaves_codes()) {
    const bool is_faster =
        rows <= 128 && choose_widening_skinny(problem, gpu).second < choose_hopper(problem, gpu).microseconds;
    return is_faster ? EngineName::kSkinny : EngineName::kHopper;
  }
  if (has_hopper && !is_float) {
    // mma.sync converts FP8 itself, which shows once a multiprocessor has several tiles.
    const bool is_wide = traits.grouping == device::kUngrouped && tiles_of(problem, {16, 32}) > gpu.multiprocessors;
    if (rows <= (traits.b.bits() != 8 ? 32 : is_wide ? 8 : 16)) return EngineName::kSkinny;
    return suits_cublaslt(problem, gpu) ? EngineName::kCublasLt : EngineName::kHopper;
  }
  if (rows <= (is_float ? 16 : 64)) return EngineName::kSkinny;
  if (has_hopper && std::min(rows, problem.arguments.columns) >= 768 && terms_in(problem) > 2e9)
    return EngineName::kHopper;
  return traits.a.scaled || cublaslt_engine().objection(problem, gpu) ? EngineName::kPortable : EngineName::kCublasLt;
}

}  // namespace

int size_class_of(const Problem& problem, const GpuInfo& gpu) {
  int code = 0;
  const auto add = [&](int value, int bits) { code = code << bits | value; };
  const HopperShape hopper =
      hopper_objection(problem.traits, gpu) == nullptr ? choose_hopper(problem, gpu).shape : HopperShape{};
  add(hopper.rows / 128, 2), add(hopper.columns / 32, 4), add(hopper.sharing, 2), add(hopper.split ? 1 : 0, 1),
      add(hopper.widens ? 1 : 0, 1);
  for (const WarpShape& warp : {choose_skinny(problem, gpu), choose_portable(problem, gpu)})
    add(std::countr_zero<unsigned>(warp.rows), 3), add(warp.columns / 16 - 1, 4), add(warp.split ? 1 : 0, 1);
  add(static_cast<int>(engine_for(problem, gpu)), 2);
  return code;
}

HopperChoice choose_hopper(const Problem& problem, const GpuInfo& gpu) {
  HopperChoice best{{}, HUGE_VAL};
  for_each_hopper_shape(problem, gpu, [&](const HopperShape& shape, double microseconds) {
    if (microseconds < best.microseconds) best = {shape, microseconds};
  });
  return best;
}

std::vector<HopperShape> plausible_hopper_shapes(const Problem& problem, const GpuInfo& gpu) {
  const double limit = 1.35 * choose_hopper(problem, gpu).microseconds;
  std::vector<HopperShape> shapes;
  for_each_hopper_shape(problem, gpu, [&](const HopperShape& shape, double microseconds) {
    if (microseconds <= limit) shapes.push_back(shape);
  });
  return shapes;
}

WarpShape choose_skinny(const Problem& problem, const GpuInfo& gpu) {
  if (Staging(problem.traits, Tier::warp, gpu.architecture).leaves_codes())
    return choose_widening_skinny(problem, gpu).first;
  // Narrow tiles read long runs of each row, and spread evenly. Each reads the whole input again, though.
  const int rows = skinny_rows(problem), narrowest = 16 * problem.sides();
  const bool is_across = problem.traits.b.major == device::kRowMajor;
  WarpShape shape{rows, is_across || problem.traits.grouping == device::kGroupedRows || rows > 32 ? 64 : 32};
  if (is_worth_splitting(problem, shape, gpu)) return {shape.rows, shape.columns, true};
  const auto is_one_wave = [&] {
    return tiles_of(problem, shape) <= gpu.multiprocessors && 10 * tiles_of(problem, shape) >= 9 * gpu.multiprocessors;
  };
  while (shape.columns > narrowest && 10 * tiles_of(problem, shape) < 9 * gpu.multiprocessors) shape.columns /= 2;
  if (problem.arguments.depth / 8 * problem.traits.b.bits() < 4096) {
    // Short blocks are over too soon to wait for a turn.
    while (shape.columns < 128 && tiles_of(problem, shape) > 2 * gpu.multiprocessors) shape.columns *= 2;
    return shape;
  }
  const bool has_light_input = rows <= 16 && shape.columns == 32 && !is_across;
  // With FP8 a narrow tile pays only to give each multiprocessor a second block.
  if (has_light_input && (problem.traits.b.bits() == 8 ? is_one_wave() && rows > 2 : !is_one_wave()))
    shape.columns = narrowest;
  return shape;
}

WarpShape choose_portable(const Problem& problem, const GpuInfo& gpu) {
  const bool widens = problem.traits.a.bits() > problem.traits.b.bits();
  WarpShape shape{widens || typical_rows(problem) <= 64 ? 64 : 128, 128};
  if (tiles_of(problem, shape) < gpu.multiprocessors) shape = {64, 64};
  shape.split = is_worth_splitting(problem, shape, gpu);
  return shape;
}

const char* hopper_objection(const Traits& traits, const GpuInfo& gpu) {
  if (gpu.architecture != 90) return "needs a Hopper GPU";
  return traits.wide == f32 && traits.grouping == device::kGroupedDepth ? "has no grouped weight gradient in float32"
                                                                        : nullptr;
}

const char* flaw_of(const HopperShape& shape, const Traits& staged, int sides) {
  if (shape.rows == 192 || shape.rows * shape.columns > 128 * 256) return "the sums do not fit the registers";
  if (shape.columns % (sides * (staged.b.major == device::kRowMajor ? 64 : 32)) != 0)
    return "the columns do not suit this layout";
  const bool widens = staged.a.bits() > staged.b.bits();
  if (widens && shape.columns * staged.b.bits() / 2 > 4 * 32 * widening_warps(shape, staged))
    return "there are too many codes to widen";
  if (shape.sharing == kSharesNothing) return nullptr;
  if (staged.grouping == device::kGroupedDepth || (shape.sharing == kSharesA ? staged.a.indexed : widens))
    return "only the copy engine's loads can be shared";
  return nullptr;
}

int widening_warps(const HopperShape& shape, const Traits& staged) {
  return staged.a.bits() > staged.b.bits() && shape.rows == 64 ? 8 : 4;
}

bool has_folds(const Epilogue& epilogue) {
  return std::ranges::any_of(epilogue.outputs,
                             [](const Epilogue::Output& output) { return output.folding != device::kNotFolded; });
}

int typical_rows(const Problem& problem) {
  const device::ProductArguments& args = problem.arguments;
  return problem.traits.grouping == device::kGroupedRows ? divide_up<std::int64_t>(args.rows, args.matrices)
                                                         : args.rows;
}

int splits_to_fill(std::int64_t tiles, int at_once, std::int64_t stages) {
  return static_cast<int>(std::clamp<std::int64_t>(std::min(at_once / tiles, stages / 2), 1, kMostSplits));
}

}  // namespace warploom::matmul_ops
