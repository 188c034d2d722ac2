#pragma once

#include <functional>

#include "cli/model.hpp"
#include "warploom/tensor.hpp"

namespace warploom::cli {

/// A call of that product, which owns its random inputs and its output.
std::function<void()> trial_product(const ProductShape& shape, Device device);

}  // namespace warploom::cli
