// The tuner's work on a result. A warp takes 256 elements at a time, so that a small wrong patch is not lost in a norm.
#pragma once

#include "device/ptx/sync.cuh"
#include "plan/inspect_arguments.cuh"

namespace warploom::device {

WL_DEVICE void read_through_cache(const InspectArguments& args, i64 thread, i64 threads) {
  const auto* chunks = static_cast<const uint4*>(args.tensor.data);
  u32 bits = 0;
  _Pragma("unroll 4") for (i64 i = thread; i < args.count / 16; i += threads) bits += chunks[i].x;
  if (bits == 1) *args.differs = 0;  // Keeps the loads.
}

extern "C" __global__ void __launch_bounds__(256) WL_KERNEL_NAME(const __grid_constant__ InspectArguments args) {
  using T = Config::Element;
  ptx::wait_for_previous_kernel();
  const i64 thread = i64{blockIdx.x} * blockDim.x + threadIdx.x, threads = i64{gridDim.x} * blockDim.x;
  if (args.inspection == kRead) return read_through_cache(args, thread, threads);
  for (i64 first = thread / kWarpSize * 256; first < args.count; first += 8 * threads) {
    float error = 0, norm = 0;
    for (i64 i = first + lane_index(); i < min(first + 256, args.count); i += kWarpSize) {
      const i64 line = i / args.columns, matrix = line / args.rows;
      T* element = address_of<T>(args.tensor, matrix / args.heads, matrix % args.heads, line % args.rows) +
                   i % args.columns * args.tensor.column;
      T* copy = static_cast<T*>(args.copy) + i;
      if (args.inspection == kSave) *copy = *element;
      if (args.inspection == kRestore) *element = *copy;
      if (args.inspection == kPoison) *element = encode<T>(kSame<decltype(decode(T{})), float> ? not_a_number() : 77);
      if (args.inspection != kCompare) continue;
      const auto got = decode(*element), wanted = decode(*copy);
      const bool finite = fabsf(wanted) < infinity(),
                 same = got == wanted || (!(fabsf(got) >= 0) && !(fabsf(wanted) >= 0));
      const float difference = same ? 0 : math::subtract(got + 0, wanted + 0);
      error = fmaf(difference, difference, error);
      norm += finite ? static_cast<float>(wanted) * wanted : 0;
    }
    WL_UNROLL for (int distance = 1; distance < kWarpSize; distance *= 2) {
      error += __shfl_xor_sync(~0U, error, distance);
      norm += __shfl_xor_sync(~0U, norm, distance);
    }
    if (error != 0 && !(error <= args.tolerance * args.tolerance * norm)) *args.differs = 1;
  }
}

}  // namespace warploom::device
