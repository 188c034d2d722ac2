#pragma once

// Types that host code and kernels share. Kernels include no system header.
namespace warploom::device {

using u8 = unsigned char;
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

/// The copy engine's description of a tensor; see runtime/tensor_map.hpp.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

}  // namespace warploom::device
