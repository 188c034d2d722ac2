#pragma once

#include <array>
#include <string_view>

#include "warploom/dtype.hpp"

namespace warploom {

/// An element's type as kernels name it; see device/types.cuh.
inline std::string_view device_type(DType type) {
  constexpr std::array kNames{"boolean", "u8",   "i8",  "int",  "i64",   "e8m0",
                              "e4m3",    "e5m2", "f16", "bf16", "float", "double"};
  return kNames.at(static_cast<std::size_t>(type));
}

}  // namespace warploom
