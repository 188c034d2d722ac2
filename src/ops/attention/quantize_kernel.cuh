// Turns 16-bit q, k and v into codes. A block takes 128 positions of one head of one of them. Each query gets a scale,
// and so does each such block of keys or of values.
//
// Keys often share a large part, which would use up their codes' range. So a typical key is taken from all of them, and
// each query notes what that takes from its dot products. Any key would be exact, so the mean of a few will do.
#pragma once

#include "device/elements.cuh"
#include "device/ptx/special.cuh"
#include "device/ptx/sync.cuh"
#include "device/warp_row.cuh"
#include "ops/attention/code_arguments.cuh"
#include "ops/attention/work.cuh"

namespace warploom::device {

enum Side { kQueries, kKeys, kValues };

template <class Config, Side kSide>
class BlockQuantizer {
  using T = typename Config::Element;
  using Code = typename Config::Code;
  static constexpr int kChannels = kSide == kValues ? Config::kValueChannels : Config::kKeyChannels;
  // Eight threads share a row, and the block has 32 such groups.
  static constexpr int kChunks = divide_up(kChannels, 64), kGroups = 32, kWarps = 8, kRows = kScaleBlock / kGroups;
  static constexpr float kTopCode = kSame<Code, i8> ? 127 : 448;
  using Row = Packed<T, 8>[kChunks];

  struct Shared {
    float4 sums[kWarps][kChunks * 16];
    float tops[kWarps];
  };

 public:
  WL_DEVICE BlockQuantizer(const QuantizeArguments& args, int number)
      : args_(args), side_(args.sides[kSide]), head_(number % side_.heads) {
    const Sequence even{.rows = side_.positions, .queries = side_.positions, .keys = args.sides[kKeys].positions};
    first_row_ = find_rows<Config::kRagged>(side_.queue, even, number / side_.heads, kScaleBlock, sequence_);
  }

  WL_DEVICE void run() {
    if (first_row_ >= sequence_.queries) return;
    WL_UNROLL for (int i = 0; i < kRows; ++i)
        load(rows_[i], side_.from, head_, sequence_.query_start + min(row_of(i), sequence_.queries - 1));
    if constexpr (kSide != kValues) find_typical_key();

    float top = 0;
    WL_UNROLL for (int i = 0; i < kRows; ++i) {
      float shift = 0;
      WL_UNROLL for (int c = 0; c < 8 * kChunks; ++c) {
        top = ptx::max_keeping_nan(top, fabsf(value(i, c)));
        if constexpr (kSide == kQueries) shift = fmaf(value(i, c), typical_[c], shift);
      }
      if constexpr (kSide == kQueries) {
        WL_UNROLL for (int distance = 1; distance < 8; distance *= 2) {
          top = ptx::max_keeping_nan(top, __shfl_xor_sync(~0U, top, distance));
          shift += __shfl_xor_sync(~0U, shift, distance);
        }
        if (threadIdx.x % 8 == 0 && row_of(i) < sequence_.queries)
          *reinterpret_cast<float2*>(scales(sequence_.query_start + row_of(i))) = {scale_for(top), shift};
        write(i, scale_for(top));
        top = 0;
      }
    }
    if constexpr (kSide != kQueries) {
      const float scale = scale_for(largest_in_block(top));
      if (threadIdx.x == 0) *scales(sequence_.query_start / kScaleBlock + first_row_ / kScaleBlock) = scale;
      WL_UNROLL for (int i = 0; i < kRows; ++i) write(i, scale);
    }
  }

 private:
  static WL_DEVICE int group() { return static_cast<int>(threadIdx.x / 8); }
  static WL_DEVICE int channel_of(int chunk) { return 64 * chunk + static_cast<int>(threadIdx.x % 8 * 8); }
  static WL_DEVICE bool has(int chunk) { return chunk < kChannels / 64 || channel_of(chunk) < kChannels; }
  static WL_DEVICE float scale_for(float top) { return ptx::max_keeping_nan(top * (1 / kTopCode), 1e-36F); }
  WL_DEVICE int row_of(int i) const { return first_row_ + kGroups * i + group(); }
  WL_DEVICE float* scales(int place) const { return address_of<float>(side_.scales, sequence_.batch, head_, place); }
  WL_DEVICE float value(int i, int c) const { return rows_[i][c / 8][c % 8] - (kSide == kKeys ? typical_[c] : 0); }

