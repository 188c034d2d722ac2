// One suite for both: kernels run on the GPU if there is one, and otherwise on the simulator.
// Setting WARPLOOM_SIM_GPUS chooses the simulator either way.
#include <dlfcn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>

#include "support/support.hpp"

namespace {

/// Asks in a child process: a driver that has been loaded cannot be replaced.
bool has_real_gpu() {
  const pid_t child = fork();
  if (child == 0) _exit(warploom::gpu_count() > 0 ? 0 : 1);
  int status = 1;
  waitpid(child, &status, 0);
  return status == 0;
}

}  // namespace

int main(int argc, char** argv) try {
  testing::InitGoogleTest(&argc, argv);
  const auto folder = std::filesystem::canonical("/proc/self/exe").parent_path();
  setenv("WARPLOOM_CACHE_DIR", (folder / "cache").c_str(), 0);
  if (std::getenv("WARPLOOM_SIM_GPUS") != nullptr || !has_real_gpu()) {
    setenv("WARPLOOM_CUBLASLT", "off", 1);
    setenv("WARPLOOM_DUMP_DIR", (folder / "dump").c_str(), 0);
    if (dlopen((folder / "simulator/libcuda.so.1").c_str(), RTLD_NOW) == nullptr) throw std::runtime_error(dlerror());
  }
  fmt::print("Kernels run on: {}\n", warploom::gpu_info(warploom::gpu()).name);
  return RUN_ALL_TESTS();
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
