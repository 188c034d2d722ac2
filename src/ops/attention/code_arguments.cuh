#pragma once

#include "ops/attention/arguments.cuh"

// What the host passes to the kernels that rewrite attention's inputs.
namespace warploom::device {

/// A tensor of [batch, position, head, channel] with its scales. The CPU reference reads it too.
struct CodedView {
  Strided codes, scales;
  int shifts[4];  // NOLINT(modernize-avoid-c-arrays): along each axis, the logarithm of how many places share a scale.
  int positions, heads, channels;
  int interleaved, tiled, scales_are_powers;

  WL_SHARED i64 code_offset(int batch, int position, int head, int channel) const {
    return batch * codes.batch + position * codes.row +
           (interleaved != 0 ? interleaved_offset(codes, head * channels + channel)
                             : head * codes.head + channel * codes.column);
  }

  WL_SHARED i64 scale_offset(int batch, int position, int head, int channel) const {
    if (tiled == 0) {
      return (batch >> shifts[0]) * scales.batch + (position >> shifts[1]) * scales.row +
             (head >> shifts[2]) * scales.head + (channel >> shifts[3]) * scales.column;
    }
    const i64 row = (i64{batch} * positions + position) * heads + head, column = channel / 32;
    return (row / 128 * ((channels + 127) / 128) + column / 4) * 512 + row % 32 * 16 + row % 128 / 32 * 4 + column % 4;
  }
};

/// A thread widens 8 channels at this many positions.
inline constexpr int kWidenedPositions = 4;

struct WidenArguments {
  CodedView from;
  Strided to;
  i64 tasks;
  int is_chunked;  ///< Each 8 channels can be read at once, and share their scale.
};

/// One of q, k and v.
struct QuantizeSide {
  Strided from, to, scales;
  const WorkQueue* queue;
  int heads, positions, blocks;
};

struct QuantizeArguments {
  QuantizeSide sides[3];  // NOLINT(modernize-avoid-c-arrays)
};

struct ClearArguments {
  u32* words;
  i64 stride;
};

}  // namespace warploom::device
