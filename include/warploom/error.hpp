#pragma once

#include <stdexcept>
#include <string>

#include "warploom/export.hpp"

namespace warploom {

enum class ErrorKind {
  invalid_argument,  ///< The call is wrong. Nothing was written.
  unavailable,       ///< The driver, a GPU or NVRTC is missing. The message says how to get it.
  out_of_memory,
  compilation,  ///< NVRTC rejected a kernel.
  driver,       ///< A call to the CUDA driver or to NCCL failed, or another rank did not answer.
};

/// The one exception type that Warploom throws.
class WARPLOOM_API Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  ErrorKind kind() const noexcept { return kind_; }

 private:
  ErrorKind kind_;
};

}  // namespace warploom
