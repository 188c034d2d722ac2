// The functions over expressions, called by name: for saved graphs, and for C.
#pragma once

#include "expr/origin.hpp"

namespace warploom {

/// A result that does not exist for these arguments has no value.
Operands call_by_name(std::string_view name, const Operands& operands, std::span<const Option> options);

Expr constant_of(double value, Expr::Type type);

}  // namespace warploom
