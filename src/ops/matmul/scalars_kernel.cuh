// cuBLASLt takes one factor from the device, and then wants the zero that goes with it from there too.
#pragma once

#include "device/ptx/sync.cuh"

namespace warploom::device {

struct ScalarsArguments {
  const float* factors[2];  ///< The second may be null.
  float* alpha_and_beta;
};

extern "C" __global__ void __launch_bounds__(32) WL_KERNEL_NAME(const __grid_constant__ ScalarsArguments args) {
  ptx::wait_for_previous_kernel();
  if (threadIdx.x != 0) return;
  args.alpha_and_beta[0] = *args.factors[0] * (args.factors[1] == nullptr ? 1 : *args.factors[1]);
  args.alpha_and_beta[1] = 0;
}

}  // namespace warploom::device
