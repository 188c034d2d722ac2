#include "runtime/driver.hpp"

#include <dlfcn.h>
#include <pthread.h>

#include "core/fail.hpp"

namespace warploom {
namespace {

constexpr std::string_view kAdvice =
    "GPU tensors need an NVIDIA GPU with driver 525 or later (https://www.nvidia.com/drivers; in a container, start it "
    "with --gpus all). CPU tensors work without one.";

bool started_before_fork = false;

std::string describe(const Driver& api, cuda::Result result) {
  const char *name = nullptr, *meaning = nullptr;
  api.error_name(result, &name);
  api.error_string(result, &meaning);
  return name != nullptr && meaning != nullptr ? fmt::format("{}: {}", name, meaning) : fmt::format("error {}", result);
}

Driver load() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) fail(ErrorKind::unavailable, "The CUDA driver was not found ({}). {}", dlerror(), kAdvice);
  Driver api;
  const auto find = [&](const char* symbol) {
    void* address = dlsym(library, symbol);
    if (address == nullptr)
      fail(ErrorKind::unavailable, "The CUDA driver is too old: it lacks {}. {}", symbol, kAdvice);
    return address;
  };
#define WL_FIND(member, symbol, ...) api.member = reinterpret_cast<decltype(api.member)>(find(#symbol));
  WL_CUDA_FUNCTIONS(WL_FIND)
#undef WL_FIND
  if (const cuda::Result result = api.init(0); result != cuda::kSuccess) {
    fail(ErrorKind::unavailable, "The CUDA driver did not start ({}). {}", describe(api, result), kAdvice);
  }
  pthread_atfork(nullptr, nullptr, [] { started_before_fork = true; });
  return api;
}

}  // namespace

const Driver& driver() {
  static const Driver api = load();
  if (started_before_fork) {
    fail(ErrorKind::unavailable,
         "This process was forked after CUDA had started, and so cannot use a GPU. Fork before the first GPU call, or "
         "start the process afresh (in Python, with the 'spawn' method). CPU tensors still work.");
  }
  return api;
}

void fail_driver_call(cuda::Result result, std::string_view action) {
  fail(result == cuda::kOutOfMemory ? ErrorKind::out_of_memory : ErrorKind::driver, "CUDA could not {} ({})", action,
       describe(driver(), result));
}

}  // namespace warploom
