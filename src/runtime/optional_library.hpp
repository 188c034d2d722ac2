#pragma once

#include <string>
#include <vector>

namespace warploom {

/// One of NVIDIA's libraries that Warploom uses if it is there. Finding it does not load it.
class OptionalLibrary {
 public:
  /// The environment's `variable` may give its path, or "off".
  OptionalLibrary(const char* variable, const std::vector<std::string>& file_names);

  bool exists() const { return !path_.empty(); }

  /// Loads the library if need be.
  template <class Result = int, class... Arguments>
  Result call(const char* name, Arguments... arguments) const {
    return reinterpret_cast<Result (*)(Arguments...)>(symbol(name))(arguments...);
  }

  /// Throws unless the function gives zero.
  template <class... Arguments>
  void check(const char* name, Arguments... arguments) const {
    if (const int status = call(name, arguments...)) fail_call(name, status);
  }

  void* symbol(const char* name) const;
  [[noreturn]] static void fail_call(const char* name, int status);

 private:
  std::string path_;
};

}  // namespace warploom
