// Attention for a few queries over many keys, on any GPU. It is bound by memory, so two warps keep a
// ring of tiles in flight while four compute.
//
// Those four divide a tile's keys among them when a unit has up to 8 rows, and its rows when it has more.
#pragma once

#include "ops/attention/decode_loader.cuh"

namespace warploom::device {

template <class Config>
class DecodeMath : DecodeLayout<Config> {
  using T = typename Config::Element;
  using Layout = DecodeLayout<Config>;
  using Layout::queries, Layout::shared, typename Layout::Stage;
  using Warps = ThreadGroup<kMathWarps * kWarpSize, 2>;
  static constexpr int kKeys = Config::kBlockKeys, kWarpKeys = 16 * Config::kStrips, kSlice = Config::kSliceChannels;

 public:
  WL_DEVICE DecodeMath(const DecodeArguments& args, int warp)
      : args_(args), forward_(args.forward), warp_(warp), segment_(shared().segments[warp]) {}

  WL_DEVICE void run(typename Layout::Schedule& schedule) {
    Cursor<Config::kStages> cursor;
    while (true) {
      const Segment next = schedule.next();
      if (next.tiles == 0) return;
      if (lane_index() == 0) segment_ = next;
      __syncwarp();
      const int row_bits = next.rows <= 8    ? 0
                           : next.rows <= 16 ? 1
                                             : 2,
                first_row = (warp_ & ((1 << row_bits) - 1)) * 8;
      load_queries();
      rows_.begin(args_, segment_, first_row);
      Warps::sync();

      const auto& query = queries()[min(first_row + lane_index() / 4, next.rows - 1)];
      const int last_key = next.first_key + (next.tiles - 1) * kKeys;
      for (int first_key = next.first_key;; first_key += kKeys) {
        auto& tiles = shared().stages[cursor.stage()].tiles;
        cursor.wait_until_full(shared().pipeline);
        WL_NO_UNROLL for (int first = (warp_ >> row_bits) * kWarpKeys; first < kKeys;
                          first += kMathWarps * kWarpKeys >> row_bits) {
          rows_.attend(forward_, query, tiles.keys, tiles.values, first, first_key + first);
        }
        if (first_key == last_key) break;
        __syncwarp();
        cursor.release(shared().pipeline);
      }
      write_results(row_bits, shared().stages[cursor.stage()]);
      __syncwarp();
      cursor.release(shared().pipeline);
    }
  }

 private:
  WL_DEVICE void load_queries() const {
    using Row = WarpRow<Config::kKeyChannels>;
    WL_NO_UNROLL for (int row = warp_; row < segment_.rows; row += kMathWarps) {
      const int query = args_.query_of(segment_, row);
      Row values;
      if (query < segment_.sequence.queries) {
        const Token token = token_of(segment_.sequence, query);
        const TokenRow<Config> source(args_.queries, token, args_.head_of(segment_, row));
        values.fill(source);
        Rotary<Config>(args_.tokens.rope, shared().rope, token).apply(values, source);
        if (args_.tokens.rope.logn_length != 0) values.scale(logn_factor(args_.tokens.rope, token));
        if constexpr (Config::kFormat == kInt4) spread_outliers(values);
      } else {
        values.clear();
      }
      values.template store<true>(reinterpret_cast<T*>(&queries()[row]), 1, round_up(Config::kKeyChannels, 16));
    }
  }

  /// Joins the warps that shared each row's keys, a slice of channels at a time.
  WL_DEVICE void write_results(int row_bits, Stage& stage) const {
    auto& own = stage.results[warp_];
    const int slot = slot_of(static_cast<int>(blockIdx.x), segment_.part);
    WL_NO_UNROLL for (int first_channel = 0; first_channel < Config::kValueChannels; first_channel += kSlice) {
      const float2 statistics[2] = {rows_.maximum_and_sum(0), rows_.maximum_and_sum(1)};
      Warps::sync();
      WL_UNROLL for (int slice = 0; slice < Config::kValueChannels; slice += kSlice) {
        if (slice == first_channel) rows_.template write_slice<kSlice>(own.rows, slice);
      }
      WL_UNROLL for (int i = 0; i < 2; ++i) {
        if (lane_index() < 4) own.statistics[thread_column() + i] = statistics[i];
      }
      Warps::sync();
      WL_NO_UNROLL for (int row = warp_; row < segment_.rows; row += kMathWarps)
          write_row(row_bits, stage, slot, row, first_channel);
    }
  }

