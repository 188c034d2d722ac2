#include "ops/attention/forward_launch.hpp"

#include <numbers>

#include "core/arithmetic.hpp"
#include "core/checker.hpp"
#include "expr/program.hpp"
#include "expr/table.hpp"
#include "ops/attention/score_rule.hpp"
#include "runtime/kernel_views.hpp"
#include "runtime/tensor_map.hpp"

namespace warploom::attention_ops {
namespace {

constexpr int kQueueThreads = 256;

device::ScoreTensor score_tensor(const std::optional<Tensor>& tensor) {
  return {by_head(tensor), tensor && has_aligned_rows(*tensor, 2 * size_of(tensor->dtype())) ? 1 : 0};
}

device::LengthSource length_source(const Lengths& side) {
  return {int_vector(side.lengths), int_vector(side.offsets), side.capacity, side.longest, side.packed ? 1 : 0};
}

std::int64_t block_count(const Problem& problem, int rows) {
  const std::int64_t capacity = problem.queries.capacity;
  // Each packed sequence, and the unowned rows at either end, can end in a partial block.
  return problem.queries.packed ? std::min(capacity, capacity / rows + problem.batch + 2)
                                : problem.batch * divide_up(capacity, rows);
}

}  // namespace

void TileShape::slice(int channels, int limit, int multiple) {
  slice_channels = round_up(divide_up(channels, divide_up(channels, limit)), multiple);
  slices = divide_up(channels, slice_channels);
}

void TileShape::slice_values(const Traits& traits, int limit) {
  slice(traits.value_channels, limit, traits.format != CacheFormat::plain ? 64 : is_code(traits.element) ? 32 : 16);
}

int TileShape::staged_bytes() const {
  const int element = staged == device::kStagedBias ? 2 : staged == device::kStagedMask ? 1 : 0;
  return (transposed ? keys : rows) * round_up((transposed ? rows : keys) * element, 128);
}

void TileShape::require_fit_to_blocks(const Traits& traits, const Knobs& knobs) const {
  knobs.require(!traits.follows_blocks() || (kMaskBlock % rows == 0 && kMaskBlock % keys == 0),
                "with a mask, its tiles have to divide 128");
}

KernelSource row_source(std::string_view name, std::string_view file, const Traits& traits, const TileShape& tile) {
  KernelSource source(name, file);
  return cache_ops::add_cache_config(source, traits)
      .type("Sink", traits.sink_type)
      .constant("kBlockKeys", tile.keys)
      .constant("kHasLeftWindow", traits.has_left_window)
      .constant("kChunkedOutput", traits.chunked_output)
      .constant("kRagged", traits.ragged)
      .constant("kDropout", int{traits.dropout})
      .constant("kHasSinks", traits.has_sinks)
      .constant("kHasStatistics", traits.has_statistics);
}

KernelSource forward_source(std::string_view name, std::string_view file, const Traits& traits, const TileShape& tile) {
  KernelSource source = row_source(name, file, traits, tile);
  return add_mask_rule(source, traits.mask_mod, traits.score_mod.tables())
      .type("Output", traits.out_type)
      .constant("kEncodes", traits.encodes)
      .constant("kInterleaved", traits.interleaved)
      .constant("kInterleavedOutput", traits.interleaved_output)
      .constant("kScaling", int{traits.scaling})
      .constant("kPlainScores", leaves_factor_out(traits) && !traits.has_softcap)
      .constant("kTransposed", tile.transposed)
      .constant("kHasBlockMask", traits.follows_blocks())
      .constant("kStaged", tile.staged)
      .constant("kSlices", tile.slices)
      .type("Bias", traits.bias_type)
      .type("Slope", traits.slope_type)
      .type("Math", traits.element == f32 ? "PreciseMath" : "FastMath")
      .constant("kSliceChannels", tile.slice_channels)
      .constant("kHasScoreMod", static_cast<bool>(traits.score_mod))
      .constant("kHasBias", traits.has_bias)
      .constant("kHasMask", traits.has_mask)
      .constant("kHasAlibi", traits.has_alibi)
      .function(ExprProgram(score_body(traits)).device_function("score_rule"));
}

device::StagedScores staged_scores(const Problem& problem, const TileShape& tile) {
  if (tile.staged == device::kStagedNothing) return {};
  const Tensor scores = without_repeats(*(tile.staged == device::kStagedBias ? problem.bias : problem.mask));
  return {make_tensor_map(scores, {1, 1, tile.transposed ? tile.keys : tile.rows, 128 / size_of(scores.dtype())}),
          scores.size(0) > 1 ? 1 : 0, scores.size(1) > 1 ? 1 : 0};
}

Problem transposed(Problem problem) {
  std::swap(problem.queries, problem.keys);
  std::swap(problem.window_left, problem.window_right);
  for (std::optional<Tensor>* tensor : {&problem.bias, &problem.mask, &problem.dropout_mask}) {
    if (*tensor) *tensor = (*tensor)->transpose(2, 3);
  }
  return problem;
}

device::BatchLengths batch_lengths(const Problem& p) {
  return {length_source(p.queries), length_source(p.keys), p.batch, p.decode_up_to};
}

device::ForwardArguments forward_arguments(const Problem& p, const GpuInfo& gpu, void* queue) {
  const double unit = score_unit(p);
  const int key_bytes = (p.traits.key_channels + p.traits.value_channels) * size_of(p.traits.element);
  const bool equal_tiles =
      p.traits.has_left_window == p.traits.has_right_window && !p.traits.mask_mod && !p.traits.has_block_mask;
  device::ForwardArguments arguments{
      .cache = {p.pools.keys, p.pools.values, p.traits.ragged ? index_error_flag(p.device()) : nullptr},
      .q = by_position(p.q),
      .out = by_position(p.out),
      .lse = by_head(p.lse),
      .row_max = by_head(p.row_max),
      .row_sum = by_head(p.row_sum),
      .alibi_slopes = by_head(p.alibi_slopes),
      .sinks = by_head(p.sinks),
      .bias = score_tensor(p.bias),
      .mask = score_tensor(p.mask),
      .dropout = {.seed = p.dropout_seed,
                  .mask = score_tensor(p.dropout_mask),
                  .threshold = p.dropout_threshold() << 16,
                  .scale = static_cast<float>(p.dropout_scale())},
      .scalars = {.scale = static_cast<float>(p.scale),
                  .softcap = static_cast<float>(p.softcap),
                  .scale_over_softcap = static_cast<float>(p.scale / p.softcap),
                  .unit = static_cast<float>(unit),
                  .log2_unit = static_cast<float>(unit * std::numbers::log2e)},
      .encoding = encoding_of(p.out_scale, p.amax, 0),
      .weights_amax = encoding_of({}, p.amax, 1).amax,
      .queue = static_cast<device::WorkQueue*>(queue),
      .batch = p.batch,
      .heads = p.heads,
      .queries = p.queries.capacity,
      .keys = p.keys.capacity,
      .key_group = static_cast<int>(p.heads / p.k.size(2)),
      .value_group = static_cast<int>(p.heads / p.v.size(2)),
      .window_left = p.window_left,
      .window_right = p.window_right,
      .top_left = p.top_left ? 1 : 0,
      // Tiles of equal cost gain nothing from sorting, so they go a head at a time.
      .section_keys = equal_tiles ? 0 : gpu.l2_bytes / 2 / key_bytes,
  };
  for (int which = 0; which < 3; ++which) {
    if (p.scales[which]) arguments.scales[which] = by_position(*p.scales[which]);
  }
  std::ranges::transform(p.tables, arguments.tables, as_table);
  return arguments;
}

std::int64_t tile_count(const Problem& problem, const TileShape& tile) {
  return block_count(problem, tile.rows) * problem.heads * tile.slices;
}

KernelSource queue_source(const Traits& traits) {
  // Only what it reads, so that most plans share one.
  return KernelSource("attention_queue", "ops/attention/queue_kernel.cuh")
      .constant("kThreads", kQueueThreads)
      .constant("kRagged", true)
      .constant("kRaggedQueries", true)
      .constant("kPageSize", traits.paged() ? 1 : 0)
      .constant("kAppends", traits.appends);
}

std::size_t queue_bytes(const Problem& problem, const TileShape& tile) {
  return sizeof(device::WorkQueue) +
         (problem.traits.ragged ? block_count(problem, tile.rows) * sizeof(device::Sequence) : 0);
}

void prepare_queue(const Kernel& kernel, const Problem& problem, const TileShape& tile, void* queue,
                   cuda::Stream stream, bool for_gradients) {
  const device::QueueArguments arguments{
      .queue = static_cast<device::WorkQueue*>(queue),
      .error_flag = index_error_flag(problem.device()),
      .lengths = problem.traits.ragged ? batch_lengths(problem) : device::BatchLengths{},
      .block_rows = tile.rows,
      .checks_both_sides = for_gradients || problem.traits.scaling == device::kByBlock ? 1 : 0};
  kernel.launch({.threads = kQueueThreads, .shared_bytes = kQueueThreads / 32 * sizeof(int)}, arguments, stream);
}

}  // namespace warploom::attention_ops
