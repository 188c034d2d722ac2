// Attention for a few queries over many keys, on any GPU from Ampere on. It is bound by memory, so each block keeps a
// ring of tiles in flight, which runs on from one segment into the next.
//
// Warps divide a tile's keys among them when a unit has up to 8 rows, and its rows when it has more.
#pragma once

#include "ops/attention/decode_rows.cuh"
#include "ops/attention/decode_schedule.cuh"
#include "ops/attention/row_end.cuh"
#include "ops/kv_cache/reader.cuh"
#include "ops/kv_cache/writer.cuh"

namespace warploom::device {

template <class Config>
class DecodeBlock {
  using T = typename Config::Element;
  using Rows = DecodeRows<Config>;
  static constexpr int kStages = Config::kStages, kKeys = Config::kBlockKeys, kWarpKeys = 16 * Config::kStrips;
  static constexpr int kSlice = Config::kSliceChannels;

  struct Separate {
    StoredTile<Config, Config::kKeyChannels> keys;
    StoredTile<Config, Config::kValueChannels> values;
  };
  union Together {
    StoredTile<Config, Config::kKeyChannels> keys, values;
  };

  union Stage {
    Choose<Config::kValuesInKeys, Together, Separate> tiles;
    /// Between its last use and the next copy into it, a stage carries each warp's result to the others.
    struct {
      float rows[8][kSlice + 4];
      float2 statistics[8];
    } results[kDecodeWarps];
  };

  struct Shared {
    Stage stages[kStages];
    Segment segments[8];  ///< From the fetching side, which is less than a ring ahead.
    alignas(64) DecodeSchedule<Config>::Shared schedule;
  };
  static_assert(sizeof(Shared) <= Config::kQueryOffset && kStages < 8);

 public:
  explicit WL_DEVICE DecodeBlock(const DecodeArguments& args)
      : args_(args), forward_(args.forward), schedule_(args, shared().schedule) {}

  WL_DEVICE void run() {
    if (args_.slots != nullptr && threadIdx.x < 2) args_.slots[2 * blockIdx.x + threadIdx.x].parts = 0;
    // The first rounds only fetch, so that this long step is in the code once.
    int rounds_to_fill = kStages - 1, tiles_left = 0, first_key = 0, first_keys_own = 0, row_groups = 1;
    u32 segments_begun = 0;
    const Segment* segment = nullptr;
    for (int stage = 0;; stage = stage + 1 == kStages ? 0 : stage + 1) {
      ptx::wait_for_copies<kStages - 2>();
      __syncthreads();  // The next tile is whole, and every warp has left the one before.
      fetch(shared().stages[stage]);
      if (rounds_to_fill > 0) --rounds_to_fill;
      if (rounds_to_fill > 0) continue;

      Stage& current = shared().stages[stage + 1 == kStages ? 0 : stage + 1];
      const int warp = warp_index();
      if (tiles_left > 0) {
        const auto& query = queries()[min(warp % row_groups * 8 + lane_index() / 4, segment->rows - 1)];
        WL_NO_UNROLL for (int first = first_keys_own; first < kKeys; first += kDecodeWarps / row_groups * kWarpKeys) {
          rows_.attend(forward_, query, current.tiles.keys, current.tiles.values, first, first_key + first);
        }
        first_key += kKeys;
        if (--tiles_left > 0) continue;
        write_results(*segment, row_groups, current);
      }
      segment = &shared().segments[segments_begun++ % 8];
      tiles_left = segment->tiles;
      if (tiles_left == 0) return;
      first_key = segment->first_key;
      row_groups = segment->rows <= 8 ? 1 : segment->rows <= 16 ? 2 : 4;
      first_keys_own = warp / row_groups * kWarpKeys;
      load_queries(*segment);
      rows_.begin(forward_, *segment, warp % row_groups * 8);
    }
  }

 private:
  static WL_DEVICE Shared& shared() { return shared_memory<Shared>(); }
  /// They come last, and the launch makes room for as many as the call has.
  static WL_DEVICE auto* queries() {
    return reinterpret_cast<Rows::QueryRow*>(&shared_memory<u8>() + Config::kQueryOffset);
  }

  static WL_DEVICE Token token_of(const Sequence& sequence, int query) {
    const int start = sequence.keys - sequence.queries;
    return {Token::kReal, sequence.batch, sequence.query_start + query, start, start + query, sequence.keys};
  }

