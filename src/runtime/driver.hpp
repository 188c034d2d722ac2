#pragma once

#include <string_view>

#include "runtime/cuda_api.hpp"

namespace warploom {

using cuda::Driver;

/// Loads and initialises the driver on first use. Throws, saying what is missing, if that fails.
const Driver& driver();

[[noreturn]] void fail_driver_call(cuda::Result result, std::string_view action);

/// `action` completes "could not ...".
inline void check(cuda::Result result, std::string_view action) {
  if (result != cuda::kSuccess) fail_driver_call(result, action);
}

}  // namespace warploom
