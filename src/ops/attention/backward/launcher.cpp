// The workspace and the launches of a backward call.
#include "ops/attention/backward/launcher.hpp"

#include <cmath>
#include <numeric>

#include "core/arithmetic.hpp"
#include "expr/table.hpp"
#include "ops/attention/block_mask.hpp"
#include "ops/attention/score_rule.hpp"
#include "plan/single_kernel.hpp"
#include "runtime/kernel_views.hpp"

namespace warploom::attention_ops {
namespace {

using device::kSlotBlock;

constexpr int kQueryThreads = 2 * kSlotBlock;

int significand_bits(DType type) {
  return type == f32 ? 24 : type == f16 ? 11 : type == bf16 ? 8 : type == i8 ? 7 : type == e4m3 ? 4 : 3;
}

}  // namespace

/// Making one lays out the workspace, whose address may be null.
class BackwardLauncher::Call {
 public:
  Call(const BackwardLauncher& launcher, const BackwardProblem& problem, void* workspace)
      : launcher_(launcher),
        problem_(problem),
        p_(problem.forward),
        by_keys_(transposed(p_)),
        blocks_(p_),
        base_(reinterpret_cast<std::uintptr_t>(workspace)),
        is_fixed_(launcher.term_use(launcher.passes_.back()) == device::kAddFixedTerms) {
    choose_heads_per_tile();
    // The first kernel clears all that comes before the statistics.
    largest_terms_ = take<device::u32>(device::kTargets);
    for (int target = 0; target < device::kTargets; ++target) {
      if (is_summed(target))
        target_sums_[target] = take<float>(problem.targets[target]->element_count() * (is_fixed_ ? 2 : 1));
    }
    for (std::size_t i = 0; i < launcher.passes_.size() && !p_.traits.ragged; ++i)
      queues_[i] = take<device::WorkQueue>(1);
    cleared_bytes_ = bytes_;

    const std::int64_t capacity = p_.queries.capacity;
    slots_.per_batch = p_.queries.packed ? kSlotBlock : round_up(capacity, kSlotBlock);
    slots_.per_head = p_.batch * slots_.per_batch + (p_.queries.packed ? round_up(capacity, kSlotBlock) : 0);
    slots_.statistics = take<float>(3 * slots_.per_head * p_.heads);
    if (sums_queries())
      slots_.sums = take<float>(slots_.per_head * p_.heads * round_up<int>(p_.traits.key_channels, 64));
    if (problem.sinks) sink_parts_ = take<float>(query_blocks());
    for (int which = 0; which < 2; ++which) {
      const Tensor& gradient = which == 0 ? problem.k : problem.v;
      const Dims shape{gradient.size(0), gradient.size(1), by_keys_.heads, round_up(gradient.size(3), 2)};
      if (gradient.size(2) != by_keys_.heads)
        parts_[which] = Tensor(take<float>(Tensor(nullptr, f32, shape).element_count()), f32, shape, p_.device());
    }
    block_memory_ = take<std::byte>(static_cast<std::int64_t>(blocks_.bytes()));
    if (!p_.traits.ragged) return;
    const auto take_queue = [&](const Problem& side, const TileShape& tile) {
      return take<std::byte>(static_cast<std::int64_t>(queue_bytes(side, tile)));
    };
    for (std::size_t i = 0; const Pass& pass : launcher.passes_) queues_[i++] = take_queue(side_of(pass), pass.tile);
    query_queue_ = take_queue(p_, kQueryTile);
  }

  /// With room to align the start.
  std::size_t bytes() const { return bytes_ + kAlignment; }

  void launch(std::span<const Kernel> kernels, cuda::Stream stream) {
    helpers_ = kernels.subspan(launcher_.passes_.size());
    stream_ = stream;
    factor_ = factor();
    const device::Strided block_mask = blocks_.prepare(kernels, block_memory_, stream);
    if (p_.traits.ragged) prepare_queue(helpers_[kQueue], p_, kQueryTile, query_queue_, stream, true);
    if (problem_.traits.stores_bias) sum({}, *problem_.targets[device::kBiasTarget]);
    const device::QueryArguments queries{
        .scores = p_.heads == 0 ? device::ForwardArguments{} : forward_arguments(p_, launcher_.gpu_, query_queue_),
        .seed = by_position(problem_.seed),
        .lse_seed = by_head(problem_.lse_seed),
        .gradient = by_position(problem_.q),
        .encoding = encoding(0),
        .slots = slots_,
        .factor = factor_,
        .sink_parts = sink_parts_,
        .cleared = reinterpret_cast<device::u64*>(largest_terms_),
        .cleared_words = static_cast<std::int64_t>(cleared_bytes_ / 8)};
    if (query_blocks() == 0) return clear_all();
    const LaunchShape query_shape{query_blocks(), kQueryThreads, kQueryThreads / 32 * sizeof(float)};
    helpers_[kPrepare].launch(query_shape, queries, stream);
    for (std::size_t i = 0; const Pass& pass : launcher_.passes_) {
      if (p_.traits.ragged) prepare_queue(helpers_[kQueue], side_of(pass), pass.tile, queues_[i], stream, true);
      if (const std::int64_t tiles = tile_count(side_of(pass), pass.tile); tiles > 0)
        launcher_.launch_pass(i, problem_, pass_arguments(pass, queues_[i], block_mask), tiles, kernels[i], stream);
      ++i;
    }
    if (sums_queries()) helpers_[kRound].launch(query_shape, queries, stream);
    finish_sums();
  }

