// merge_attention. A thread takes kStep adjacent channels of one row.
#pragma once

#include "device/ptx/sync.cuh"
#include "ops/attention/merge_arguments.cuh"
#include "ops/attention/partial.cuh"

namespace warploom::device {

extern "C" __global__ void WL_KERNEL_NAME(const __grid_constant__ MergeArguments args) {
  using T = Config::Element;
  constexpr int kStep = Config::kStep, kRowTasks = Config::kChannels / kStep;
  struct alignas(kStep * sizeof(T)) Elements {
    T values[kStep];
  };
  ptx::wait_for_previous_kernel();
  for (i64 task = i64{blockIdx.x} * blockDim.x + threadIdx.x; task < i64{args.rows} * kRowTasks;
       task += gridDim.x * blockDim.x) {
    const auto row = static_cast<int>(task / kRowTasks), channel = static_cast<int>(task % kRowTasks) * kStep;
    const int head = row % args.heads, position = row / args.heads % args.positions,
              batch = row / args.heads / args.positions;
    const auto elements = [&](const MergeState& state) -> Elements& {
      return *reinterpret_cast<Elements*>(address_of<T>(state.out, batch, head, position) + channel * state.out.column);
    };
    const auto load = [&](const MergeState& state) {
      const float lse = *address_of<float>(state.lse, batch, head, position);
      const Elements stored = elements(state);
      // A state with no keys may hold anything.
      const bool empty = lse == -infinity();
      Partial<kStep> partial{empty ? kLowestFloat : lse, empty ? 0.0F : 1.0F};
      WL_UNROLL for (int i = 0; i < kStep; ++i) partial.values[i] = empty ? 0 : to_float(stored.values[i]);
      return partial;
    };
    Partial<kStep> total = load(args.first);
    const Partial<kStep> second = load(args.second);
    total.raise_maximum(fmaxf(total.maximum, second.maximum), kLog2E);
    total.add(second, kLog2E);
    const float factor = total.sum == 0 ? 0 : ptx::reciprocal(total.sum);
    Elements result;
    WL_UNROLL for (int i = 0; i < kStep; ++i) result.values[i] = from_float<T>(total.values[i] * factor);
    elements(args.merged) = result;
    if (channel == 0)
      *address_of<float>(args.merged.lse, batch, head, position) = fmaf(ptx::log2(total.sum), kLn2, total.maximum);
  }
}

}  // namespace warploom::device
