// The warps of a decode block that move keys and values.
#pragma once

#include "ops/attention/decode_layout.cuh"
#include "ops/attention/row_end.cuh"
#include "ops/kv_cache/reader.cuh"
#include "ops/kv_cache/writer.cuh"

namespace warploom::device {

/// Stores the new tokens of each segment, ahead of the warps that will load them. Units of one head store the same
/// bytes.
template <class Config>
WL_DEVICE void append_tokens(const DecodeArguments& args, typename DecodeLayout<Config>::Schedule& schedule) {
  auto& shared = DecodeLayout<Config>::shared();
  const CacheArguments& cache = args.forward.cache;
  Cursor<4> cursor;
  while (true) {
    const Segment segment = schedule.next();
    if (segment.tiles == 0) return;
    const Sequence& sequence = segment.sequence;
    const int first_new = first_new_key(sequence), end_key = segment.first_key + segment.tiles * Config::kBlockKeys;
    if (end_key <= first_new) continue;
    WL_NO_UNROLL for (int key = max(segment.first_key, first_new); key < min(end_key, sequence.keys); ++key) {
      store_token<Config>(cache, args.tokens, shared.rope, token_of(sequence, key - first_new), segment.key_head);
    }
    ptx::Barrier& done = cursor.wait_until_empty(shared.appended);
    cursor.advance();
    __syncwarp();
    if (lane_index() == 0) done.arrive();
  }
}

/// Fills one side of the ring, running on from one segment into the next.
template <class Config, int kChannels>
WL_DEVICE void load_side(const DecodeArguments& args, typename DecodeLayout<Config>::Schedule& schedule, bool is_key) {
  using T = typename Config::Element;
  constexpr int kKeys = Config::kBlockKeys;
  auto& shared = DecodeLayout<Config>::shared();
  const CacheArguments& cache = args.forward.cache;
  const Pool pool = is_key ? cache.keys : cache.values;
  Cursor<Config::kStages> cursor;
  Cursor<4> appended;
  while (true) {
    const Segment segment = schedule.next();
    if (segment.tiles == 0) break;
    const Sequence& sequence = segment.sequence;
    // A lane for each row brings the segment's queries near.
    if (const int query = args.query_of(segment, lane_index());
        !Config::kStridedTokens && is_key && lane_index() < segment.rows && query < sequence.queries) {
      const T* start = row_address<T>(args.queries.rows, sequence, args.head_of(segment, lane_index()), query);
      WL_UNROLL for (int channel = 0; channel < kChannels; channel += 64) ptx::prefetch(start + channel);
    }

    CacheReader<Config, kWarpSize, true> reader(pool, cache.error_flag, sequence.batch, segment.key_head, segment.range,
                                                sequence.key_start);
    const int end_key = segment.first_key + segment.tiles * kKeys;
    bool awaits_new_tokens = Config::kAppends;
    WL_NO_UNROLL for (int first_key = segment.first_key; first_key < end_key; first_key += kKeys) {
      reader.move_to(first_key);
      if (awaits_new_tokens && first_key + kKeys > first_new_key(sequence)) {
        appended.wait_until_full(shared.appended);
        __syncwarp();
        appended.release(shared.appended);
        awaits_new_tokens = false;
      }
      auto& tiles = shared.stages[cursor.stage()].tiles;
      auto& tile =
          *static_cast<StoredTile<Config, kChannels>*>(is_key ? static_cast<void*>(&tiles.keys) : &tiles.values);
      ptx::Barrier& full = cursor.wait_until_empty(shared.pipeline);
      cursor.advance();
      reader.start_stored_copy(tile, first_key);
      full.include_own_copies();
      __syncwarp();
      if (lane_index() == 0) full.arrive();
    }
  }
}

/// Runs while the previous kernel is finishing, guesses the block's first tiles and brings them into L2. What it reads
/// may be stale, so it checks every index and changes nothing.
template <class Config>
WL_DEVICE void scout(const DecodeArguments& args) {
  using Layout = DecodeLayout<Config>;
  const Segment segment =
      typename Layout::EarlySchedule(args, Layout::shared().early_schedule, static_cast<int>(blockIdx.x)).next();
  const KeyRange range{
      max(segment.first_key, segment.range.begin),
      min(segment.first_key + min(segment.tiles, args.scouted_tiles) * Config::kBlockKeys, segment.range.end)};
  const auto prefetch = [&](const Pool& pool, int channels) {
    CacheReader<Config, kWarpSize>(pool, nullptr, segment.sequence.batch, segment.key_head, range,
                                   segment.sequence.key_start)
        .prefetch_early(channels);
  };
  prefetch(args.forward.cache.keys, Config::kKeyChannels);
  if constexpr (!Config::kValuesInKeys) prefetch(args.forward.cache.values, Config::kValueChannels);
}

}  // namespace warploom::device
