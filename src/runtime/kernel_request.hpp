#pragma once

#include <functional>
#include <memory>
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

using SharedRequest = std::shared_ptr<const KernelRequest>;

/// Says that a call on a target would need this kernel.
void note_rehearsed(const SharedRequest& request);
/// The kernels that `calls` would need on targets. Only this thread's calls count.
std::vector<KernelRequest> rehearsed_kernels(const std::function<void()>& calls);

}  // namespace warploom
