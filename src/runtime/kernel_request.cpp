#include "runtime/kernel_request.hpp"

#include <set>
#include <utility>

#include "core/fail.hpp"
#include "runtime/diagnostics.hpp"
#include "runtime/embedded_sources.hpp"
#include "runtime/hash.hpp"

namespace warploom {
namespace {

thread_local std::set<SharedRequest>* rehearsed = nullptr;

}  // namespace

void note_rehearsed(const SharedRequest& request) {
  constexpr std::size_t kMostKernels = 5000;
  if (rehearsed == nullptr) return;
  rehearsed->insert(request);
  if (rehearsed->size() > kMostKernels) {
    fail(ErrorKind::compilation,
         "these calls need over {} kernels; fix the sizes that are compiled in, such as a head's", kMostKernels);
  }
}

std::vector<KernelRequest> rehearsed_kernels(const std::function<void()>& calls) {
  std::set<SharedRequest> found;
  const std::shared_ptr<std::set<SharedRequest>> outer(std::exchange(rehearsed, &found),
                                                       [](auto* before) { rehearsed = before; });
  calls();
  std::vector<KernelRequest> requests;
  requests.reserve(found.size());
  for (const SharedRequest& request : found) requests.push_back(*request);
  return requests;
}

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
