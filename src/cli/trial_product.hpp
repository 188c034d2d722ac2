#pragma once

#include <functional>

#include "cli/model.hpp"

namespace warploom::cli {

/// What follows a product.
struct Extras {
  bool bias = false, residual = false;
  std::optional<Activation> activation{};
};

/// Of the left factor, for one of `product_types`.
DType input_type_for(const std::string& name);

/// Runs a product of that shape on random tensors, which it owns.
std::function<void()> trial_product(const ProductShape& shape, Device device, const Extras& extras = {});

}  // namespace warploom::cli
