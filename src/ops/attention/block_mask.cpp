#include "ops/attention/block_mask.hpp"

#include "core/arithmetic.hpp"
#include "core/elements.hpp"
#include "core/threads.hpp"
#include "expr/program.hpp"
#include "expr/table.hpp"
#include "ops/attention/score_rule.hpp"
#include "plan/built_plan.hpp"
#include "plan/single_kernel.hpp"
#include "runtime/kernel_views.hpp"

namespace warploom {
namespace attention_ops {
namespace {

constexpr int kThreads = 256;
constexpr std::int64_t kMostBlocks = std::int64_t{1} << 30;

Dims blocks_of(const Dims& scores) {
  return {scores[0], scores[1], divide_up(scores[2], kMaskBlock), divide_up(scores[3], kMaskBlock)};
}

std::int64_t count_of(const Dims& shape) { return shape[0] * shape[1] * shape[2] * shape[3]; }

KernelSource block_mask_source(bool has_mask, RuleId mask_mod) {
  KernelSource source("attention_block_mask", "ops/attention/block_mask_kernel.cuh");
  return add_mask_rule(source.constant("kThreads", kThreads).constant("kHasMask", has_mask), mask_mod, 0);
}

void launch_block_mask(const Kernel& kernel, const Tensor& out, const Dims& scores, const std::optional<Tensor>& mask,
                       std::span<const Tensor> tables, cuda::Stream stream) {
  device::BlockMaskArguments arguments{.out = by_head(out),
                                       .mask = by_head(mask),
                                       .blocks = static_cast<device::u32>(out.element_count()),
                                       .heads = static_cast<int>(scores[1]),
                                       .queries = static_cast<int>(scores[2]),
                                       .keys = static_cast<int>(scores[3])};
  std::ranges::transform(tables, arguments.tables, as_table);
  kernel.launch({static_cast<int>(std::min<std::int64_t>(out.element_count(), 1 << 16)), kThreads}, arguments, stream);
}

class BlockMaskOperation final : public SingleKernelOperation {
 public:
  BlockMaskOperation(const Tensor& out, std::int64_t queries, std::int64_t keys, const BlockMaskOptions& options)
      : out_(out), traits_{RuleId(options.mask_mod), options.mask.has_value()} {
    const Checker check("block_mask", out.device());
    if (std::min(queries, keys) < 0 || std::max(queries, keys) > device::kNoLimit / 2)
      check.refuse("there are {} queries and {} keys; expected 0 to 2^29", queries, keys);
    if (out.rank() != 4 || out.element_count() > kMostBlocks)
      check.expected("out", out, "[batch, head, query block, key block], with at most 2^30 blocks");
    scores_ = {out.size(0), out.size(1), queries, keys};
    check.output("out", out, u8, blocks_of(scores_));
    if (options.mask) {
      check.input("mask", *options.mask, {boolean});
      mask_ = check.broadcast("mask", *options.mask, scores_);
    }
    if (options.mask_mod) add_tables(check, "mask_mod", *options.mask_mod, tables_);
    check.outputs_apart({{"out", &out}}, {{"mask", given(options.mask)}});
  }

  const Family& family() const override {
    static const Family family = family_named("block_mask");
    return family;
  }
  Device device() const override { return out_.device(); }
  Signature signature() const override { return Signature(traits_); }
  std::string describe() const override { return traits_.mask_mod ? "mask_mod " + traits_.mask_mod->key : "mask"; }
  bool empty() const override { return out_.element_count() == 0; }
  KernelSource source() const override { return block_mask_source(traits_.has_mask, traits_.mask_mod); }

  void launch(const Kernel& kernel, cuda::Stream stream) const override {
    launch_block_mask(kernel, out_, scores_, mask_, tables_, stream);
  }

  void run_reference() const override {
    const std::array<std::string, 4> variables{"batch", "head", "query", "key"};
    ExprProgram rule(traits_.mask_mod ? traits_.mask_mod->body : Expr(true), variables, tables_);
#pragma omp parallel for num_threads(loop_threads()) firstprivate(rule)
    for (std::int64_t block = 0; block < out_.element_count(); ++block) {
      const std::int64_t column = block % out_.size(3), row = block / out_.size(3) % out_.size(2);
      const std::int64_t matrix = block / out_.size(3) / out_.size(2), batch = matrix / out_.size(1),
                         head = matrix % out_.size(1);
      bool keeps = false, hides = false;
      for (std::int64_t i = row * kMaskBlock; i < std::min((row + 1) * kMaskBlock, scores_[2]); ++i) {
        for (std::int64_t j = column * kMaskBlock; j < std::min((column + 1) * kMaskBlock, scores_[3]); ++j) {
          const std::array<double, 4> place{1.0 * batch, 1.0 * head, 1.0 * i, 1.0 * j};
          ((!mask_ || get(*mask_, batch, head, i, j) != 0) && rule.evaluate(place) != 0 ? keeps : hides) = true;
        }
      }
      put(!keeps ? device::kEmpty : hides ? device::kPartial : device::kFull, out_, batch, head, row, column);
    }
  }

 private:
  Tensor out_;
  Dims scores_;
  std::optional<Tensor> mask_;
  std::vector<Tensor> tables_;
  struct {
    RuleId mask_mod;
    bool has_mask;
  } traits_;
};

}  // namespace

DerivedBlocks::DerivedBlocks(const Problem& problem) : problem_(problem) {
  const Traits& traits = problem.traits;
  // A few blocks do not repay a launch. Only a dense mask bounds a packed sequence by less than all the tokens.
  if (!traits.derives_blocks() || problem.keys.longest <= 4 * kMaskBlock) return;
  const auto is_unbounded = [](const Lengths& side) { return side.packed && side.longest == side.capacity; };
  if (is_unbounded(problem.queries) && is_unbounded(problem.keys) && problem.batch > 8) return;
  const Dims all{problem.batch, problem.heads, problem.queries.longest, problem.keys.longest};
  Dims scores = all;
  for (int axis = 0; axis < 3; ++axis) {
    if ((!problem.mask || problem.mask->stride(axis) == 0) && (!traits.mask_mod || !traits.mask_mod->reads[axis]))
      scores[axis] = std::min<std::int64_t>(all[axis], 1);
  }
  if (1.0 * scores[0] * scores[1] * blocks_of(scores)[2] * blocks_of(scores)[3] <= kMostBlocks) scores_ = scores;
}

void DerivedBlocks::add_source(std::vector<KernelSource>& sources, const Traits& traits) {
  if (traits.derives_blocks()) sources.push_back(block_mask_source(traits.has_mask, traits.mask_mod));
}

std::size_t DerivedBlocks::bytes() const { return round_up(count_of(blocks_of(scores_)), 16); }

device::Strided DerivedBlocks::prepare(std::span<const Kernel> kernels, void* memory, cuda::Stream stream) const {
  if (bytes() == 0) return by_head(problem_.block_mask);
  const Tensor blocks(memory, u8, blocks_of(scores_), problem_.device());
  launch_block_mask(kernels.back(), blocks, scores_, problem_.mask,
                    std::span(problem_.tables).subspan(problem_.traits.score_mod.tables()), stream);
  const auto stride = [&](int axis) { return blocks.size(axis) == 1 ? 0 : blocks.stride(axis); };
  return {memory, stride(0), stride(1), stride(2), stride(3)};
}

}  // namespace attention_ops

void block_mask(const Tensor& out, std::int64_t queries, std::int64_t keys, const BlockMaskOptions& options,
                Stream stream) {
  run_eagerly(attention_ops::BlockMaskOperation(out, queries, keys, options), stream);
}

}  // namespace warploom
