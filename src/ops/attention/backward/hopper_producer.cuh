// The shared memory of a pass on Hopper, and the warp that chooses tiles and loads them.
#pragma once

#include "device/pipeline.cuh"
#include "device/tile.cuh"
#include "ops/attention/backward/slots.cuh"
#include "ops/attention/staged_scores.cuh"

namespace warploom::device {

/// Rows of one input. Of FP8 it has the codes, and only if it is `kSummed` the values too.
template <class Config, class Code, int kRowCount, int kDepth, bool kSummed>
class alignas(1024) PassTile {
  static constexpr bool kHasCodes = Config::kMultipliesCodes, kHasValues = kSummed || !kHasCodes;
  using Values = SwizzledTile<typename Config::Element, kRowCount, kDepth>;
  using Codes = SwizzledTile<Code, kRowCount, round_up(kDepth, 32), kDepth <= 64 ? 64 : 128>;
  static constexpr int kValueBytes = kHasValues ? sizeof(Values) : 0;

 public:
  static constexpr int kRows = kRowCount;

  WL_DEVICE const Values& values() const { return *reinterpret_cast<const Values*>(bytes_); }

  /// For the dot products or the flows.
  WL_DEVICE const auto& factor() const {
    return *reinterpret_cast<const Choose<kHasCodes, Codes, Values>*>(bytes_ + (kHasCodes ? kValueBytes : 0));
  }

  template <class Visit>
  WL_DEVICE void for_each_part(const TileMaps& maps, const Visit& visit) {
    if constexpr (kHasCodes) visit(*reinterpret_cast<Codes*>(bytes_ + kValueBytes), maps.codes);
    if constexpr (kHasValues) visit(*reinterpret_cast<Values*>(bytes_), maps.values);
  }

 private:
  // NVRTC 13.0 misplaces what follows a struct that starts with an empty `OptionalArray`.
  u8 bytes_[kValueBytes + (kHasCodes ? sizeof(Codes) : 0)];
};

template <class Config>
struct PassLayout {
  using T = typename Config::Element;
  using Code = typename Config::Code;
  using SeedCode = typename Config::SeedCode;
  static constexpr int kRows = 128, kColumns = Config::kBlockKeys, kWarps = kRows / 16, kThreads = 3 * kWarpgroupSize;
  static constexpr int kStages = Config::kStages, kSecondStages = Config::kSecondStages,
                       kOwnedStages = Config::kOwnedStages;
  static constexpr int kWorkSlots = 4;

  static constexpr bool kStagesScores = Config::kStaged != kStagedNothing;

  struct Shared {
    PassTile<Config, Code, kRows, Config::kFirstDepth, Config::kSumsQueries> first[kOwnedStages];
    PassTile<Config, Code, kColumns, Config::kFirstDepth, true> streamed_first[kStages];
    PassTile<Config, Choose<Config::kTransposed, SeedCode, Code>, kColumns, Config::kSecondDepth, Config::kMakesSecond>
        streamed_second[kSecondStages];
    [[no_unique_address]] OptionalArray<
        PassTile<Config, Choose<Config::kTransposed, Code, SeedCode>, kRows, Config::kSecondDepth, false>,
        Config::kMakesFirst ? kOwnedStages : 0>
        second;
    [[no_unique_address]] OptionalArray<StagedTile<Config, kRows>, kStagesScores ? kStages : 0> staged;
    /// The gradients of the dot products, for the queries' sums, which each need all of the tile's keys.
    [[no_unique_address]] OptionalArray<SwizzledTile<T, kRows, kColumns>, Config::kSumsQueries ? 2 : 0> gradients;
    [[no_unique_address]] OptionalArray<float4[8 * kWarpSize], Config::kSumsQueries ? kWarps : 0> pieces;
    alignas(16) float statistics[kStages][Config::kTransposed ? kColumns * Slots<Config>::kKinds : 4];
    Work work[kWorkSlots];  ///< One for each head of a tile. A negative head ends the kernel.
    KeyStep steps[kStages];
    Pipeline<kWorkSlots> work_pipeline;
    Pipeline<kOwnedStages> owned_pipeline;
    Pipeline<kStages> first_pipeline;
    Pipeline<kSecondStages> second_pipeline;
    ptx::Barrier gradients_full[2], ragged_tile;
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes);
};

template <class Config>
class PassProducer {
  using Layout = PassLayout<Config>;

 public:
  WL_DEVICE PassProducer(const HopperPassArguments& args, typename Layout::Shared& shared)
      : maps_(args), args_(args.pass), shared_(shared) {}

  WL_DEVICE void run() {
    const TileOrder<Config, 0> order(args_.scores, Layout::kRows);
    for (u32 tile = blockIdx.x; tile < order.count(); tile = next_tile()) {
      Work work = order[tile];
      work.head *= args_.heads_per_tile;
      if (Layout::kOwnedStages == 1 && ptx::elect_one()) prefetch_owned(work);
      WL_NO_UNROLL for (int done = 0; done < args_.heads_per_tile; ++done, ++work.head) stream_head(work, done == 0);
    }
    announce({.head = -1}, 0);
  }

 private:
  WL_DEVICE u32 next_tile() const {
    const u32 taken = lane_index() == 0 ? atomicAdd(&args_.scores.queue->tiles_taken, 1) : 0;
    return gridDim.x + warp_uniform(static_cast<int>(taken));
  }

