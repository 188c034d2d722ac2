#include "ops/matmul/staging.hpp"

#include "core/arithmetic.hpp"
#include "core/fail.hpp"

namespace warploom::matmul_ops {
namespace {

using device::kDepthMajor, device::kRowMajor;

constexpr std::size_t kAlignment = 256;

/// Whether 8-bit tensor cores can take both factors.
bool multiplies_codes(const Traits& traits, Tier tier, int architecture) {
  const auto scales_fit = [&](const FactorTraits& own) {
    if (!own.scaled) return true;
    if (own.has_zeros) return false;
    return tier == Tier::warp ? own.depth_to_scale >= 32
                              : own.depth_to_scale == 128 && own.scale_type == f32 && !own.tiled_scales;
  };
  const bool types_fit =
      (traits.a.is_fp8() && traits.b.is_fp8() && architecture >= 89) || (traits.a.type == i8 && traits.b.type == i8);
  return types_fit && scales_fit(traits.a) && scales_fit(traits.b) && traits.grouping != device::kGroupedDepth;
}

bool kernel_can_widen(const FactorTraits& b, DType wide) {
  const bool is_nvfp4 = b.packing == device::kFloatNibbles && b.scale_type == e4m3;
  return size_of(wide) == 2 && size_of(b.type) == 1 && b.major == kDepthMajor &&
         b.depth_to_scale >= (b.bits() == 8 || is_nvfp4 ? 16 : 32);
}

bool transposes(const FactorTraits& source, device::Major target) {
  return source.major != target && source.major != device::kAnyStrides;
}

/// Across lines, a warp reads whole sectors. Along them, each thread stores whole chunks.
int lines_of_block(const FactorTraits& source, device::Major target) {
  return transposes(source, target) ? 32 / size_of(source.type) : 8;
}
int run_of(const FactorTraits& source) { return size_of(source.type) == 1 ? 16 : 8; }

}  // namespace

Staging::Staging(const Traits& given, Tier tier, int architecture) : given_(given), staged_(given) {
  const bool codes = multiplies_codes(given, tier, architecture), over_depth = given.grouping == device::kGroupedDepth;
  staged_.tf32 = given.tf32 && !over_depth;
  splits_floats_ = !codes && tier != Tier::warp && given.wide == f32 && !staged_.tf32;
  const bool can_transpose = !codes && (size_of(given.wide) == 2 || !staged_.tf32);
  for (const bool right : {false, true}) {
    FactorTraits& own = right ? staged_.b : staged_.a;
    const device::Major best = over_depth ? kRowMajor : kDepthMajor;
    Step& step = steps_[right ? 1 : 0];
    if (right && !codes && !over_depth && tier != Tier::hopper && kernel_can_widen(own, given.wide)) continue;
    if (!codes && (splits_floats_ || own.type != given.wide || own.scaled)) {
      step = Step::widen;
      own = {.type = splits_floats_ ? bf16 : given.wide, .major = best, .indexed = own.indexed};
    } else if (own.major != best && (own.major != kRowMajor || !can_transpose || own.indexed)) {
      step = Step::copy;
      own.major = best;
    }
  }
}

bool Staging::promotes() const {
  const bool scaled = staged_.a.scaled || staged_.b.scaled;
  return splits_floats_ ||
         (size_of(staged_.a.type) == 1 && (scaled || (staged_.a.is_fp8() && !staged_.fast_accumulation)));
}

std::int64_t Staging::depth(const Problem& problem) const {
  const std::int64_t given = problem.arguments.depth;
  return splits_floats_ ? round_up<std::int64_t>(given, 64) * device::kFloatTerms : given;
}

KernelSource format_fields(const FactorTraits& traits) {
  return KernelSource()
      .type("Type", traits.type)
      .type("Scale", traits.scale_type)
      .constant("kPacking", "Nibbles", traits.packing)
      .constant("kMajor", "Major", traits.major)
      .constant("kIndexed", traits.indexed)
      .constant("kScaled", traits.scaled)
      .constant("kHasZeros", traits.has_zeros)
      .constant("kSimpleScales", traits.simple_scales)
      .constant("kTiledScales", traits.tiled_scales)
      .constant("kDepthToScale", int{traits.depth_to_scale})
      .constant("kRowsToScale", int{traits.rows_to_scale});
}

void Staging::add_sources(std::vector<KernelSource>& sources) const {
  for (const bool right : {false, true}) {
    if (!rewrites(right)) continue;
    FactorTraits source = right ? given_.b : given_.a;
    const FactorTraits& target = right ? staged_.b : staged_.a;
    if (steps_[right ? 1 : 0] == Step::copy) source = {.type = source.type, .major = source.major};
    source.indexed = false;
    sources.push_back(KernelSource("matmul_stage", "ops/matmul/stage_kernel.cuh")
                          .include("ops/matmul/arguments.cuh")
                          .nested("Source", format_fields(source))
                          .type("Target", target.type)
                          .constant("kTargetMajor", "Major", target.major)
                          .constant("kBlockLines", lines_of_block(source, target.major))
                          .constant("kTransposes", transposes(source, target.major))
                          .constant("kRun", run_of(source))
                          .constant("kSplitsFloats", splits_floats_)
                          .constant("kIsRight", splits_floats_ && right));
  }
}

/// With lines as rows, whichever axis they run along.
Tensor Staging::target_for(const Matrices& source, bool right, void* address) const {
  const FactorTraits& target = right ? staged_.b : staged_.a;
  Dims shape = (target.major == kDepthMajor ? source.data : source.data.transpose(2, 3)).shape();
  if ((right ? given_.b : given_.a).bits() == 4) shape[3] *= 2;
  shape[3] = round_up<std::int64_t>(shape[3], 64) * (splits_floats_ ? device::kFloatTerms : 1);
  return {address, target.type, shape, source.data.device()};
}

std::size_t Staging::workspace_size(const Problem& problem) const {
  const auto bytes = [&](const Matrices& source, bool right) -> std::size_t {
    if (!rewrites(right)) return 0;
    const Tensor target = target_for(source, right, nullptr);
    return round_up<std::size_t>(target.element_count() * size_of(target.dtype()), kAlignment);
  };
  return bytes(problem.a, false) + bytes(problem.b[0], true) + (problem.sides() == 2 ? bytes(problem.b[1], true) : 0);
}

void Staging::rewrite(Matrices& matrices, bool right, const Kernel& kernel, std::byte*& workspace,
                      cuda::Stream stream) const {
  const FactorTraits& source = right ? given_.b : given_.a;
  const device::Major major = (right ? staged_.b : staged_.a).major;
  const Tensor target = target_for(matrices, right, workspace);
  workspace += round_up<std::size_t>(target.element_count() * size_of(target.dtype()), kAlignment);
  const std::int64_t length = matrices.data.size(major == kDepthMajor ? 3 : 2) * (source.bits() == 4 ? 2 : 1);
  const int block_lines = lines_of_block(source, major);
  const std::int64_t down = divide_up(target.size(2), block_lines);
  const std::int64_t across = divide_up(round_up(length, 64), device::kStageThreads / block_lines * run_of(source));
  const std::int64_t blocks = target.size(0) * target.size(1) * down * across;
  if (blocks > INT32_MAX || target.size(3) > INT32_MAX - (1 << 16))
    reject("matmul: a factor is {}, which is too large to rewrite for this GPU", to_string(matrices.data));
  const auto divisor = [](std::int64_t value) { return device::Divisor::of(static_cast<int>(value)); };
  if (blocks > 0) {
    kernel.launch(
        {static_cast<int>(blocks), device::kStageThreads},
        device::StageArguments{matrices.arguments, strided(target), static_cast<int>(target.size(2)),
                               static_cast<int>(length), divisor(target.size(1)), divisor(down), divisor(across)},
        stream);
  }
  matrices.data = splits_floats_         ? target
                  : major == kDepthMajor ? target.slice(3, 0, length)
                                         : target.slice(3, 0, length).transpose(2, 3);
  matrices.arguments.view = strided(matrices.data);
}

void Staging::run(Problem& problem, std::span<const Kernel> kernels, std::byte* workspace, cuda::Stream stream) const {
  if (rewrites(false)) rewrite(problem.a, false, kernels.front(), workspace, stream);
  for (int side = 0; side < problem.sides() && rewrites(true); ++side)
    rewrite(problem.b[side], true, kernels.back(), workspace, stream);
  problem.arguments.depth = static_cast<int>(depth(problem));
}

}  // namespace warploom::matmul_ops
