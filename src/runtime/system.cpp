#include "warploom/system.hpp"

#include "core/fail.hpp"
#include "runtime/compiler.hpp"
#include "runtime/disk_cache.hpp"
#include "runtime/driver.hpp"

namespace warploom {

std::string_view version() { return WARPLOOM_VERSION; }

SystemInfo system_info() {
  SystemInfo info;
  info.version = version();
  info.cache_directory = DiskCache::standard().directory();
  try {
    int number = 0;
    check(driver().version(&number), "read its version");
    info.driver = fmt::format("{}.{}", number / 1000, number % 1000 / 10);
    for (int index = 0; index < gpu_count(); ++index) info.gpus.push_back(gpu_info(gpu(index)));
  } catch (const Error& error) {
    info.driver_problem = error.what();
  }
  try {
    info.nvrtc = fmt::format("{} ({})", compiler_version(), compiler_identity().path);
  } catch (const Error& error) {
    info.nvrtc_problem = error.what();
  }
  return info;
}

}  // namespace warploom