  WL_DEVICE void announce(Work work, int steps) {
    ptx::Barrier& full = work_cursor_.wait_until_empty(shared_.work_pipeline);
    work.key_blocks = steps;
    if (ptx::elect_one()) {
      shared_.work[work_cursor_.stage()] = work;
      full.arrive();
    }
    work_cursor_.advance();
  }

  /// The ring has room for a tile's first block before the last tile lets go of its own side.
  WL_DEVICE void stream_head(const Work& work, bool begins_tile) {
    BlockWalk<Config> walk(args_.scores, work);
    const int steps = walk.count();
    announce(work, steps);
    WL_NO_UNROLL for (int done = 0; done < max(steps, 1); ++done) {
      if (steps > 0) load_step(work, walk.next());
      if (begins_tile && done == 0) load_owned(work);
    }
  }

  WL_DEVICE ptx::BoxOrigin owned_origin(const Work& work, int which) const {
    return {0, work.sequence.query_start + work.first_row, work.head / args_.owned[which].group,
            work.sequence.batch * maps_.owned_batched};
  }

  WL_DEVICE void prefetch_owned(const Work& work) const {
    WL_NO_UNROLL for (int which = 0; which < (Config::kMakesFirst ? 2 : 1); ++which) {
      ptx::BoxOrigin at = owned_origin(work, which);
      if constexpr (Config::kMultipliesCodes) {
        ptx::prefetch_box(maps_.owned_maps[which].codes, at);
        if (which == 1 || !Config::kSumsQueries) continue;
      }
      WL_NO_UNROLL for (; at.column < (which == 0 ? Config::kKeyChannels : Config::kValueChannels); at.column += 64)
          ptx::prefetch_box(maps_.owned_maps[which].values, at);
    }
  }

  WL_DEVICE void load_owned(const Work& work) {
    ptx::Barrier& full = owned_cursor_.wait_until_empty(shared_.owned_pipeline);
    const int stage = owned_cursor_.stage(), rows = work.sequence.queries - work.first_row;
    load(shared_.first[stage], maps_.owned_maps[0], owned_origin(work, 0), rows, full);
    if constexpr (Config::kMakesFirst)
      load(shared_.second.items[stage], maps_.owned_maps[1], owned_origin(work, 1), rows, full);
    owned_cursor_.advance();
  }

  WL_DEVICE void load_step(const Work& work, KeyStep step) {
    const Sequence& sequence = work.sequence;
    const auto origin = [&](int which) {
      return ptx::BoxOrigin{0, sequence.key_start + step.first_key, work.head / args_.streamed[which].group,
                            sequence.batch * maps_.streamed_batched};
    };
    const int stage = first_cursor_.stage(), rows = sequence.keys - step.first_key;
    ptx::Barrier& full = first_cursor_.wait_until_empty(shared_.first_pipeline);
    if (ptx::elect_one()) {
      shared_.steps[stage] = step;
      if constexpr (Layout::kStagesScores)
        start_staging<Config>(shared_.staged.items[stage], maps_.staged, work, step, full);
      constexpr u32 kBytes = Config::kTransposed ? sizeof shared_.statistics[0] : 0;
      full.arrive_expecting(kBytes);
      const i64 slot = args_.slots.first(sequence.batch, work.head, sequence.key_start) + step.first_key;
      if constexpr (Config::kTransposed)
        ptx::load_bytes(shared_address(shared_.statistics[stage]), Slots<Config>::statistics(args_.slots, slot), kBytes,
                        full);
    }
    load(shared_.streamed_first[stage], maps_.streamed_maps[0], origin(0), rows, full);
    first_cursor_.advance();
    load(shared_.streamed_second[second_cursor_.stage()], maps_.streamed_maps[1], origin(1), rows,
         second_cursor_.wait_until_empty(shared_.second_pipeline));
    second_cursor_.advance();
  }

  /// What lies past a sequence's `rows` may be NaN, which a weight of zero would not remove.
  template <class Tile>
  WL_DEVICE void load(Tile& tile, const TileMaps& maps, ptx::BoxOrigin at, int rows, ptx::Barrier& full) {
    const bool ragged = Config::kRagged && rows < Tile::kRows;
    if (ptx::elect_one()) {
      ptx::Barrier& done = ragged ? shared_.ragged_tile : full;
      done.arrive_expecting(sizeof tile);
      tile.for_each_part(maps, [&](auto& part, const TensorMap& map) { load_boxes(part, map, at, done, 1); });
    }
    if (!ragged) return;
    shared_.ragged_tile.wait(ragged_cursor_.lap_parity());
    ragged_cursor_.advance();
    tile.for_each_part(maps,
                       [&](auto& part, const TensorMap& /*map*/) { part.fill_rows(max(rows, 0), Tile::kRows, 0); });
    ptx::fence_for_async_readers();
    __syncwarp();
    if (ptx::elect_one()) full.arrive();
  }

  const HopperPassArguments& maps_;
  const PassArguments& args_;
  typename Layout::Shared& shared_;
  Cursor<Layout::kWorkSlots> work_cursor_;
  Cursor<Layout::kOwnedStages> owned_cursor_;
  Cursor<Layout::kStages> first_cursor_;
  Cursor<Layout::kSecondStages> second_cursor_;
  Cursor<1> ragged_cursor_;
};

}  // namespace warploom::device
