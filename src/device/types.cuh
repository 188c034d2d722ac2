#pragma once

// Marks scalar logic that kernels and the CPU references share.
#ifdef __CUDA_ARCH__
#define WL_SHARED __device__ __forceinline__
#define WL_NO_UNROLL _Pragma("unroll 1")
#else
#include <cmath>
#define WL_SHARED inline
#define WL_NO_UNROLL
#endif

// Types that host code and kernels share. Kernels include no system header.
namespace warploom::device {

using u8 = unsigned char;
using i8 = signed char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

struct f16 {
  u16 bits;
};

struct bf16 {
  u16 bits;
};

struct e4m3 {
  u8 bits;
};

struct e5m2 {
  u8 bits;
};

struct e8m0 {
  u8 bits;
};

/// Any byte but zero is true.
struct boolean {
  u8 bits;
};

/// A tensor's address, and its strides in elements. Packed tensors have a batch stride of zero.
struct Strided {
  void* data;
  i64 batch, head, row, column;
};

template <class T>
WL_SHARED T* address_of(const Strided& view, int batch, int head, int row) {
  return static_cast<T*>(view.data) + batch * view.batch + head * view.head + row * view.row;
}

/// A vector of int32. Null if it was not given.
struct IntVector {
  const int* data;
  i64 stride;

  WL_SHARED explicit operator bool() const { return data != nullptr; }
  WL_SHARED int operator[](int index) const { return data[index * stride]; }
};

/// A tensor of int32 or int64, with up to three axes.
struct Indices {
  Strided view;
  int wide;

  WL_SHARED explicit operator bool() const { return view.data != nullptr; }
  WL_SHARED i64 at(int batch, int axis, int row) const {
    return wide != 0 ? *address_of<i64>(view, batch, axis, row) : *address_of<int>(view, batch, axis, row);
  }
};

/// The copy engine's description of a tensor; see runtime/tensor_map.hpp.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

}  // namespace warploom::device
