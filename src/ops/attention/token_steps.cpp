// Prefill's share of `paged_attention`'s fused steps. They run once for each token here, where the forward kernel would
// repeat them for each tile.
#include "core/arithmetic.hpp"
#include "ops/attention/engines.hpp"
#include "runtime/kernel_views.hpp"

namespace warploom::attention_ops {
namespace {

class TokenStepLauncher final : public Launcher {
 public:
  TokenStepLauncher(std::unique_ptr<Launcher> forward, const Traits& traits)
      : forward_(std::move(forward)), traits_(traits) {}

  std::vector<KernelSource> sources() const override {
    std::vector<KernelSource> sources = forward_->sources();
    if (traits_.appends) sources.push_back(cache_ops::append_source(traits_, traits_.tokens));
    if (traits_.transforms_queries) {
      sources.push_back(rope_ops::rotate_source(traits_.element, traits_.key_channels, traits_.tokens,
                                                traits_.format == CacheFormat::int4));
    }
    return sources;
  }

  std::size_t workspace_size(const Operation& operation) const override {
    return as_problem(operation).rotated_query_bytes() + forward_->workspace_size(operation);
  }

  void launch(const Operation& operation, std::span<const Kernel> kernels, void* workspace,
              cuda::Stream stream) const override {
    const Problem& problem = as_problem(operation);
    const Problem rotated = problem.with_rotated_queries(workspace);
    if (traits_.appends) {
      cache_ops::launch_append(kernels[kernels.size() - (traits_.transforms_queries ? 2 : 1)],
                               problem.append_arguments(), problem.device(), stream);
    }
    if (traits_.transforms_queries)
      rope_ops::launch_rotate(kernels.back(), problem.rotate_arguments(rotated.q), problem.device(), stream);
    forward_->launch(rotated, kernels, static_cast<std::byte*>(workspace) + problem.rotated_query_bytes(), stream);
  }

 private:
  std::unique_ptr<Launcher> forward_;
  Traits traits_;
};

}  // namespace

device::AppendArguments Problem::append_arguments() const {
  device::AppendArguments arguments{steps->batch, pools, steps->keys_and_values};
  arguments.batch.error_flag = arguments.cache.error_flag = index_error_flag(device());
  arguments.batch.skip_up_to = decode_up_to;
  return arguments;
}

device::RotateArguments Problem::rotate_arguments(const Tensor& rotated) const {
  return {append_arguments().batch, steps->queries, by_position(rotated), steps->keys_and_values.rope};
}

std::unique_ptr<Launcher> with_token_steps(std::unique_ptr<Launcher> forward, const Traits& traits) {
  if (!traits.appends && !traits.transforms_queries) return forward;
  return std::make_unique<TokenStepLauncher>(std::move(forward), traits);
}

}  // namespace warploom::attention_ops