  WL_DEVICE void write_row(int row_bits, const Stage& stage, int slot, int row, int first_channel) const {
    const int channels =
        Config::kValueChannels % kSlice == 0 ? kSlice : min(kSlice, Config::kValueChannels - first_channel);
    // With fewer than four sources, some come twice and weigh nothing the second time.
    const auto source = [&](int i) -> auto& { return stage.results[(row / 8 + (i << row_bits)) % kMathWarps]; };
    float maximum = kLowestFloat, sum = 0;
    WL_UNROLL for (int i = 0; i < kMathWarps; ++i) maximum = fmaxf(maximum, source(i).statistics[row % 8].x);
    WarpRow<kSlice> result;
    result.clear();
    WL_UNROLL for (int i = 0; i < kMathWarps; ++i) {
      const float2 statistics = source(i).statistics[row % 8];
      const float weight =
          i << row_bits < kMathWarps ? ptx::exp2((statistics.x - maximum) * forward_.scalars.log2_unit) : 0;
      sum = fmaf(weight, statistics.y, sum);
      WL_UNROLL for (int j = 0; j < result.kCount; ++j) {
        if (Config::kValueChannels % kSlice == 0 || result.channel_of(j) < channels)
          result.values[j] = fmaf(weight, source(i).rows[row % 8][result.channel_of(j)], result.values[j]);
      }
    }
    if constexpr (Config::kFormat == kInt4) spread_outliers(result);

    const bool writer = first_channel == 0 && lane_index() == 0;
    if (segment_.parts > 1) {
      constexpr int kFloats = part_row_floats(Config::kValueChannels);
      float* part = args_.parts + (i64{slot} * args_.pass_rows.value + row) * kFloats;
      result.template store<true>(part + first_channel, 1, round_up(channels, 4));
      if (writer) *reinterpret_cast<float2*>(part + kFloats - 4) = {maximum, sum};
      return;
    }
    const Sequence& sequence = segment_.sequence;
    const int head = args_.head_of(segment_, row), query = args_.query_of(segment_, row);
    result.scale(finish_row<Config>(forward_, sequence, head, query, maximum, sum, writer));
    if (query >= sequence.queries) result.fill([&](int) { return padding_value(sequence); });
    const i64 stride = Config::kChunkedOutput ? 1 : forward_.out.column;
    result.template store<Config::kChunkedOutput>(
        row_address<T>(forward_.out, sequence, head, query) + first_channel * stride, stride, channels);
  }

  const DecodeArguments& args_;
  const ForwardArguments& forward_;
  int warp_;
  Segment& segment_;
  DecodeRows<Config> rows_;
};

extern "C" __global__ void __launch_bounds__(kDecodeThreads, Config::kResidentBlocks)
    WL_KERNEL_NAME(const __grid_constant__ DecodeArguments args) {
  using Layout = DecodeLayout<Config>;
  const int warp = warp_index();
  if (warp == kScoutWarp) {
    if (args.scouted_tiles > 0) scout<Config>(args);
    return;
  }
  auto& shared = Layout::shared();
  constexpr int kLoaders = Config::kValuesInKeys ? 1 : 2;
  if (threadIdx.x == 0) shared.pipeline.init(kMathWarps, kLoaders);
  if (threadIdx.x == 1) shared.appended.init(kLoaders);
  shared.rope.fill(args.tokens.rope, Layout::Workers::kThreads);
  ptx::wait_for_previous_kernel();
  Layout::Schedule schedule(args, shared.schedule, static_cast<int>(blockIdx.x));

  const bool is_key = warp == kKeyWarp;
  if (warp < kMathWarps) {
    DecodeMath<Config>(args, warp).run(schedule);
  } else if (warp == kAppendWarp) {
    if constexpr (Config::kAppends) append_tokens<Config>(args, schedule);
  } else if (is_key || (!Config::kValuesInKeys && Config::kKeyChannels == Config::kValueChannels)) {
    load_side<Config, Config::kKeyChannels>(args, schedule, is_key);
  } else if constexpr (!Config::kValuesInKeys && Config::kKeyChannels != Config::kValueChannels) {
    load_side<Config, Config::kValueChannels>(args, schedule, false);
  }
  // A warp stays until its copies have landed.
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
}

}  // namespace warploom::device
