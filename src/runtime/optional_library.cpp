#include "runtime/optional_library.hpp"

#include <dlfcn.h>

#include "core/fail.hpp"
#include "runtime/diagnostics.hpp"
#include "runtime/library_search.hpp"

namespace warploom {

OptionalLibrary::OptionalLibrary(const char* variable, const std::vector<std::string>& file_names)
    : path_(environment(variable)) {
  if (!path_.empty()) {
    if (path_ == "off") path_.clear();
    return;
  }
  // A copy that the program already has, such as PyTorch's, comes first.
  for (const std::string& name : file_names) {
    if (path_.empty() && dlopen(name.c_str(), RTLD_LAZY | RTLD_NOLOAD) != nullptr) path_ = name;
  }
  if (path_.empty()) path_ = find_library(file_names);
}

void* OptionalLibrary::symbol(const char* name) const {
  void* library = dlopen(path_.c_str(), RTLD_LAZY);
  if (library == nullptr) fail(ErrorKind::unavailable, "{} did not load ({})", path_, dlerror());
  void* address = dlsym(library, name);
  if (address == nullptr) fail(ErrorKind::unavailable, "{} lacks {}", path_, name);
  return address;
}

void OptionalLibrary::fail_call(const char* name, int status) {
  fail(ErrorKind::driver, "{} failed with status {}", name, status);
}

}  // namespace warploom
