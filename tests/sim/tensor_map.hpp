#pragma once

#include <array>
#include <span>

#include "sim/types.hpp"

namespace sim {

/// The simulator's contents of the 128 opaque bytes. Axes run from the innermost.
struct TensorMap {
  static constexpr u32 kMagic = 0x70616d74;

  u32 magic;
  u8 rank, element_bytes;
  u8 swizzle_bytes;  ///< Zero, 32, 64 or 128.
  u64 address;
  std::array<u64, 5> sizes, strides;  ///< Strides are in bytes.
  std::array<u16, 5> box;

  u32 box_bytes() const;
  /// Reads the box at `origin` in the order in which it lies in shared memory before the swizzle.
  void gather(std::span<const int> origin, u8* out) const;
  void scatter(std::span<const int> origin, const u8* in) const;

 private:
  /// Calls `visit(offset in the box, global memory, bytes)` for the part of each row that is inside the tensor.
  template <class Visit>
  void for_each_row(std::span<const int> origin, const Visit& visit) const;
};
static_assert(sizeof(TensorMap) <= 128);

/// Where the 16-byte chunk at `address` really lies. The pattern follows the address's own bits.
inline u32 swizzled(u32 address, u32 swizzle_bytes) {
  return swizzle_bytes == 0 ? address : address ^ ((address >> 7) % (swizzle_bytes / 16) << 4);
}

/// cuTensorMapEncodeTiled, with the checks that its documentation lists.
void encode_tensor_map(void* out, int type, u32 rank, const void* address, const u64* sizes, const u64* strides,
                       const u32* box, const u32* steps, int interleave, int swizzle, int promotion, int fill);

}  // namespace sim
