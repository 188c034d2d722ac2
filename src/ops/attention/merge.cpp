// merge_attention.
#include <algorithm>
#include <cfloat>
#include <cmath>

#include "core/arithmetic.hpp"
#include "core/elements.hpp"
#include "core/threads.hpp"
#include "ops/attention/merge_arguments.cuh"
#include "ops/attention/problem.hpp"
#include "plan/built_plan.hpp"
#include "plan/single_kernel.hpp"
#include "runtime/kernel_views.hpp"

namespace warploom {
namespace {

class MergeOperation final : public SingleKernelOperation {
 public:
  MergeOperation(const AttentionState& merged, const AttentionState& first, const AttentionState& second) {
    const Checker check(family().name, first.out.device());
    rope_ops::check_activation_type(check, "the first output", first.out);
    rope_ops::check_token_shape(check, "the first output", first.out, true, "no batch axis");
    const DType type = first.out.dtype();
    const std::int64_t channels = first.out.size(-1);
    if (first.out.element_count() / channels > INT32_MAX)
      check.expected("the first output", first.out, "under 2^31 rows");
    const AttentionShapes shapes = attention_ops::result_shapes(first.out, channels);
    check.input("the first lse", first.lse, {shapes.statistics_type}, shapes.statistics);
    check.input("the second output", second.out, {type}, shapes.out);
    check.input("the second lse", second.lse, {shapes.statistics_type}, shapes.statistics);
    check.output("the merged output", merged.out, type, shapes.out);
    check.output("the merged lse", merged.lse, shapes.statistics_type, shapes.statistics);
    check.outputs_apart({{"the merged output", &merged.out}, {"the merged lse", &merged.lse}},
                        {{"the first output", &first.out},
                         {"the first lse", &first.lse},
                         {"the second output", &second.out},
                         {"the second lse", &second.lse}});
    states_ = {merged, first, second};
    bool chunked = channels * size_of(type) % 16 == 0;
    for (AttentionState& state : states_) {
      state = {with_rank(state.out, 4), with_rank(state.lse, 3)};
      chunked &= has_aligned_rows(state.out, 16);
    }
    traits_ = {static_cast<std::uint16_t>(channels), static_cast<std::uint8_t>(chunked ? 16 / size_of(type) : 1), type};
  }

  const Family& family() const override {
    static const Family family = family_named("merge_attention");
    return family;
  }

  Device device() const override { return out().device(); }
  Signature signature() const override { return Signature(traits_); }
  std::string describe() const override {
    return fmt::format("{}, {} channels", name_of(traits_.type), traits_.channels);
  }
  bool empty() const override { return out().element_count() == 0; }

  void run_reference() const override {
#pragma omp parallel for num_threads(loop_threads())
    for (int row = 0; row < rows(); ++row)
      merge_row(row / out().size(2) / out().size(1), row / out().size(2) % out().size(1), row % out().size(2));
  }

  KernelSource source() const override {
    return KernelSource("attention_merge", "ops/attention/merge_kernel.cuh")
        .type("Element", traits_.type)
        .constant("kChannels", traits_.channels)
        .constant("kStep", traits_.step);
  }

  void launch(const Kernel& kernel, cuda::Stream stream) const override {
    const auto state = [&](int i) { return device::MergeState{by_position(states_[i].out), by_head(states_[i].lse)}; };
    kernel.launch(warp_per_task(divide_up(out().element_count(), 32 * traits_.step), device()),
                  device::MergeArguments{state(0), state(1), state(2), rows(), static_cast<int>(out().size(1)),
                                         static_cast<int>(out().size(2))},
                  stream);
  }

 private:
  const Tensor& out() const { return states_[0].out; }
  int rows() const { return static_cast<int>(out().element_count() / traits_.channels); }

  void merge_row(std::int64_t batch, std::int64_t position, std::int64_t head) const {
    const auto lse = [&](int i) { return get(states_[i].lse, batch, head, position); };
    const double top = std::max({lse(1), lse(2), -DBL_MAX}),
                 total = top + std::log(std::exp(lse(1) - top) + std::exp(lse(2) - top));
    put(total, states_[0].lse, batch, head, position);
    for (int c = 0; c < traits_.channels; ++c) {
      const auto share = [&](int i) {
        return lse(i) == -INFINITY ? 0 : std::exp(lse(i) - total) * get(states_[i].out, batch, position, head, c);
      };
      put(share(1) + share(2), out(), batch, position, head, c);
    }
  }

  struct {
    std::uint16_t channels;
    std::uint8_t step;
    DType type;
  } traits_{};
  std::array<AttentionState, 3> states_;  ///< Merged, first and second.
};

}  // namespace

void merge_attention(const AttentionState& merged, const AttentionState& first, const AttentionState& second,
                     Stream stream) {
  run_eagerly(MergeOperation(merged, first, second), stream);
}

}  // namespace warploom
