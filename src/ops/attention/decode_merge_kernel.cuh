// Puts together the units that several decode blocks shared. Each slot has some threads here, and the threads of a
// unit's slots divide its rows and channels. The order of additions depends on the number of parts alone.
//
// This kernel adds its whole time to a call's. It therefore works out the schedule again while decode still runs, and
// waits only when it has its addresses.
#pragma once

#include "ops/attention/decode_schedule.cuh"
#include "ops/attention/partial.cuh"
#include "ops/attention/row_end.cuh"

namespace warploom::device {

inline constexpr int kPartFloats = part_row_floats(Config::kValueChannels), kQuads = kPartFloats / 4 - 1, kTogether = 4;

/// `lanes` neighbours share four channels of a row, and each reads several parts at once.
WL_DEVICE void merge_quad(const DecodeArguments& args, const Segment& segment, int first_block, int row, int channel,
                          int lanes) {
  using T = Config::Element;
  const ForwardArguments& forward = args.forward;
  const bool wanted = row < segment.rows;
  row = wanted ? row : 0;
  const int lane = lane_index() & (lanes - 1), query = args.query_of(segment, row), head = args.head_of(segment, row);
  const i64 stride = Config::kChunkedOutput ? 1 : forward.out.column;
  T* out = ptx::computed_now(row_address<T>(forward.out, segment.sequence, head, query) + channel * stride);
  Partial<4> total{kLowestFloat};
  WL_NO_UNROLL for (int first_part = 0; first_part < segment.parts; first_part += kTogether * lanes) {
    const float* sources[kTogether];
    WL_UNROLL for (int i = 0; i < kTogether; ++i) {
      const int part = min(first_part + i * lanes + lane, segment.parts - 1);
      sources[i] = ptx::computed_now(
          args.parts + (i64{slot_of(first_block + part, part)} * args.pass_rows.value + row) * kPartFloats);
    }
    ptx::wait_for_previous_kernel();
    Partial<4> loaded[kTogether];
    WL_UNROLL for (int i = 0; i < kTogether; ++i) {
      const float2 statistics = *reinterpret_cast<const float2*>(sources[i] + kPartFloats - 4);
      const float4 values = *reinterpret_cast<const float4*>(sources[i] + channel);
      loaded[i] = {statistics.x, statistics.y, {values.x, values.y, values.z, values.w}};
    }
    float top = total.maximum;
    WL_UNROLL for (int i = 0; i < kTogether; ++i) top = fmaxf(top, loaded[i].maximum);
    WL_UNROLL for (int distance = 1; distance < kWarpSize; distance *= 2) top =
        fmaxf(top, __shfl_xor_sync(~0U, top, distance & (lanes - 1)));
    total.raise_maximum(top, forward.scalars.log2_unit);
    WL_UNROLL for (int i = 0; i < kTogether; ++i) {
      if (first_part + i * lanes + lane < segment.parts) total.add(loaded[i], forward.scalars.log2_unit);
    }
  }
  WL_UNROLL for (int distance = 1; distance < kWarpSize; distance *= 2) {
    if (distance < lanes) total.add_lane_xor(distance);
  }
  if (!wanted || lane != 0) return;

  const float factor =
      finish_row<Config>(forward, segment.sequence, head, query, total.maximum, total.sum, channel == 0);
  const auto value = [&](int i) {
    return query < segment.sequence.queries ? total.values[i] * factor : padding_value(segment.sequence);
  };
  if constexpr (Config::kChunkedOutput) {
    *reinterpret_cast<uint2*>(out) = {pack<T>(value(0), value(1)), pack<T>(value(2), value(3))};
  } else {
    WL_UNROLL for (int i = 0; i < 4; ++i) {
      if (channel + i < Config::kValueChannels) out[i * stride] = from_float<T>(value(i));
    }
  }
}

extern "C" __global__ void __launch_bounds__(2 * kMergeThreadsPerSlot)
    WL_KERNEL_NAME(const __grid_constant__ DecodeArguments args) {
  // The next kernel's own wait covers the decode kernel too, since this one cannot end before it.
  ptx::let_next_kernel_start();
  // Decode lets this kernel start only after its own wait, so the lengths are final.
  using Schedule = DecodeSchedule<Config, ThreadGroup<2 * kMergeThreadsPerSlot>, true>;
  const int block = static_cast<int>(blockIdx.x) / args.merge_copies,
            copy = static_cast<int>(blockIdx.x) % args.merge_copies;
  const bool last = warp_index() * kWarpSize >= kMergeThreadsPerSlot;
  const Segment segment = Schedule(args, shared_memory<Schedule::Shared>(), block, last).next();
  if (segment.parts > 1 && (segment.part == 0) == last) {
    const int lane_bits = min(32 - __clz((segment.parts - 1) / kTogether), 5),
              tasks = segment.rows * kQuads << lane_bits;
    const int slot_threads = args.merge_copies.value * kMergeThreadsPerSlot;
    WL_NO_UNROLL for (int first = segment.part * slot_threads + copy * kMergeThreadsPerSlot; first < tasks;
                      first += segment.parts * slot_threads) {
      const int quad = (first + static_cast<int>(threadIdx.x % kMergeThreadsPerSlot)) >> lane_bits;
      merge_quad(args, segment, block - segment.part, quad / kQuads, quad % kQuads * 4, 1 << lane_bits);
    }
  }
  ptx::wait_for_previous_kernel();
}

}  // namespace warploom::device
