#include "ops/matmul/launcher.hpp"

#include <algorithm>
#include <numeric>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "expr/program.hpp"
#include "ops/matmul/choice.hpp"

namespace warploom::matmul_ops {
namespace {

void add_inputs(KernelSource& source, const Epilogue& epilogue, const Traits& traits, int first) {
  std::string fields = fmt::format("{} product, second;", device_type(epilogue.sum)), list;
  for (std::size_t i = 0; i < epilogue.inputs.size(); ++i)
    fields += fmt::format(" {} {};", device_type(type_for(epilogue.inputs[i].dtype)), Epilogue::input_name(i));
  source.nested("Values", KernelSource().function(fields + "\n"));
  for (std::size_t i = 0; i < epilogue.inputs.size(); ++i) {
    const Epilogue::Input& input = epilogue.inputs[i];
    source.nested(fmt::format("Input{}", i),
                  KernelSource()
                      .type("Type", input.dtype)
                      .constant("kAlongRows", input.along_rows)
                      .constant("kAlongColumns", input.along_columns)
                      .constant("kIsNumber", input.is_number)
                      .constant("kInPairs", (traits.inputs_in_pairs >> (first + i) & 1) != 0)
                      .function(fmt::format("  static WL_DEVICE auto& in(Values& values) {{ return values.{}; }}\n",
                                            Epilogue::input_name(i))));
    list += fmt::format("Input{}, ", i);
  }
  source.constant("kFirstInput", first)
      .constant("kInputs", static_cast<int>(epilogue.inputs.size()))
      .function(fmt::format("  template <int i> using Input = Nth<i, {}void>;\n", list));
}

void add_outputs(KernelSource& source, const Epilogue& epilogue, const Traits& traits, bool bulk) {
  const bool precise = std::ranges::any_of(epilogue.outputs, [](const Epilogue::Output& output) {
    return output.folding == device::kNotFolded ? size_of(output.dtype) > 2 : output.value.dtype() == f32;
  });
  source.type("Math", precise ? "PreciseMath" : "FastMath");
  std::string list;
  bool any_bulk = false;
  for (std::size_t i = 0; i < epilogue.outputs.size(); ++i) {
    const Epilogue::Output& output = epilogue.outputs[i];
    const bool aligned = (traits.aligned_outputs >> i & 1) != 0;
    const bool own_bulk = bulk && aligned && !traits.scattered && output.folding == device::kNotFolded;
    any_bulk |= own_bulk;
    source.nested(fmt::format("Output{}", i), KernelSource()
                                                  .type("Type", output.dtype)
                                                  .constant("kFolding", "Folding", output.folding)
                                                  .constant("kAligned", aligned)
                                                  .constant("kBulk", own_bulk)
                                                  .function(ExprProgram(output.value).device_function("of"))
                                                  .function(ExprProgram(output.combine).device_function("combine"))
                                                  .function(ExprProgram(output.identity).device_function("identity")));
    list += fmt::format("Output{}, ", i);
  }
  source.constant("kOutputs", static_cast<int>(epilogue.outputs.size()))
      .constant("kAnyBulk", any_bulk)
      .function(fmt::format("  template <int i> using Output = Nth<i, {}void>;\n", list));
}

}  // namespace

ProductLauncher::ProductLauncher(const Problem& problem, const GpuInfo& gpu, Tier tier)
    : gpu_(gpu),
      epilogue_(problem.epilogue),
      prologue_(problem.prologue),
      staging_(problem.traits, tier, gpu.architecture) {}

void ProductLauncher::choose_schedule(Knobs& knobs, bool splits) {
  band_ = knobs.choose("band", (traits().grouping == device::kGroupedRows ? 3072 : 2048) / tile_.rows, 1, 4096);
  splits_ = knobs.choose("splits", splits ? 0 : 1, 0, kMostSplits);
  knobs.require(splits_ == 1 || traits().grouping == device::kUngrouped, "a grouped product cannot be split");
  knobs.require(splits_ == 1 || !traits().batch_invariant, "a split product is not batch-invariant");
  knobs.require(tile_.rows >= 16 || !has_folds(*epilogue_), "a reduction needs tiles of 16 rows");
}

ProductLauncher::Slots ProductLauncher::slots_for(int warp_columns) const {
  int size = 1;
  for (const Epilogue::Output& output : epilogue_->outputs) {
    if (output.folding == device::kNotFolded) size = std::max(size, size_of(output.dtype));
  }
  // Two chunks of each input wait in registers.
  int input_bytes = 0;
  for (const Epilogue::Input& input : epilogue_->inputs)
    input_bytes += input.along_columns ? std::max(size_of(input.dtype), 2) * (input.along_rows ? 2 : 1) : 0;
  const int chunk = std::gcd(warp_columns, size <= 2 && input_bytes <= 6 ? 64 : 32);
  return {chunk, 16 * chunk * size};
}

KernelSource ProductLauncher::source_with(std::string_view name, std::string_view file, const Slots& slots,
                                          bool split) const {
  KernelSource source(name, file);
  source.include("ops/matmul/arguments.cuh")
      .nested("A", format_fields(traits().a))
      .nested("B", format_fields(traits().b))
      .type("Sum", device_type(epilogue_->sum))
      .constant("kGrouping", "Grouping", traits().grouping)
      .constant("kScattered", traits().scattered)
      .constant("kSides", sides())
      .constant("kPromotes", staging_.promotes())
      .constant("kSplit", split)
      .constant("kStripRows", strip_rows())
      .constant("kChunkColumns", slots.chunk_columns)
      .constant("kSlotBytes", slots.bytes)
      .constant("kSlots", slots.count);
  source.constant("kIsPrologue", false).constant("kHasPrologue", prologue_ != nullptr);
  if (prologue_) {
    KernelSource before;
    add_inputs(before.constant("kIsPrologue", true), *prologue_, traits(), static_cast<int>(epilogue_->inputs.size()));
    add_outputs(before, *prologue_, traits(), false);
    source.nested("Before", before);
  }
  add_inputs(source, *epilogue_, traits(), 0);
  add_outputs(source, *epilogue_, traits(), slots.bulk && !split);
  return source;
}

std::vector<KernelSource> ProductLauncher::sources() const {
  std::vector<KernelSource> all{product_source()};
  if (splits_ != 1) all.push_back(source_with("matmul_finish", "ops/matmul/finish_kernel.cuh", slots_for(16), false));
  staging_.add_sources(all);
  return all;
}

/// With groups of rows it is a bound.
std::int64_t ProductLauncher::tile_count(const Problem& problem) const {
  const device::ProductArguments& args = problem.arguments;
  const std::int64_t down =
      traits().grouping == device::kGroupedRows
          ? std::min<std::int64_t>(args.rows / tile_.rows + args.matrices + std::int64_t{1}, args.rows)
          : std::int64_t{args.matrices} * divide_up(args.rows, tile_.rows);
  return down * divide_up(args.columns, tile_.columns);
}

int ProductLauncher::split_depth(const Problem& problem) const {
  const std::int64_t stages = std::max<std::int64_t>(divide_up(staging_.depth(problem), tile_.depth), 1);
  const std::int64_t wanted = splits_ != 0 ? splits_ : splits_to_fill(tile_count(problem), tile_.at_once, stages);
  return static_cast<int>(divide_up(stages, wanted) * tile_.depth);
}

int ProductLauncher::split_count(const Problem& problem) const {
  return splits_ == 1
             ? 1
             : static_cast<int>(std::max<std::int64_t>(divide_up(staging_.depth(problem), split_depth(problem)), 1));
}

std::size_t ProductLauncher::workspace_size(const Operation& operation) const {
  const Problem& problem = as_problem(operation);
  const device::ProductArguments& args = problem.arguments;
  if (splits_ == 1) return staging_.workspace_size(problem);
  return staging_.workspace_size(problem) + sizeof(float) * 16 * 16 * sides() * split_count(problem) * args.matrices *
                                                divide_up(args.rows, strip_rows()) * divide_up(args.columns, 16);
}

void ProductLauncher::launch(const Operation& operation, std::span<const Kernel> kernels, void* workspace,
                             cuda::Stream stream) const {
  Problem problem = as_problem(operation);
  device::ProductArguments& args = problem.arguments;
  const std::int64_t strips =
      std::int64_t{args.matrices} * divide_up(args.rows, strip_rows()) * divide_up(args.columns, 16);
  args.splits = split_count(problem);
  const std::int64_t tiles = tile_count(problem) * args.splits;
  if (std::max(tiles, splits_ == 1 ? 0 : strips) > 1 << 30)
    reject("matmul: the result has {} tiles; the limit is {}", std::max(tiles, strips), 1 << 30);
  args.band = std::min(band_, divide_up(args.rows, tile_.rows));
  if (splits_ != 1) {
    args.split_depth = split_depth(problem);
    args.partial_sums = static_cast<std::byte*>(workspace) + staging_.workspace_size(problem);
  }
  staging_.run(problem, kernels.subspan(splits_ == 1 ? 1 : 2), static_cast<std::byte*>(workspace), stream);
  args.a = problem.a.arguments;
  for (int side = 0; side < sides(); ++side) args.b[side] = problem.b[side].arguments;
  launch_product(problem, static_cast<int>(tiles), kernels[0], stream);
  if (splits_ == 1) return;
  args.band = 1;
  kernels[1].launch({static_cast<int>(divide_up(strips, 4)), 128, 4 * slots_for(16).bytes}, args, stream);
}

}  // namespace warploom::matmul_ops