  WL_DEVICE int head_of(const Segment& segment, int row) const {
    return segment.key_head * forward_.key_group + (segment.first_row + row) % forward_.key_group;
  }
  WL_DEVICE int query_of(const Segment& segment, int row) const {
    return (segment.first_row + row) / forward_.key_group;
  }

  /// Starts to copy the block's next tile, if there is one.
  WL_DEVICE void fetch(Stage& stage) {
    if (fetch_tiles_ == 0) open_segment();
    if (fetch_tiles_ > 0) {
      const Segment& segment = shared().segments[(segments_opened_ - 1) % 8];
      if constexpr (Config::kAppends) append(segment);
      start_copy<Config::kKeyChannels>(stage.tiles.keys, forward_.cache.keys, segment);
      if constexpr (!Config::kValuesInKeys)
        start_copy<Config::kValueChannels>(stage.tiles.values, forward_.cache.values, segment);
      fetch_key_ += kKeys;
      --fetch_tiles_;
    }
    ptx::commit_copies();
  }

  WL_DEVICE void open_segment() {
    const Segment segment = schedule_.next();
    if (threadIdx.x == 0) shared().segments[segments_opened_ % 8] = segment;
    ++segments_opened_;
    fetch_key_ = segment.first_key;
    fetch_tiles_ = segment.tiles > 0 ? segment.tiles : -1;
    // Four threads a row bring its query near, and its new key and value.
    const int row = static_cast<int>(threadIdx.x) / 4, query = query_of(segment, row);
    if (row < segment.rows && query < segment.sequence.queries) {
      const auto prefetch = [&](const Strided& view, int head, int channels) {
        ptx::prefetch(row_address<T>(view, segment.sequence, head, query) +
                      threadIdx.x % 4 * (channels / 4) * view.column);
      };
      prefetch(args_.queries.rows, head_of(segment, row), Config::kKeyChannels);
      if constexpr (Config::kAppends) prefetch(args_.tokens.keys.rows, segment.key_head, Config::kKeyChannels);
      if constexpr (Config::kAppends && !Config::kValuesInKeys)
        prefetch(args_.tokens.values.rows, segment.key_head, Config::kValueChannels);
    }
    __syncthreads();
  }

  template <int kChannels, class Tile>
  WL_DEVICE void start_copy(Tile& tile, const Pool& pool, const Segment& segment) const {
    const CacheReader<Config, kDecodeThreads> reader(pool, forward_.cache.error_flag, segment.sequence.batch,
                                                     segment.key_head, segment.range, segment.sequence.key_start);
    reader.start_copy(tile.rows, fetch_key_, 0, kChannels * code_bits(Config::kFormat) / 16);
    if constexpr (Config::kFormat != kPlain) reader.start_copy(tile.parameters, fetch_key_);
  }

  /// New tokens are stored by the block that is about to read them. Units of one head store the same bytes.
  WL_DEVICE void append(const Segment& segment) const {
    const Sequence& sequence = segment.sequence;
    const int start = sequence.keys - sequence.queries;
    if (fetch_key_ + kKeys <= start) return;
    const int end = min(fetch_key_ + kKeys - start, sequence.queries), warp = warp_index();
    WL_NO_UNROLL for (int query = max(fetch_key_ - start, 0) + warp / 2; query < end; query += kDecodeWarps / 2) {
      const Token token = token_of(sequence, query);
      const TokenWriter<Config> writer(forward_.cache, args_.tokens, token);
      if (warp % 2 == 0) {
        writer.write_key(segment.key_head, Rotary<Config>(args_.tokens.rope, token));
      } else {
        writer.write_value(segment.key_head);
      }
    }
    __syncthreads();
  }

  WL_DEVICE void load_queries(const Segment& segment) const {
    using Row = WarpRow<Config::kKeyChannels>;
    const auto store = [](const Row& values, int row) {
      values.store(reinterpret_cast<T*>(&queries()[row]), 1, round_up(Config::kKeyChannels, 16));
    };
    const int each = divide_up(segment.rows, kDecodeWarps), end = min((warp_index() + 1) * each, segment.rows);
    WL_NO_UNROLL for (int row = warp_index() * each; row < end;) {
      const int query = query_of(segment, row);
      if (query >= segment.sequence.queries) {
        Row zeros;
        zeros.fill([](int) { return 0.0F; });
        store(zeros, row++);
        continue;
      }
      const Token token = token_of(segment.sequence, query);
      const Rotary<Config> rotary(args_.tokens.rope, token);
      const int first_head = head_of(segment, row),
                end_head = min(first_head + end - row, (segment.key_head + 1) * forward_.key_group);
      WL_NO_UNROLL for (int head = first_head; head < end_head; ++head, ++row) {
        Row values = rotary.apply(BiasedRow<T>(args_.queries, token, head));
        values.scale(logn_factor(args_.tokens.rope, token));
        if constexpr (Config::kFormat == kInt4) spread_outliers(values);
        store(values, row);
      }
    }
  }

