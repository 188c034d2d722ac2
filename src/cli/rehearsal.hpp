#pragma once

#include "cli/model.hpp"

namespace warploom::cli {

/// Makes on a `target_gpu` the eager calls that a model's layers make, with every number of tokens up to `largest`.
void rehearse_model(const Model& model, std::int64_t tensor_parallel, std::int64_t largest, Device target);

}  // namespace warploom::cli
