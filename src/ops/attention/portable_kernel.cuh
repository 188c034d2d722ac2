// Attention forward on mma.sync: any GPU, any type and any strides. One block computes one tile.
#pragma once

#include "device/ptx/sync.cuh"
#include "device/warp_product.cuh"
#include "ops/attention/code_rows.cuh"
#include "ops/attention/epilogue.cuh"
#include "ops/kv_cache/reader.cuh"

namespace warploom::device {

template <class Config>
struct PortableForward {
  using T = typename Config::Element;
  static constexpr bool kHasCodes = sizeof(T) == 1;
  static constexpr int kStrips = Config::kStrips, kKeys = Config::kBlockKeys, kThreads = Config::kWarps * kWarpSize;
  static constexpr int kRows = 16 * kStrips * Config::kWarps,
                       kDepth = round_up(Config::kKeyChannels, kHasCodes ? 32 : 16);

  struct Shared {
    PermutedTile<T, kRows, kDepth> q;
    PermutedTile<T, kKeys, kDepth> k;
    Choose<kSame<T, float>, PaddedTile<T, kKeys, Config::kSliceChannels>,
           PermutedTile<T, kKeys, Config::kSliceChannels>>
        v;
  };
  static_assert(sizeof(Shared) == Config::kSharedBytes);

  /// `source` starts at the tile's first row, and `first_channel` counts over all heads.
  template <class Tile>
  static WL_DEVICE void start_interleaved_copy(Tile& tile, const Strided& view, const MatrixView<T>& source,
                                               int first_channel) {
    constexpr int kChunks = Tile::kColumns / 16;
    for (int i = static_cast<int>(threadIdx.x); i < Tile::kRows * kChunks; i += kThreads) {
      const int row = i / kChunks, column = i % kChunks * 16;
      ptx::copy_chunk(shared_address(tile.chunk(row, column)),
                      source.data + row * view.row + interleaved_offset(view, first_channel + column),
                      row < source.rows && column < source.columns ? 16 : 0);
    }
  }

  static WL_DEVICE void run(const ForwardArguments& args) {
    ptx::wait_for_previous_kernel();
    const TileOrder<Config> order(args, kRows);
    if (blockIdx.x >= order.count()) return;
    const Work work = order[blockIdx.x];
    const Sequence& sequence = work.sequence;
    auto& shared = shared_memory<Shared>();

    const KeyRange range{first_wanted_key<Config>(args, work), sequence.keys};
    const auto start_copy = [&](auto& tile, const Pool& pool, int group, int first_key, int first_channel,
                                int channels) {
      if constexpr (Config::kInterleaved) {
        const T* first = address_of<T>(pool.rows, 0, 0, sequence.key_start + first_key);
        start_interleaved_copy(tile, pool.rows, {.data = first, .rows = sequence.keys - first_key, .columns = channels},
                               work.head / group * Config::kKeyChannels + first_channel);
      } else {
        CacheReader<Config, kThreads>(pool, args.cache.error_flag, sequence.batch, work.head / group, range,
                                      sequence.key_start)
            .start_fill(tile, first_key, first_channel, channels);
      }
      ptx::commit_copies();
    };
    const auto start_key_copy = [&](int first_key) {
      start_copy(shared.k, args.cache.keys, args.key_group, first_key, 0, Config::kKeyChannels);
    };
    const MatrixView<T> queries{row_address<T>(args.q, sequence, work.head, work.first_row), args.q.row, args.q.column,
                                sequence.queries - work.first_row, Config::kKeyChannels};
    if constexpr (Config::kInterleaved) {
      start_interleaved_copy(shared.q, args.q, queries, work.head * Config::kKeyChannels);
    } else {
      start_tile_copy<kThreads, Config::kAlignedQueries>(shared.q, queries);
    }
    BlockWalk<Config> walk(args, work);
    const int steps = max(walk.count(), 1);
    KeyStep next = walk.next();
    start_key_copy(next.first_key);

    const int warp_row = warp_index() * 16 * kStrips;
    ScoreStrip<Config> strips[kStrips];
    WL_UNROLL for (int i = 0; i < kStrips; ++i) strips[i].begin(args, work, work.first_row + warp_row + 16 * i);
    OnlineSoftmax softmax[kStrips];
    CodeRows<Config> code_rows;  // Codes come in one strip.
    if constexpr (kHasCodes) code_rows.begin(args, work, work.first_row + warp_row);
    Accumulator<Config::kSliceChannels> result[kStrips];
    WL_UNROLL for (int i = 0; i < kStrips; ++i) result[i].clear();

    // K and V have one buffer each. V arrives under the first product, and the next K under the second.
    WL_NO_UNROLL for (int done = 0; done < steps; ++done) {
      const KeyStep step = next;
      next = walk.next();
      ptx::wait_for_copies<0>();
      __syncthreads();  // K is whole, and every warp has left V.
      start_copy(shared.v, args.cache.values, args.value_group, step.first_key, work.first_channel,
                 slice_width<Config>(work.first_channel));
      WL_UNROLL for (int i = 0; i < kStrips; ++i) strips[i].fetch(args, step);
      Accumulator<kKeys, Choose<kSame<T, i8>, int, float>> scores[kStrips];
      WL_UNROLL for (int i = 0; i < kStrips; ++i) scores[i].clear();
      multiply_transposed(scores, shared.q, warp_row, shared.k);

      ptx::wait_for_copies<0>();
      __syncthreads();  // V is whole, and every warp has left K.
      if (done + 1 < steps) start_key_copy(next.first_key);
      float shrink[2];
      if constexpr (kHasCodes) {
        float factors[2];
        Accumulator<kKeys> weights;
        code_rows.weigh(scores[0], weights, strips[0], args, step, shrink, factors);
        strips[0].drop(weights, args, step.first_key);
        if (shrink[0] != 1 || shrink[1] != 1) result[0].scale_rows(shrink);
        Operand<typename CodeRows<Config>::Weight, kKeys> codes;
        codes.round_from(weights);
        multiply_codes(result[0], codes, shared.v, factors);
      } else {
        WL_UNROLL for (int i = 0; i < kStrips; ++i) {
          strips[i].apply(scores[i], args, step);
          softmax[i].template update<kSame<T, float>>(scores[i], args.scalars.log2_unit, shrink);
          strips[i].drop(scores[i], args, step.first_key);
          result[i].scale_rows(shrink);
        }
        multiply(result, scores, shared.v);
      }
    }

    float factors[2] = {1, 1};
    if constexpr (kHasCodes) {
      softmax[0] = code_rows.finish(args, factors);
      restore_columns(result[0]);
    }
    WL_UNROLL for (int i = 0; i < kStrips; ++i) {
      Epilogue<Config>(args, work, work.first_row + warp_row + 16 * i).write(result[i], softmax[i], factors);
    }
  }
};

extern "C" __global__ void __launch_bounds__(PortableForward<Config>::kThreads)
    WL_KERNEL_NAME(const __grid_constant__ ForwardArguments args) {
  PortableForward<Config>::run(args);
}

}  // namespace warploom::device
