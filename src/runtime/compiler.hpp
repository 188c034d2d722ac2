#pragma once

#include <span>
#include <string>

namespace warploom {

struct CompiledKernel {
  std::string cubin, ptx;
  std::string report;  ///< What the compiler said, with registers and spills.

  friend bool operator==(const CompiledKernel&, const CompiledKernel&) = default;
};

/// Which NVRTC this process uses. Finding it does not load it, so a kernel that is on disk never pays for that.
struct CompilerIdentity {
  std::string path;
  /// Tells releases apart, patch releases too, and is the same for a copy of the library in another place.
  std::string fingerprint;
};

/// Throws, saying how to get NVRTC, if there is none.
const CompilerIdentity& compiler_identity();
/// Such as "13.0".
std::string compiler_version();

/// `source` may include any embedded file.
CompiledKernel compile(const std::string& source, std::span<const std::string> flags);

}  // namespace warploom