  /// Joins the warps that shared each row's keys, a slice of channels at a time.
  WL_DEVICE void write_results(const Segment& segment, int row_groups, Stage& stage) const {
    auto& own = stage.results[warp_index()];
    const int slot = slot_of(static_cast<int>(blockIdx.x), segment.part);
    if (segment.parts > 1 && threadIdx.x == 0) args_.slots[slot] = segment;
    WL_UNROLL for (int first_channel = 0; first_channel < Config::kValueChannels; first_channel += kSlice) {
      __syncthreads();
      rows_.template write_slice<kSlice>(own.rows, first_channel);
      WL_UNROLL for (int i = 0; i < (first_channel == 0 ? 2 : 0); ++i) {
        const float2 statistics = rows_.maximum_and_sum(i);
        if (lane_index() < 4) own.statistics[thread_column() + i] = statistics;
      }
      __syncthreads();
      WL_NO_UNROLL for (int row = warp_index(); row < segment.rows; row += kDecodeWarps)
          write_row(segment, row_groups, stage, slot, row, first_channel);
    }
  }

  WL_DEVICE void write_row(const Segment& segment, int row_groups, const Stage& stage, int slot, int row,
                           int first_channel) const {
    const int channels = min(kSlice, Config::kValueChannels - first_channel);
    const auto for_each_source = [&](const auto& visit) {
      WL_UNROLL for (int i = 0; i < kDecodeWarps; ++i) {
        if (const int warp = row / 8 + i * row_groups; warp < kDecodeWarps)
          visit(stage.results[warp].statistics[row % 8], stage.results[warp].rows[row % 8]);
      }
    };
    float maximum = kLowestFloat, sum = 0;
    for_each_source([&](float2 statistics, const float*) { maximum = fmaxf(maximum, statistics.x); });
    WarpRow<kSlice> result;
    result.fill([](int) { return 0.0F; });
    for_each_source([&](float2 statistics, const float* values) {
      const float weight = ptx::exp2((statistics.x - maximum) * forward_.scalars.log2_unit);
      sum = fmaf(weight, statistics.y, sum);
      WL_UNROLL for (int i = 0; i < result.kCount; ++i) {
        if (result.channel_of(i) < channels)
          result.values[i] = fmaf(weight, values[result.channel_of(i)], result.values[i]);
      }
    });
    if constexpr (Config::kFormat == kInt4) spread_outliers(result);

    const bool writer = first_channel == 0 && lane_index() == 0;
    if (segment.parts > 1) {
      constexpr int kFloats = part_row_floats(Config::kValueChannels);
      float* part = args_.parts + (i64{slot} * args_.pass_rows + row) * kFloats;
      result.store(part + first_channel, 1, round_up(channels, 4));
      if (writer) *reinterpret_cast<float2*>(part + kFloats - 4) = {maximum, sum};
      return;
    }
    const int head = head_of(segment, row), query = query_of(segment, row);
    result.scale(finish_row<Config>(forward_, segment.sequence, head, query, maximum, sum, writer));
    if (query >= segment.sequence.queries) result.fill([&](int) { return padding_value(segment.sequence); });
    result.store(row_address<T>(forward_.out, segment.sequence, head, query) + first_channel * forward_.out.column,
                 forward_.out.column, channels);
  }

  const DecodeArguments& args_;
  const ForwardArguments& forward_;
  DecodeSchedule<Config> schedule_;
  u32 segments_opened_ = 0;
  int fetch_key_ = 0, fetch_tiles_ = 0;  ///< Negative once the schedule has ended.
  Rows rows_;
};

extern "C" __global__ void __launch_bounds__(kDecodeThreads, Config::kResidentBlocks)
    WL_KERNEL_NAME(const __grid_constant__ DecodeArguments args) {
  ptx::wait_for_previous_kernel();
  DecodeBlock<Config>(args).run();
}

}  // namespace warploom::device
