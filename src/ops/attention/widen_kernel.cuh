// Writes a tensor's values in a 16-bit type, in aligned rows.
#pragma once

#include "device/elements.cuh"
#include "device/ptx/sync.cuh"
#include "ops/attention/code_arguments.cuh"

namespace warploom::device {

WL_DEVICE float scale_at(const CodedView& view, int batch, int position, int head, int channel) {
  if (view.scales.data == nullptr) return 1;
  const i64 offset = view.scale_offset(batch, position, head, channel);
  return view.scales_are_powers != 0 ? decode(static_cast<const e8m0*>(view.scales.data)[offset])
                                     : static_cast<const float*>(view.scales.data)[offset];
}

extern "C" __global__ void WL_KERNEL_NAME(const __grid_constant__ WidenArguments args) {
  using From = Config::From;
  const CodedView& from = args.from;
  const auto* codes = static_cast<const From*>(from.codes.data);
  const i64 task = i64{blockIdx.x} * blockDim.x + threadIdx.x;
  const int chunks = divide_up(from.channels, 8), runs = divide_up(from.positions, kWidenedPositions);
  const i64 row = task / chunks, run = row / from.heads;
  const int channel = static_cast<int>(task - row * chunks) * 8, head = static_cast<int>(row - run * from.heads),
            batch = static_cast<int>(run / runs), first = static_cast<int>(run - i64{batch} * runs) * kWidenedPositions;
  const auto write = [&](int position, const float(&values)[8]) {
    Packed<Config::To, 8> rounded;
    rounded.set(values, 1);
    rounded.store(address_of<Config::To>(args.to, batch, head, position) + channel);
  };
  ptx::wait_for_previous_kernel();
  if (task >= args.tasks) return;

  float values[8];
  if (args.is_chunked != 0) {
    Packed<From, 8> chunk[kWidenedPositions];
    float scales[kWidenedPositions];
    WL_UNROLL for (int i = 0; i < kWidenedPositions; ++i) {
      const int position = min(first + i, from.positions - 1);
      chunk[i].load(codes + from.code_offset(batch, position, head, channel));
      scales[i] = scale_at(from, batch, position, head, channel);
    }
    WL_UNROLL for (int i = 0; i < kWidenedPositions; ++i) {
      WL_UNROLL for (int j = 0; j < 8; ++j) values[j] = static_cast<float>(chunk[i][j]) * scales[i];
      if (first + i < from.positions) write(first + i, values);
    }
    return;
  }
  WL_NO_UNROLL for (int position = first; position < min(first + kWidenedPositions, from.positions); ++position) {
    WL_UNROLL for (int j = 0; j < 8; ++j) {
      const int own = min(channel + j, from.channels - 1);
      values[j] = static_cast<float>(decode(codes[from.code_offset(batch, position, head, own)])) *
                  scale_at(from, batch, position, head, own);
    }
    write(position, values);
  }
}

}  // namespace warploom::device
