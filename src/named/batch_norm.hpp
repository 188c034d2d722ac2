// The parts of an eager batch norm, which one across ranks puts in another order.
#pragma once

#include "named/recipes.hpp"
#include "warploom/batch_norm.hpp"

namespace warploom::named {

/// With the parameters as inputs.
Call batch_norm_call(const char* operation, const BatchNormOptions& options);
/// On `x`, with any statistics that are already in `options`.
Call batch_norm_call_again(const Tensor& x, const BatchNormOptions& options);
/// Also writes the statistics that `options` has, and moves the running ones.
void run_with_statistics(Call& call, const BatchNormOptions& options, Stream stream);

}  // namespace warploom::named
