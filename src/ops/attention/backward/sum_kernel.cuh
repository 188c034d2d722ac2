// Adds up the parts of a gradient, in order, and rounds the sum. Each warp takes a run of one row.
#pragma once

#include "device/ptx/sync.cuh"
#include "ops/attention/backward/arguments.cuh"
#include "ops/attention/row_writer.cuh"

namespace warploom::device {

WL_DEVICE float sum_at(const SumArguments& args, i64 offset) {
  if (args.largest_term != nullptr) {
    const float half_unit = __uint_as_float((127 - half_shift(*args.largest_term, args.headroom)) << 23);
    const float sum = static_cast<float>(static_cast<const i64*>(args.parts.data)[offset]) * half_unit * half_unit;
    return __uint_as_float(*args.largest_term) < infinity() ? sum : not_a_number();
  }
  float sum = 0;
  _Pragma("unroll 4") for (int term = 0; term < args.terms; ++term) sum +=
      static_cast<const float*>(args.parts.data)[offset + term * args.term_stride];
  return sum;
}

extern "C" __global__ void WL_KERNEL_NAME(const __grid_constant__ SumArguments args) {
  ptx::wait_for_previous_kernel();
  const int(&sizes)[4] = args.out.sizes;
  const i64 runs = (sizes[3] - 1) / Config::kRun + 1, warps = blockDim.x / kWarpSize;
  const float inverse = inverse_scale(args.encoding);
  float largest = 0;
  for (i64 task = blockIdx.x * warps + warp_index(); task < runs * sizes[0] * sizes[1] * sizes[2];
       task += gridDim.x * warps) {
    i64 rest = task / runs, from = 0, to = 0;
    const i64 first = (task - rest * runs) * Config::kRun, end = min(first + Config::kRun, i64{sizes[3]});
    WL_UNROLL for (int axis = 2; axis >= 0; --axis) {
      const i64 place = axis == 0 ? rest : rest % sizes[axis];
      from += place * args.parts.strides[axis];
      to += place * args.out.strides[axis];
      rest /= sizes[axis];
    }
    _Pragma("unroll 4") for (i64 column = first + lane_index(); column < end; column += kWarpSize) {
      float sum = sum_at(args, from + column * args.parts.strides[3]);
      largest = ptx::max_keeping_nan(largest, fabsf(sum));
      sum *= inverse;
      const i64 offset = to + column * args.out.strides[3];
      if (args.out_bits == 24) {
        static_cast<float*>(args.out.data)[offset] = sum;
      } else if (args.out_bits < 8) {
        static_cast<u8*>(args.out.data)[offset] = args.out_bits == 3   ? encode<e5m2>(sum).bits
                                                  : args.out_bits == 4 ? encode<e4m3>(sum).bits
                                                                       : encode<i8>(rintf(sum));
      } else {
        static_cast<u16*>(args.out.data)[offset] =
            args.out_bits == 8 ? from_float<bf16>(sum).bits : from_float<f16>(sum).bits;
      }
    }
  }
  if (args.encoding.amax != nullptr) raise_amax(args.encoding.amax, largest);
}

}  // namespace warploom::device