 private:
  static constexpr std::size_t kAlignment = 256;
  static constexpr TileShape kQueryTile{.rows = kSlotBlock};

  template <class T>
  T* take(std::int64_t count) {
    const std::uintptr_t address = round_up(base_, kAlignment) + bytes_;
    bytes_ += round_up(count * sizeof(T), kAlignment);
    return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr): the base may be null.
  }

  const Problem& side_of(const Pass& pass) const { return pass.tile.transposed ? by_keys_ : p_; }
  device::Encoding encoding(int which) const { return encoding_of(problem_.scales, problem_.amax, which); }
  bool sums_queries() const { return launcher_.passes_[0].sums_queries; }
  int query_blocks() const { return static_cast<int>(tile_count(p_, kQueryTile)); }
  bool is_summed(int target) const {
    return problem_.targets[target] && !(target == device::kBiasTarget && problem_.traits.stores_bias);
  }
  int group_of(const Tensor& tensor) const {
    return static_cast<int>(p_.heads / std::max<std::int64_t>(tensor.size(2), 1));
  }

  /// Roughly what the keys' gradients take on an H100, in microseconds. A tile that has a whole group of heads adds
  /// them up for free, but there have to be enough tiles.
  double time_with(int heads_per_tile) const {
    const double channels = p_.traits.key_channels + p_.traits.value_channels, workers = launcher_.gpu_.multiprocessors;
    const double tiles = static_cast<double>(tile_count(by_keys_, {.rows = kSlotBlock})) / heads_per_tile;
    const double queries = p_.queries.packed ? 3.0 * p_.queries.capacity / std::max(p_.batch, 3) : p_.queries.capacity;
    const double longest = 3 + 1.3e-4 * channels * heads_per_tile *
                                   std::min(queries, 1.0 * p_.window_left + p_.window_right + 2 * kSlotBlock);
    const bool is_uneven =
        p_.traits.has_left_window != p_.traits.has_right_window || p_.traits.ragged || p_.traits.mask_mod;
    const double waves = is_uneven ? std::max(0.55 * tiles / workers + 0.2, 1.0) : std::ceil(tiles / workers);
    const bool has_parts = heads_per_tile != group_of(p_.k) || heads_per_tile != group_of(p_.v);
    return waves * longest + (has_parts ? 8 + 4e-6 * tiles * kSlotBlock * channels : 0);
  }

  void choose_heads_per_tile() {
    const int group = heads_per_tile_ = std::max(std::gcd(group_of(p_.k), group_of(p_.v)), 1);
    for (int heads = std::min(group / 2, 64); heads > 0 && !p_.traits.batch_invariant; --heads) {
      if (group % heads == 0 && time_with(heads) < time_with(heads_per_tile_)) heads_per_tile_ = heads;
    }
    if (launcher_.heads_per_tile_ != 0) heads_per_tile_ = std::gcd(group, launcher_.heads_per_tile_);
    by_keys_.heads = p_.heads / heads_per_tile_;
  }

  float factor() const {
    return static_cast<float>(
        score_unit(p_) *
        launcher_.derivative_.second.evaluate(
            {{"scale", p_.scale}, {"softcap", p_.softcap}, {"scale_over_softcap", p_.scale / p_.softcap}}));
  }

  /// The logarithm of how many terms one element may get, or more.
  int headroom(int target) const {
    double terms = 1.0 * p_.heads * p_.q.size(0) * p_.q.size(1) * p_.keys.longest * 16;
    if (target >= device::kBiasTarget)
      terms /= static_cast<double>(p_.queries.packed ? 1 : problem_.targets[target]->element_count());
    return std::clamp(std::ilogb(terms + 1) + 1, 1, 56);
  }

