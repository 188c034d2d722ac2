#include "sim/tensor_map.hpp"

#include <algorithm>
#include <cstring>

#include "sim/fault.hpp"
#include "sim/memory.hpp"

namespace sim {

u32 TensorMap::box_bytes() const {
  u32 bytes = element_bytes;
  for (int axis = 0; axis < rank; ++axis) bytes *= box[axis];
  return bytes;
}

template <class Visit>
void TensorMap::for_each_row(std::span<const int> origin, const Visit& visit) const {
  const u32 row_bytes = box[0] * element_bytes;
  const i64 begin = std::max(origin[0], 0), end = std::min<i64>(origin[0] + box[0], static_cast<i64>(sizes[0]));
  for (u32 row = 0; row < box_bytes() / row_bytes; ++row) {
    u64 source = address + begin * element_bytes;
    bool inside = begin < end;
    for (u32 axis = 1, rest = row; axis < rank; rest /= box[axis++]) {
      const i64 position = origin[axis] + i64{rest % box[axis]};
      inside = inside && position >= 0 && position < static_cast<i64>(sizes[axis]);
      source += position * strides[axis];
    }
    if (!inside) continue;
    const std::size_t bytes = (end - begin) * element_bytes;
    visit(row * row_bytes + (begin - origin[0]) * element_bytes, global_memory().checked(source, bytes, element_bytes),
          bytes);
  }
}

void TensorMap::gather(std::span<const int> origin, u8* out) const {
  std::memset(out, 0, box_bytes());
  for_each_row(origin,
               [&](i64 offset, const u8* memory, std::size_t bytes) { std::memcpy(out + offset, memory, bytes); });
}

void TensorMap::scatter(std::span<const int> origin, const u8* in) const {
  for_each_row(origin, [&](i64 offset, u8* memory, std::size_t bytes) { std::memcpy(memory, in + offset, bytes); });
}

void encode_tensor_map(void* out, int type, u32 rank, const void* address, const u64* sizes, const u64* strides,
                       const u32* box, const u32* steps, int interleave, int swizzle, int promotion, int fill) {
  constexpr std::array<u8, 12> kElementBytes{1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4};
  require(type >= 0 && type < std::ssize(kElementBytes), "tensor map: unknown element type {}", type);
  require(interleave == 0 && fill == 0, "tensor map: interleaving and NaN fill are not simulated");
  require(swizzle >= 0 && swizzle <= 3 && promotion >= 0 && promotion <= 3, "tensor map: unknown swizzle or promotion");
  require(reinterpret_cast<u64>(out) % 64 == 0, "tensor map: the map itself must be aligned to 64 bytes");
  require(rank >= 1 && rank <= 5, "tensor map: the rank is {}, not 1 to 5", rank);
  TensorMap map{.magic = TensorMap::kMagic,
                .rank = static_cast<u8>(rank),
                .element_bytes = kElementBytes[type],
                .swizzle_bytes = static_cast<u8>(swizzle == 0 ? 0 : 16 << swizzle),
                .address = reinterpret_cast<u64>(address)};
  require(map.address != 0 && map.address % 16 == 0, "tensor map: the address {} is not a multiple of 16", address);
  for (u32 axis = 0; axis < rank; ++axis) {
    require(sizes[axis] >= 1 && sizes[axis] <= u64{1} << 32, "tensor map: size {} is not 1 to 2^32", sizes[axis]);
    require(box[axis] >= 1 && box[axis] <= 256, "tensor map: box size {} is not 1 to 256", box[axis]);
    require(steps[axis] == 1, "tensor map: element strides are not simulated");
    map.sizes[axis] = sizes[axis];
    map.box[axis] = static_cast<u16>(box[axis]);
    if (axis == 0) continue;
    map.strides[axis] = strides[axis - 1];
    require(map.strides[axis] % 16 == 0 && map.strides[axis] < u64{1} << 40,
            "tensor map: stride {} is not a multiple of 16 below 2^40", map.strides[axis]);
  }
  const u32 row_bytes = box[0] * map.element_bytes;
  require(row_bytes % 16 == 0, "tensor map: a box row of {} bytes is not a multiple of 16", row_bytes);
  require(swizzle == 0 || row_bytes <= map.swizzle_bytes, "tensor map: a box row of {} bytes exceeds the swizzle",
          row_bytes);
  require(swizzle == 0 || row_bytes == map.swizzle_bytes,
          "tensor map: rows narrower than the swizzle are not simulated");
  std::memcpy(out, &map, sizeof map);
}

}  // namespace sim
