#pragma once

#include <string>
#include <vector>

namespace warploom {

/// All that decides a kernel's code, but for the compiler.
struct KernelRequest {
  std::string stem;  ///< How its name starts.
  std::string text;  ///< Defines the entry point WL_KERNEL_NAME.
  int architecture = 0;

  std::vector<std::string> flags() const;
  /// Unique to the request and to this build's templates.
  std::string key() const;
};

const std::string& templates_hash();

}  // namespace warploom
