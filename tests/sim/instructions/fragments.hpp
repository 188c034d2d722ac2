// How a warp's registers hold the matrices of a product. mma.sync and wgmma share these layouts.
#pragma once

#include "sim/machine.hpp"

namespace sim {

/// Every product sums over 32 bytes of each operand.
inline int product_depth(Type type) { return 256 / type.bits; }

/// The left operand, 16 rows by `product_depth`, row-major.
std::vector<float> left_from_registers(Warp& warp, const std::vector<int>& registers, Type type);

/// d = left right, plus c unless that is empty. `right` is `product_depth` rows, row-major.
void multiply_into(Warp& warp, const std::vector<int>& d, const std::vector<int>& c, const std::vector<float>& left,
                   const std::vector<float>& right, bool integers);

}  // namespace sim
