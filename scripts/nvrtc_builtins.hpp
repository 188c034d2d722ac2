// Declares what NVRTC has built in, so that clang-tidy can read the kernels.
#pragma once

#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __forceinline__ inline
#define __CUDACC_VER_MAJOR__ 13
#define __CUDACC_VER_MINOR__ 0
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

#pragma clang force_cuda_host_device begin
struct uint2 {
  unsigned x, y;
};
struct uint4 {
  unsigned x, y, z, w;
};
struct float2 {
  float x, y;
};
struct float4 {
  float x, y, z, w;
};
extern const __device__ uint2 threadIdx, blockIdx, blockDim, gridDim;

template <class T>
T min(T, T);
template <class T>
T max(T, T);
template <class T>
T __ldg(const T*);
template <class T>
T __ldcg(const T*);
template <class T>
T __shfl_sync(unsigned, T, int);
template <class T>
T __shfl_up_sync(unsigned, T, int);
template <class T>
T __shfl_xor_sync(unsigned, T, int);
template <class T, class U>
T atomicAdd(T*, U);
unsigned atomicMax(unsigned*, unsigned);
long long __float2ll_rn(float);
bool __any_sync(unsigned, bool);
bool __all_sync(unsigned, bool);
unsigned __ballot_sync(unsigned, bool);
int __popc(unsigned);
int __clz(int);
void __syncwarp();
void __threadfence();
void __threadfence_block();
int __syncthreads_or(bool);
unsigned long __cvta_generic_to_shared(const void*);
float __uint_as_float(unsigned);
unsigned __float_as_uint(float);
unsigned __byte_perm(unsigned, unsigned, unsigned);
double exp2(double), log2(double), rint(double), fmin(double, double), fmax(double, double), pow(double, double);
float frexpf(float, int*), ldexpf(float, int), log2f(float);
float fabsf(float), expf(float), logf(float), sqrtf(float), tanhf(float), rintf(float);
float floorf(float), ceilf(float), rsqrtf(float), expm1f(float), log1pf(float), erff(float), erfcf(float);
float sinf(float), cosf(float), tanf(float), powf(float, float), fmodf(float, float), __fmul_rn(float, float);
float fmaxf(float, float), fminf(float, float), fmaf(float, float, float);
#pragma clang force_cuda_host_device end
