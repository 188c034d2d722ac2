// wgmma cannot transpose 8-bit operands, so three of the producer's warps turn each block of V around.
#pragma once

#include "ops/attention/hopper_layout.cuh"

namespace warploom::device {

/// Turns 16 channels, and leaves the keys in the order in which `Operand::round_from` leaves their weights.
template <class Values, class Turned>
WL_DEVICE void turn_channels(Values& values, Turned& turned, u32 channel) {
  constexpr int kRuns = Values::kRows / 32;
  const u32 lane = lane_index();
  // A thread gets two keys of two channels from each matrix. Taking the odd channel first in the upper half of the
  // warp spreads each store over all banks.
  const u32 first = lane < 16 ? 0x6420 : 0x7531, second = first ^ 0x1111;
  const u32 row = channel + lane % 8 * 2 + (lane / 4 + lane / 8) % 2;
  u32 words[kRuns][4];
  WL_UNROLL for (int run = 0; run < kRuns; ++run) ptx::load_matrices_transposed(
      words[run], shared_address(values.chunk(lane, channel)) + 32 * run * 16 * Values::kRowChunks);
  const u32 place = shared_address(turned.chunk(row, lane / 16 * 16));
  WL_UNROLL for (int run = 0; run < kRuns; ++run) {
    const u32(&in)[4] = words[run];
    ptx::store_matrices(place ^ 32 * run, {__byte_perm(in[0], in[1], first), __byte_perm(in[0], in[1], second),
                                           __byte_perm(in[2], in[3], first), __byte_perm(in[2], in[3], second)});
  }
}

template <class Config>
WL_DEVICE void turn_values(typename HopperLayout<Config>::Shared& shared, int warp) {
  for (Cursor<Config::kStages> cursor;;) {
    cursor.wait_until_full(shared.v_pipeline);
    const int stage = cursor.stage();
    if (shared.ends_values[stage]) return;
    ptx::Barrier& full = cursor.wait_until_empty(shared.turned_pipeline);
    WL_NO_UNROLL for (int channel = 16 * warp; channel < Config::kSliceChannels;
                      channel += 16 * HopperLayout<Config>::kTurningWarps)
        turn_channels(shared.v[stage], shared.turned.items[stage], channel);
    ptx::fence_for_async_readers();
    __syncwarp();
    if (ptx::elect_one()) full.arrive();
    cursor.release(shared.v_pipeline, ptx::cluster_size());
  }
}

}  // namespace warploom::device