  device::PassArguments pass_arguments(const Pass& pass, void* queue, device::Strided block_mask) const {
    const auto grouped = [&](const Tensor& tensor) { return device::Grouped{by_position(tensor), group_of(tensor)}; };
    device::PassArguments arguments{.scores = forward_arguments(side_of(pass), launcher_.gpu_, queue),
                                    .owned = {grouped(p_.q), grouped(problem_.seed)},
                                    .streamed = {grouped(p_.k), grouped(p_.v)},
                                    .results = {grouped(problem_.q)},
                                    .encodings = {encoding(0)},
                                    .dots_amax = encoding_of({}, problem_.amax, 3).amax,
                                    .slots = slots_,
                                    .heads_per_tile = 1,
                                    .factor = factor_,
                                    .largest_terms = largest_terms_};
    for (int which = 0; problem_.traits.multiplies_codes && which < 4; ++which) {
      const Coded& own = problem_.codes[which];
      arguments.scales[which] = {own.scales ? by_position(*own.scales) : device::Strided{}, group_of(own.codes)};
    }
    if (pass.tile.transposed) {
      std::swap(arguments.owned, arguments.streamed);
      std::swap(block_mask.row, block_mask.column);
      arguments.heads_per_tile = heads_per_tile_;
      arguments.scores.key_group = 1;
      // These tiles are long, so a section needs two waves of them to even out its end, whether or not it fits L2.
      if (arguments.scores.section_keys != 0)
        arguments.scores.section_keys = 2 * launcher_.gpu_.multiprocessors * kSlotBlock;

      for (int which = 0; which < 2; ++which) {
        device::Grouped& result = arguments.results[which] =
            grouped(parts_[which].value_or(which == 0 ? problem_.k : problem_.v));
        arguments.encodings[which] = encoding(1 + which);
        result.is_partial = parts_[which] ? 1 : 0;
        if (p_.keys.packed) result.view.batch = 0;
      }
    }
    arguments.scores.block_mask = block_mask;
    for (int target = 0; target < device::kTargets; ++target) {
      if (!problem_.targets[target]) continue;
      const Tensor& gradient = *problem_.targets[target];
      arguments.targets[target] =
          as_table(is_summed(target) ? Tensor(target_sums_[target], f32, gradient.shape()) : gradient);
      arguments.headroom[target] = headroom(target);
    }
    return arguments;
  }

  void sum(device::SumArguments arguments, const Tensor& out) const {
    if (out.element_count() == 0) return;
    const Tensor rows = with_rank(out, 4);
    arguments.out = as_table(rows);
    arguments.out_bits = significand_bits(out.dtype());
    helpers_[kSum].launch(
        warp_per_task(rows.element_count() / rows.size(3) * divide_up(rows.size(3), kSumRun), p_.device()), arguments,
        stream_);
  }

  void clear_all() const {
    for (const std::optional<Tensor>& gradient :
         {std::optional(problem_.k), std::optional(problem_.v), problem_.sinks}) {
      if (gradient) sum({}, *gradient);
    }
    for (int target = 0; target < device::kTargets; ++target) {
      if (is_summed(target)) sum({}, *problem_.targets[target]);
    }
  }

  void finish_sums() const {
    for (int which = 0; which < 2; ++which) {
      if (!parts_[which]) continue;
      const Tensor& gradient = which == 0 ? problem_.k : problem_.v;
      device::SumArguments arguments{.parts = as_table(*parts_[which]),
                                     .term_stride = parts_[which]->stride(2),
                                     .terms = static_cast<int>(by_keys_.heads / gradient.size(2)),
                                     .encoding = encoding(1 + which)};
      arguments.parts.strides[2] *= arguments.terms;
      sum(arguments, gradient);
    }
    if (problem_.sinks)
      sum({.parts = {sink_parts_, {}, {0, 0, 0, 1}}, .term_stride = p_.heads, .terms = query_blocks() / p_.heads},
          *problem_.sinks);
    for (int target = 0; target < device::kTargets; ++target) {
      if (!is_summed(target)) continue;
      const Tensor& gradient = *problem_.targets[target];
      sum({.parts = as_table(with_rank(Tensor(target_sums_[target], f32, gradient.shape()), 4)),
           .terms = 1,
           .largest_term = is_fixed_ ? largest_terms_ + target : nullptr,
           .headroom = headroom(target)},
          gradient);
    }
  }

  const BackwardLauncher& launcher_;
  const BackwardProblem& problem_;
  const Problem& p_;
  Problem by_keys_;  ///< Its `heads` counts tiles.
  DerivedBlocks blocks_;
  std::uintptr_t base_;
  bool is_fixed_;
  int heads_per_tile_ = 1;

  std::size_t bytes_ = 0, cleared_bytes_ = 0;
  device::u32* largest_terms_ = nullptr;
  std::array<float*, device::kTargets> target_sums_{};
  std::array<void*, 3> queues_{};
  device::QuerySlots slots_{};
  float* sink_parts_ = nullptr;
  std::array<std::optional<Tensor>, 2> parts_;  ///< Of the gradients of K and V, if a tile has only some of a group.
  void *block_memory_ = nullptr, *query_queue_ = nullptr;

  std::span<const Kernel> helpers_;
  cuda::Stream stream_{};
  float factor_ = 0;
};

std::size_t BackwardLauncher::workspace_size(const Operation& operation) const {
  return Call(*this, as_backward(operation), nullptr).bytes();
}

void BackwardLauncher::launch(const Operation& operation, std::span<const Kernel> kernels, void* workspace,
                              cuda::Stream stream) const {
  Call(*this, as_backward(operation), workspace).launch(kernels, stream);
}

}  // namespace warploom::attention_ops
