#include "runtime/tensor_map.hpp"

#include <array>
#include <bit>

#include "core/checker.hpp"
#include "runtime/driver.hpp"

namespace warploom {

bool fits_tensor_map(const Tensor& tensor) {
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    const std::int64_t stride_bytes = tensor.stride(axis) * size_of(tensor.dtype());
    if (tensor.size(axis) > 1 && (stride_bytes < 0 || stride_bytes >= std::int64_t{1} << 40)) return false;
    if (tensor.size(axis) >= std::int64_t{1} << 31) return false;
  }
  return has_aligned_rows(tensor, 16);
}

device::TensorMap make_tensor_map(const Tensor& tensor, std::initializer_list<int> box, bool tf32) {
  const int rank = tensor.rank(), element_bytes = size_of(tensor.dtype());
  std::array<std::uint64_t, 5> sizes{}, strides{};
  std::array<unsigned, 5> box_sizes{};
  constexpr std::array<unsigned, 5> kSteps{1, 1, 1, 1, 1};
  for (int inner = 0; inner < rank; ++inner) {
    const int axis = rank - 1 - inner;
    sizes[inner] = tensor.size(axis);
    // An axis of size one may have any stride in a view, but not in a map.
    strides[inner] = tensor.size(axis) == 1 ? 16 : tensor.stride(axis) * element_bytes;
    box_sizes[inner] = box.begin()[axis];
  }
  const int type = element_bytes == 1   ? cuda::kMapU8
                   : element_bytes == 2 ? cuda::kMapU16
                   : tf32               ? cuda::kMapTf32
                                        : cuda::kMapU32;
  const unsigned row_bytes = box_sizes[0] * element_bytes;
  const int swizzle = row_bytes == 32   ? cuda::kMapSwizzle32
                      : row_bytes == 64 ? cuda::kMapSwizzle64
                                        : cuda::kMapSwizzle128;
  // GCC does not always align a return value's slot, so the map is made elsewhere.
  alignas(64) std::array<std::uint64_t, 16> map;
  check(driver().encode_tensor_map(&map, type, rank, tensor.data(), sizes.data(), &strides[1], box_sizes.data(),
                                   kSteps.data(), 0, swizzle, cuda::kMapPromote128, 0),
        "describe a tensor to the copy engine");
  return std::bit_cast<device::TensorMap>(map);
}

}  // namespace warploom
