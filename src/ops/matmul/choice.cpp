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

/// A model of the Hopper kernel's time, fitted on an H100.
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
    const bool can_split = problem_.traits.grouping == device::kUngrouped && !problem_.traits.batch_invariant;
    for (const auto& [rows, columns] : kTiles) {
      for (const Sharing sharing : {kSharesNothing, kSharesB, kSharesA}) {
        HopperShape shape{rows, columns, sharing, false, staging_.leaves_codes()};
        if (flaw_of(shape, staging_.traits(), problem_.sides()) != nullptr) continue;
        const std::int64_t blocks = blocks_for(shape);
        visit(shape, microseconds(shape, blocks, 1));
        if (!can_split || 2 * blocks > gpu_.multiprocessors) continue;
        shape.split = true;
        if (const int splits = splits_to_fill(blocks, gpu_.multiprocessors, stages_); splits > 1)
          visit(shape, microseconds(shape, blocks * splits, splits));
      }
    }
  }

 private:
  std::int64_t blocks_for(const HopperShape& shape) const {
    const device::ProductArguments& args = problem_.arguments;
    const int down = shape.sharing == kSharesB ? 2 : 1, across = shape.sharing == kSharesA ? 2 : 1;
    const std::int64_t rows =
        problem_.traits.grouping == device::kGroupedRows
            ? std::max(args.rows / (shape.rows * down) + args.matrices / 2, std::min(args.matrices, args.rows))
            : std::int64_t{args.matrices} * divide_up(args.rows, shape.rows * down);
    return rows * divide_up(args.columns, shape.columns / problem_.sides() * across) * down * across;
  }

  double microseconds(const HopperShape& shape, std::int64_t blocks, int splits) const {
    const double rows = shape.rows, columns = shape.columns;
    const double fetched = std::min<double>(rows, problem_.arguments.rows) / (shape.sharing == kSharesA ? 2 : 1) +
                           columns / (shape.sharing == kSharesB ? 2 : 1);
    const double busy = std::min(static_cast<double>(blocks) / gpu_.multiprocessors, 1.0);
    // In cycles, for one stage.
    const double products =
        rows / 16 * std::max(columns / 2, 16 + columns / 4) * (staging_.promotes() && rows == 64 ? 1.8 : 1);
    const double stage = std::max({products + 0.4 * fetched, 3.5 * fetched * busy, 2 * (rows + columns)});
    const double tile = stage * static_cast<double>(divide_up(stages_, splits)) + 500 + rows * columns / 32;
    const double cycles = tile * static_cast<double>(divide_up(blocks, gpu_.multiprocessors));
    return cycles / 1700 + 2 + (shape.sharing == kSharesNothing ? 0 : 0.3) +
           (splits > 1 ? 2 + static_cast<double>(blocks) * rows * columns * 8 / 4e6 : 0);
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
  return problem.traits.grouping == device::kUngrouped && !problem.traits.batch_invariant &&
         2 * tiles_of(problem, shape) <= gpu.multiprocessors &&
         problem.arguments.depth / 8 * problem.traits.b.bits() * std::int64_t{shape.columns} >= 1 << 18;
}

Choice::EngineName engine_for(const Problem& problem, const GpuInfo& gpu) {
  const Traits& traits = problem.traits;
  const Staging warp(traits, Tier::warp, gpu.architecture);
  const bool has_hopper = hopper_objection(traits, gpu) == nullptr,
             is_float = warp.traits().a.type == f32 && !traits.tf32;
  // The Hopper kernel would have to rewrite the weights first.
  const bool reads_more = !warp.rewrites(true) && Staging(traits, Tier::hopper, gpu.architecture).rewrites(true);
  const int rows = typical_rows(problem);
  if (traits.batch_invariant && has_hopper && !is_float) return Choice::kHopper;
  if (rows <= (is_float || (has_hopper && !reads_more) ? 16 : 64)) return Choice::kSkinny;
  if (traits.batch_invariant) return Choice::kPortable;
  const double work =
      static_cast<double>(rows) * problem.arguments.columns * problem.arguments.depth * problem.arguments.matrices;
  const bool suits_hopper =
      is_float ? std::min(rows, problem.arguments.columns) >= 768 && work > 2e9 : !reads_more || rows > 192;
  if (has_hopper && suits_hopper) return Choice::kHopper;
  return traits.a.type == traits.b.type && is_floating(traits.a.type) && !cublaslt_engine().objection(problem, gpu)
             ? Choice::kCublasLt
             : Choice::kPortable;
}

}  // namespace

int Choice::size_class() const {
  const auto log = [](int size) { return static_cast<int>(std::bit_width<unsigned>(size)); };
  return engine | (hopper.rows / 64) << 2 | (hopper.columns / 32) << 5 | hopper.sharing << 9 |
         (hopper.split ? 1 << 11 : 0) | log(warp.rows) << 12 | log(warp.columns) << 16 | (warp.split ? 1 << 20 : 0) |
         (hopper.widens ? 1 << 21 : 0);
}

Choice choose(const Problem& problem, const GpuInfo& gpu) {
  Choice choice{engine_for(problem, gpu)};
  if (choice.engine == Choice::kHopper) choice.hopper = choose_hopper(problem, gpu).shape;
  if (choice.engine == Choice::kSkinny) choice.warp = choose_skinny(problem, gpu);
  if (choice.engine == Choice::kPortable) choice.warp = choose_portable(problem, gpu);
  return choice;
}

HopperChoice choose_hopper(const Problem& problem, const GpuInfo& gpu) {
  HopperChoice best{{}, HUGE_VAL};
  for_each_hopper_shape(problem, gpu, [&](const HopperShape& shape, double microseconds) {
    if (microseconds < best.microseconds) best = {shape, microseconds};
  });
  return best;
}

std::vector<HopperShape> plausible_hopper_shapes(const Problem& problem, const GpuInfo& gpu) {
  const double limit = 1.9 * choose_hopper(problem, gpu).microseconds;
  std::vector<HopperShape> shapes;
  for_each_hopper_shape(problem, gpu, [&](const HopperShape& shape, double microseconds) {
    if (microseconds <= limit) shapes.push_back(shape);
  });
  return shapes;
}

WarpShape choose_skinny(const Problem& problem, const GpuInfo& gpu) {
  // Groups differ, so their tiles get room to spare.
  const int rows = typical_rows(problem) * (problem.traits.grouping == device::kGroupedRows ? 2 : 1);
  WarpShape shape{rows <= 2 ? 2 : std::clamp(static_cast<int>(std::bit_ceil<unsigned>(rows)), 8, 64), 128};
  if (has_folds(*problem.epilogue)) shape.rows = std::max(shape.rows, 16);
  while (shape.columns > 32 && tiles_of(problem, shape) < gpu.multiprocessors * 9 / 10) shape.columns /= 2;
  shape.split = is_worth_splitting(problem, shape, gpu);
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
