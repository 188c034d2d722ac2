// Puts together the units that several decode blocks shared. A block here stands for one slot, and the blocks of a
// unit's slots divide its rows and channels. The order of additions depends on the number of parts alone.
#pragma once

#include "device/ptx/sync.cuh"
#include "ops/attention/decode_arguments.cuh"
#include "ops/attention/partial.cuh"
#include "ops/attention/row_end.cuh"

namespace warploom::device {

extern "C" __global__ void __launch_bounds__(kDecodeThreads)
    WL_KERNEL_NAME(const __grid_constant__ DecodeArguments args) {
  using T = Config::Element;
  constexpr int kFloats = part_row_floats(Config::kValueChannels), kQuads = kFloats / 4 - 1, kTogether = 4;
  ptx::wait_for_previous_kernel();
  const ForwardArguments& forward = args.forward;
  const Segment segment = args.slots[blockIdx.x];
  if (segment.parts == 0) return;

  // A few lanes share four channels of a row, and each reads several parts at once.
  const int lane_bits = min(32 - __clz((segment.parts - 1) / kTogether), 5), lanes = 1 << lane_bits;
  const int first_block = static_cast<int>(blockIdx.x / 2) - segment.part, tasks = segment.rows * kQuads << lane_bits;
  for (int first = segment.part * kDecodeThreads; first < tasks; first += segment.parts * kDecodeThreads) {
    const int task = first + static_cast<int>(threadIdx.x), lane = task & (lanes - 1);
    const int row = (task >> lane_bits) / kQuads, channel = (task >> lane_bits) % kQuads * 4;
    Partial<4> total{kLowestFloat};
    for (int first_part = lane; task < tasks && first_part < segment.parts; first_part += kTogether * lanes) {
      Partial<4> loaded[kTogether];
      WL_UNROLL for (int i = 0; i < kTogether; ++i) {
        const int part = min(first_part + i * lanes, segment.parts - 1);
        const float* source = args.parts + (i64{slot_of(first_block + part, part)} * args.pass_rows + row) * kFloats;
        const float2 statistics = *reinterpret_cast<const float2*>(source + kFloats - 4);
        const float4 values = *reinterpret_cast<const float4*>(source + channel);
        loaded[i] = {statistics.x, statistics.y, {values.x, values.y, values.z, values.w}};
      }
      WL_UNROLL for (int i = 0; i < kTogether; ++i) {
        total.merge(first_part + i * lanes < segment.parts ? loaded[i] : Partial<4>{kLowestFloat},
                    forward.scalars.log2_unit);
      }
    }
    WL_NO_UNROLL for (int distance = 1; distance < lanes; distance *= 2)
        total.merge(total.from_lane_xor(distance), forward.scalars.log2_unit);
    if (task >= tasks || lane != 0) continue;

    const int query = (segment.first_row + row) / forward.key_group;
    const int head = segment.key_head * forward.key_group + (segment.first_row + row) % forward.key_group;
    const float factor =
        finish_row<Config>(forward, segment.sequence, head, query, total.maximum, total.sum, channel == 0);
    T* out = row_address<T>(forward.out, segment.sequence, head, query);
    WL_UNROLL for (int i = 0; i < 4; ++i) {
      const float value = query < segment.sequence.queries ? total.values[i] * factor : padding_value(segment.sequence);
      if (channel + i < Config::kValueChannels) out[(channel + i) * forward.out.column] = from_float<T>(value);
    }
  }
}

}  // namespace warploom::device