  WL_DEVICE void load(Row& row, const Strided& view, int head, int position) const {
    WL_UNROLL for (int chunk = 0; chunk < kChunks; ++chunk) {
      row[chunk].clear();
      if (has(chunk)) row[chunk].load(address_of<T>(view, sequence_.batch, head, position) + channel_of(chunk));
    }
  }

  /// Each group reads one of 32 evenly spaced keys. The keys' own sequences are those of the transposed problem.
  WL_DEVICE void find_typical_key() {
    const QuantizeSide& keys = args_.sides[kKeys];
    const int start = kSide == kKeys ? sequence_.query_start : sequence_.key_start,
              count = kSide == kKeys ? sequence_.queries : sequence_.keys;
    Row key;
    WL_UNROLL for (int chunk = 0; chunk < kChunks; ++chunk) key[chunk].clear();
    if (count > 0)
      load(key, keys.from, head_ / (side_.heads / keys.heads),
           start + static_cast<int>(i64{count} * (2 * group() + 1) / (2 * kGroups)));
    auto& sums = shared_memory<Shared>().sums;
    WL_UNROLL for (int c = 0; c < 8 * kChunks; c += 4) {
      float four[4];
      WL_UNROLL for (int j = 0; j < 4; ++j) {
        four[j] = key[c / 8][c % 8 + j] * (1.0F / kGroups);
        WL_UNROLL for (int distance = 8; distance < kWarpSize; distance *= 2) four[j] +=
            __shfl_xor_sync(~0U, four[j], distance);
      }
      if (lane_index() < 8) sums[threadIdx.x / kWarpSize][2 * c + lane_index()] = {four[0], four[1], four[2], four[3]};
    }
    __syncthreads();
    WL_UNROLL for (int c = 0; c < 8 * kChunks; c += 4) {
      float4 sum{};
      WL_UNROLL for (int warp = 0; warp < kWarps; ++warp) {
        const float4 part = sums[warp][2 * c + threadIdx.x % 8];
        sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
      }
      typical_[c] = sum.x, typical_[c + 1] = sum.y, typical_[c + 2] = sum.z, typical_[c + 3] = sum.w;
    }
  }

  static WL_DEVICE float largest_in_block(float top) {
    auto& tops = shared_memory<Shared>().tops;
    top = reduce_across_warp(top, ptx::max_keeping_nan);
    if (lane_index() == 0) tops[threadIdx.x / kWarpSize] = top;
    __syncthreads();
    WL_UNROLL for (int warp = 0; warp < kWarps; ++warp) top = ptx::max_keeping_nan(top, tops[warp]);
    return top;
  }

  WL_DEVICE void write(int i, float scale) const {
    if (row_of(i) >= sequence_.queries) return;
    const float inverse = ptx::reciprocal(scale);
    Code* row = address_of<Code>(side_.to, sequence_.batch, head_, sequence_.query_start + row_of(i));
    const auto word = [&](int c) {
      return pack_codes<Code, false>(value(i, c) * inverse, value(i, c + 1) * inverse, value(i, c + 2) * inverse,
                                     value(i, c + 3) * inverse);
    };
    WL_UNROLL for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (has(chunk)) *reinterpret_cast<uint2*>(row + channel_of(chunk)) = {word(8 * chunk), word(8 * chunk + 4)};
    }
  }

  const QuantizeArguments& args_;
  const QuantizeSide& side_;
  int head_, first_row_;
  Sequence sequence_;
  Row rows_[kRows];
  float typical_[8 * kChunks];
};

extern "C" __global__ void __launch_bounds__(256) WL_KERNEL_NAME(const __grid_constant__ QuantizeArguments args) {
  ptx::wait_for_previous_kernel();
  const int block = static_cast<int>(blockIdx.x), keys = args.sides[kQueries].blocks,
            values = keys + args.sides[kKeys].blocks;
  if (block < keys) {
    BlockQuantizer<Config, kQueries>(args, block).run();
  } else if (block < values) {
    BlockQuantizer<Config, kKeys>(args, block - keys).run();
  } else {
    BlockQuantizer<Config, kValues>(args, block - values).run();
  }
}

}  // namespace warploom::device
