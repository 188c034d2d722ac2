#include "runtime/library_search.hpp"

#include <dlfcn.h>
#include <link.h>

#include <mutex>
#include <span>

#include "runtime/diagnostics.hpp"
#include "warploom/system.hpp"

namespace warploom {
namespace {

std::mutex added_mutex;
std::vector<std::filesystem::path> added_directories;

/// LD_LIBRARY_PATH, the program's run path and the system's folders.
std::vector<std::filesystem::path> loader_directories() {
  void* program = dlopen(nullptr, RTLD_NOW);
  Dl_serinfo sizes{};
  if (dlinfo(program, RTLD_DI_SERINFOSIZE, &sizes) != 0) return {};
  std::vector<Dl_serinfo> storage(sizes.dls_size / sizeof(Dl_serinfo) + 1, sizes);
  if (dlinfo(program, RTLD_DI_SERINFO, storage.data()) != 0) return {};
  std::vector<std::filesystem::path> directories;
  for (const Dl_serpath& entry : std::span(storage[0].dls_serpath, sizes.dls_cnt)) {
    directories.emplace_back(entry.dls_name);
  }
  return directories;
}

std::vector<std::filesystem::path> library_directories() {
  const std::lock_guard lock(added_mutex);
  std::vector<std::filesystem::path> directories = added_directories;
  for (const char* variable : {"CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"}) {
    if (const std::filesystem::path root = environment(variable); !root.empty()) {
      directories.insert(directories.end(), {root / "lib64", root / "lib"});
    }
  }
  const auto loader = loader_directories();
  directories.insert(directories.end(), loader.begin(), loader.end());
  directories.emplace_back("/usr/local/cuda/lib64");
  return directories;
}

}  // namespace

void add_library_directory(const std::string& directory) {
  const std::lock_guard lock(added_mutex);
  added_directories.emplace_back(directory);
}

std::filesystem::path find_library(const std::vector<std::string>& file_names) {
  const std::vector<std::filesystem::path> directories = library_directories();
  std::error_code ignored;
  for (const std::string& name : file_names) {
    for (const std::filesystem::path& directory : directories) {
      if (std::filesystem::is_regular_file(directory / name, ignored)) return directory / name;
    }
  }
  return {};
}

}  // namespace warploom
