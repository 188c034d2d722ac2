#include "runtime/kernel_request.hpp"

#include "runtime/diagnostics.hpp"
#include "runtime/embedded_sources.hpp"
#include "runtime/hash.hpp"

namespace warploom {

const std::string& templates_hash() {
  static const std::string hash = [] {
    std::string all;
    for (const EmbeddedSource& file : embedded_sources()) all += fmt::format("{}\n{}\n", file.path, file.text);
    return hash_hex(all);
  }();
  return hash;
}

std::vector<std::string> KernelRequest::flags() const {
  // wgmma and setmaxnreg exist only on the "a" target.
  return {fmt::format("-arch=sm_{}{}", architecture, architecture == 90 ? "a" : ""), "-std=c++20", "-default-device",
          "--ptxas-options=-v"};
}

std::string KernelRequest::key() const {
  return hash_hex(fmt::format("{} {} {} {}", templates_hash(), fmt::join(flags(), " "), stem, text));
}

}  // namespace warploom
