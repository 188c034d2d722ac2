#include "graph/tuning.hpp"

#include <algorithm>
#include <bit>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "plan/engine.hpp"

namespace warploom::graph {
namespace {

using device::kMostFusedThreads, device::kMostClusterBlocks;

/// A finishing kernel reads this many partial totals in one round of loads.
constexpr std::int64_t kMostParts = 4096;

int bits_for(std::int64_t count) {
  return std::bit_width(static_cast<std::uint64_t>(std::max<std::int64_t>(count, 1) - 1));
}

/// Whether the offset is the number of the point in the kernel's space.
bool is_row_major(const Program& program, const Access& access) {
  return access.guards.empty() && access.grain == Grain{} &&
         access.offset == linearise(coordinates_for(3), program.extents);
}

/// Settles what is constant, and drops what is implied.
std::optional<std::vector<Multiple>> left_for_calls(const std::vector<Multiple>& needs) {
  std::vector<Multiple> left;
  for (const Multiple& need : needs) {
    const auto implies = [&](const Multiple& other) { return other.value == need.value && other.of >= need.of; };
    if (need.value.constant().value_or(0) % need.of != 0) return std::nullopt;
    if (!need.value.constant() && need.of > 1 && std::ranges::none_of(left, implies)) left.push_back(need);
  }
  return left;
}

}  // namespace

AccessPattern pattern_in(const Tuning& tuning, const Program& program, const Access& access, const Buffer& buffer) {
  std::vector<Multiple> needs;
  if (tuning.form.alignment == Form::kAligned) return pattern_of(access, buffer, tuning.tile_rows, tuning.width, needs);
  const bool staged =
      tuning.tile_rows > 1 && access.grain == Grain{} && (~access.offset.coordinates() & (kOnRow | kOnColumn)) == 0;
  if (staged && is_contiguous(access, kRow)) return {tuning.tile_rows, 1, device::kDown};
  if (staged || (tuning.form.alignment == Form::kSkewed && is_row_major(program, access)))
    return {1, tuning.width, device::kAcross};
  const auto span = [](int grain, int width) { return grain == 0 ? width : std::min(grain, width); };
  return {span(access.grain.rows, tuning.tile_rows), span(access.grain.columns, tuning.width)};
}

Tuner::Tuner(const Program& program, std::span<const Buffer> buffers, const GpuInfo& gpu, const Config& knobs,
             bool batch_invariant)
    : program_(program),
      gpu_(gpu),
      knobs_(knobs),
      batch_invariant_(batch_invariant),
      blocks_(program.has_blocks()),
      column_shares_(program.has_share(true)),
      total_shares_(program.has_share(false)),
      block_columns_(program.largest_block().columns) {
  std::vector<const Access*> accesses;
  const auto include = [&](const Access& access, bool loaded) {
    if ((access.offset.coordinates() & kOnColumn) == 0 && !program.tiled) return;
    accesses.push_back(&access);
    const bool shared =
        program.extents[kRow].constant() != 1 && (access.offset.coordinates() & (kOnBatch | kOnRow)) == 0;
    shared_loads_ += shared && loaded ? 1 : 0;
    if (shared || access.grain != Grain{} || (access.offset.coordinates() & kOnColumn) == 0) return;
    const int size = size_of(buffers[access.buffer].dtype);
    if (loaded) held_bytes_ += size;
    // A thread that stored 32 bytes would write each sector in two halves.
    if (size == 4 && !blocks_) width_ = 4;
  };
  for (const Step& step : program.steps) {
    if (step.kind == Step::Kind::load) include(step.access, true);
  }
  for (const Store& store : program.stores) include(store.access, false);

  // A block's scale costs a thread as much as several elements do.
  if (block_columns_ >= 16 && !program.tiled) width_ = 16;

  const int rows = program.tiled ? width_ : 1;
  std::vector<Multiple> aligned{{program.extents[kColumn], width_}, {program.extents[kRow], rows}}, skewed;
  for (const Access* access : accesses) {
    const Buffer& buffer = buffers[access->buffer];
    pattern_of(*access, buffer, rows, width_, aligned);
    if (is_row_major(program, *access))
      skewed.push_back({Index::symbol(buffer.symbol), std::min(width_ * size_of(buffer.dtype), 16), true});
  }
  // Threads that each took several columns of many strided loads would spread each load over a line apiece.
  const auto is_strided = [](const Access* access) {
    return access->grain == Grain{} && !is_contiguous(*access, kColumn);
  };
  const bool is_scattered =
      !program.tiled && !blocks_ && !program.reduces_rows && std::ranges::count_if(accesses, is_strided) > 8;
  if (!program.vertical && !(program.finishes && program.reduces_rows) && !is_scattered) {
    needs_[Form::kAligned] = left_for_calls(aligned);
    // Under a skew, which thread has a column depends on the row.
    const bool columns_are_free = !program.tiled && !blocks_ && !column_shares_ && !batch_invariant;
    if (columns_are_free && !skewed.empty()) needs_[Form::kSkewed] = left_for_calls(skewed);
  }
  for (const Form::Alignment alignment : {Form::kAligned, Form::kSkewed, Form::kUnaligned}) {
    for (const Form::Length length : {Form::kShort, Form::kLong}) {
      const Tuning own = tuning({alignment, length});
      const int threads =
          length == Form::kShort ? own.row_threads : kMostFusedThreads * (own.clustered ? kMostClusterBlocks : 1);
      capacities_[alignment][length] =
          std::int64_t{threads} * own.vectors * own.width - (alignment == Form::kSkewed ? own.width - 1 : 0);
    }
  }
}

Form::Length Tuner::length_for(Form::Alignment alignment, std::int64_t columns) const {
  if (!program_.reduces_rows) return Form::kShort;
  if (program_.vertical || program_.finishes) return Form::kStreamed;
  const auto& capacities = capacities_[alignment];
  return columns <= capacities[Form::kShort]  ? Form::kShort
         : columns <= capacities[Form::kLong] ? Form::kLong
                                              : Form::kStreamed;
}

Form Tuner::form_for(const std::int64_t* symbols) const {
  // Each `of` is a power of two.
  const auto holds = [&](const Multiple& need) { return (need.value.evaluate(symbols) & (need.of - 1)) == 0; };
  const auto first =
      std::ranges::find_if(needs_, [&](const auto& needs) { return needs && std::ranges::all_of(*needs, holds); });
  const auto alignment = static_cast<Form::Alignment>(first - needs_.begin());
  return {alignment, length_for(alignment, program_.extents[kColumn].evaluate(symbols))};
}

std::vector<Form> Tuner::likely_forms() const {
  std::vector<Form> forms;
  for (const Form::Alignment alignment : {Form::kAligned, Form::kSkewed, Form::kUnaligned}) {
    const std::optional<std::vector<Multiple>> needs =
        alignment == Form::kUnaligned ? std::vector<Multiple>() : needs_[alignment];
    if (!needs) continue;
    const std::int64_t most = capacities_[alignment][Form::kLong];
    for (const std::int64_t columns : {std::int64_t{1}, most, most + 1}) {
      const Form form{alignment, length_for(alignment, program_.extents[kColumn].constant().value_or(columns))};
      if (forms.empty() || forms.back().number() != form.number()) forms.push_back(form);
    }
    if (std::ranges::all_of(*needs, &Multiple::is_address)) break;
  }
  return forms;
}

Tuning Tuner::tuning(Form form) const {
  Knobs knobs("fused", knobs_);
  const auto choose_flag = [&](const char* name, bool preferred) {
    return knobs.choose(name, preferred ? 1 : 0, 0, 1) != 0;
  };
  const bool rows = program_.reduces_rows, is_long = form.length == Form::kLong,
             aligned = form.alignment == Form::kAligned;
  Tuning t{form};
  // Single elements keep unaligned access coalesced. Blocks need the usual tiles, and so does a sum whose bits must not
  // depend on the alignment.
  t.ragged = form.alignment == Form::kSkewed ||
             (!aligned && (program_.tiled || blocks_ || (batch_invariant_ && needs_[Form::kAligned])));
  t.width = aligned || t.ragged ? width_ : 1;
  t.tile_rows = program_.tiled ? t.width : 1;
  t.masked = t.ragged || blocks_;

  int elements = (!rows && !blocks_) || column_shares_ || held_bytes_ > 6 ? 16 : 32;
  if (t.width == 1) elements = rows && !program_.finishes && !column_shares_ ? 16 : 8;
  if (is_long && !column_shares_ && held_bytes_ <= 4) elements *= 2;
  if (program_.steps.size() > 100) elements = std::max(elements / 4, t.width);
  t.vectors = knobs.choose("vectors", elements / t.width, 1, 32);
  if (program_.tiled) t.vectors = 1;
  // A light row kernel is held to 64 registers, or its widest block would have a multiprocessor to itself.
  const bool light = rows && form.length == Form::kShort && aligned && !column_shares_ && held_bytes_ <= 2 &&
                     program_.steps.size() <= 32;
  t.resident_blocks = knobs.choose("resident_blocks", light || program_.tiled ? 2 : 1, 1, 4);

  t.chunks = rows ? form.length == Form::kStreamed : total_shares_ && !column_shares_;
  t.clustered =
      rows && form.length != Form::kShort && !program_.vertical && !program_.finishes && gpu_.architecture >= 90;
  // Each block adds its column sums to the traffic, so there are only as many as run at once.
  t.waves = knobs.choose("waves", column_shares_ && !program_.tiled ? 1 : 0, 0, 64);
  t.rounds = t.waves > 0 || total_shares_ || column_shares_;
  t.interleaved = program_.repeats.constant() != 1 && !t.rounds && !program_.tiled;
  const bool crowded = is_long || (form.alignment == Form::kSkewed && shared_loads_ > 1);
  t.recomputes = choose_flag("recompute", crowded && !column_shares_) && rows && !t.chunks && t.width > 1;
  t.loads_ahead = t.waves > 0 && !t.chunks && aligned && !program_.tiled;
  t.shared_first = choose_flag(
      "shared_first", !rows || (aligned && (form.length == Form::kShort || t.loads_ahead) && shared_loads_ == 1));
  t.least_threads =
      1 << knobs.choose("thread_bits", total_shares_ || program_.vertical || (column_shares_ && !rows) ? 8 : 7, 6, 9);
  t.row_threads = 1 << knobs.choose("row_thread_bits", is_long && !column_shares_ ? 8 : 9, 6, 9);
  knobs.finish();
  return t;
}

Tuner::Launch Tuner::launch(const Tuning& t, const std::int64_t* symbols, int registers) const {
  const auto extent = [&](Coordinate which) { return program_.extents[which].evaluate(symbols); };
  const std::int64_t batch = extent(kBatch), rows = extent(kRow), columns = extent(kColumn);
  const std::int64_t vectors = divide_up(columns + (t.form.alignment == Form::kSkewed ? t.width - 1 : 0), t.width),
                     needed = divide_up(vectors, t.vectors);
  const bool tiled = program_.tiled;

  // Even a short row is read 64 bytes at a time, and a block of columns stays within a warp.
  int across = std::max(
      {bits_for(needed), std::min(bits_for(vectors), t.width == 1 ? 5 : 2), bits_for(block_columns_ / t.width)});
  if (tiled) {
    across = device::kTileLaneBits + device::kTileWarpBits;
  } else if (program_.vertical) {
    across = std::min(bits_for(needed), 6);
  } else if (!program_.reduces_rows) {
    across = std::min(across, column_shares_ ? 5 : bits_for(t.least_threads));
  } else {
    if (!batch_invariant_ && batch * rows <= gpu_.multiprocessors) across = std::max(across, bits_for(vectors));
    across = std::min(across, bits_for(needed > std::int64_t{t.row_threads} * (t.clustered ? kMostClusterBlocks : 1)
                                           ? kMostFusedThreads
                                           : t.row_threads));
  }
  const int lane_bits = tiled ? device::kTileLaneBits : std::min(across, program_.vertical ? 2 : 5);
  const bool one_row = program_.reduces_rows && t.form.length != Form::kShort && !program_.vertical;
  const int threads =
      tiled ? device::kTileThreads : std::max(32 << (across - lane_bits), one_row ? 32 : t.least_threads);

  std::int64_t tiles = std::max<std::int64_t>(divide_up(needed, 1 << across), 1);
  if (program_.reduces_rows) tiles = std::min<std::int64_t>(tiles, t.clustered ? kMostClusterBlocks : 1);
  const int group_rows = (threads >> across) * t.tile_rows;
  std::int64_t groups = divide_up(rows, group_rows);
  if (t.rounds) {
    const int resident = std::clamp(65536 / (round_up(std::max(registers, 1), 8) * threads), 1, 1536 / threads);
    const std::int64_t blocks = t.waves > 0 ? std::int64_t{t.waves} * resident * gpu_.multiprocessors : kMostParts;
    const std::int64_t each =
        std::max<std::int64_t>(blocks / std::max<std::int64_t>(batch_invariant_ ? 1 : batch, 1), 1);
    if (t.chunks && !program_.reduces_rows) tiles = std::min(tiles, each);
    groups = divide_up(groups, std::max<std::int64_t>(divide_up(groups, std::max<std::int64_t>(each / tiles, 1)), 1));
  }
  const std::int64_t period = t.interleaved ? program_.repeat_period.evaluate(symbols) : 1;
  const bool interleaves = t.interleaved && period % group_rows == 0;
  // Threads that are all busy have enough in flight.
  const bool prefetches = 4 * needed <= 3 * (tiles << across);
  const auto divisor = [](std::int64_t value) { return device::Divisor::of(static_cast<int>(value)); };
  const std::int64_t blocks = batch * groups * tiles;
  if (blocks > INT32_MAX)
    reject("Graph: a kernel over {} x {} x {} needs {} blocks; the limit is 2^31 - 1", batch, rows, columns, blocks);

  // A cluster interleaves its blocks, so that all have as much to do.
  const std::int64_t run = t.width << across, tile_step = program_.reduces_rows ? run : run * t.vectors;
  return {{divisor(tiles), divisor(groups), lane_bits, across - lane_bits, prefetches ? 1 : 0,
           divisor(interleaves ? program_.repeats.evaluate(symbols) : 1),
           divisor(interleaves ? period / group_rows : 1), rows, columns, groups * group_rows, tile_step,
           program_.reduces_rows ? run * tiles : run, run * t.vectors * tiles},
          {static_cast<int>(blocks), threads, 0, program_.reduces_rows ? static_cast<int>(tiles) : 1},
          batch};
}

}  // namespace warploom::graph
