// Clears the largest magnitudes that later kernels raise.
#pragma once

#include "device/ptx/sync.cuh"
#include "ops/attention/code_arguments.cuh"

namespace warploom::device {

extern "C" __global__ void WL_KERNEL_NAME(const __grid_constant__ ClearArguments args) {
  ptx::wait_for_previous_kernel();
  args.words[threadIdx.x * args.stride] = 0;
}

}  // namespace warploom::device
