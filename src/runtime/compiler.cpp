#include "runtime/compiler.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <fstream>
#include <memory>
#include <vector>

#include "core/fail.hpp"
#include "runtime/diagnostics.hpp"
#include "runtime/driver.hpp"
#include "runtime/embedded_sources.hpp"
#include "runtime/hash.hpp"
#include "runtime/library_search.hpp"
#include "warploom/system.hpp"

namespace warploom {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kAdvice =
    "Warploom compiles its GPU kernels with NVRTC. Install it with `pip install nvidia-cuda-nvrtc` (for a CUDA 12 "
    "driver, nvidia-cuda-nvrtc-cu12) or with the CUDA toolkit, or set WARPLOOM_NVRTC to the library's path.";

fs::path find_nvrtc() {
  std::error_code ignored;
  if (fs::path chosen = environment("WARPLOOM_NVRTC"); !chosen.empty()) {
    if (fs::is_regular_file(chosen, ignored)) return chosen;
    fail(ErrorKind::unavailable, "WARPLOOM_NVRTC is '{}', which is not a file. {}", chosen.string(), kAdvice);
  }
  // A driver loads code from its own major version and older ones.
  int driver_version = 13000;
  if (gpu_count() > 0) driver().version(&driver_version);
  std::vector<std::string> names;
  for (int major = driver_version / 1000; major >= 12; --major) names.push_back(fmt::format("libnvrtc.so.{}", major));
  // NVRTC 13 has dropped Volta.
  for (int index = 0; index < gpu_count(); ++index) {
    if (gpu_info(gpu(index)).architecture < 75 && names.size() > 1) std::ranges::sort(names);
  }
  if (fs::path path = find_library(names); !path.empty()) return path;
  fail(ErrorKind::unavailable, "NVRTC (libnvrtc.so, version 12 to {}) was not found. {}", driver_version / 1000,
       kAdvice);
}

CompilerIdentity identify() {
  const fs::path path = fs::canonical(find_nvrtc());
  // The first page holds the build ID and the size of every segment.
  std::string head(4096, '\0');
  std::ifstream(path, std::ios::binary).read(head.data(), std::ssize(head));
  log_line("NVRTC is {}", path.string());
  return {path, hash_hex(fmt::format("{} {}", fs::file_size(path), head))};
}

using Program = struct ProgramHandle*;

struct Nvrtc {
  Nvrtc() {
    const fs::path path = compiler_identity().path;
    library = dlopen(path.c_str(), RTLD_NOW);
    if (library == nullptr) fail(ErrorKind::unavailable, "NVRTC did not load ({}). {}", dlerror(), kAdvice);
    call("nvrtcVersion", &major, &minor);
    // NVRTC opens its companion by name alone, which fails in a wheel's folder unless that is already loaded.
    dlopen((path.parent_path() / fmt::format("libnvrtc-builtins.so.{}.{}", major, minor)).c_str(), RTLD_NOW);
  }

  template <class... Arguments>
  int try_call(const std::string& name, Arguments... arguments) const {
    void* function = dlsym(library, name.c_str());
    if (function == nullptr) fail(ErrorKind::unavailable, "{} lacks {}. {}", compiler_identity().path, name, kAdvice);
    return reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
  }

  template <class... Arguments>
  void call(const std::string& name, Arguments... arguments) const {
    if (const int status = try_call(name, arguments...))
      fail(ErrorKind::compilation, "{} failed with {}", name, status);
  }

  std::string fetch(Program program, const std::string& what) const {
    std::size_t size = 0;
    call("nvrtcGet" + what + "Size", program, &size);
    std::string bytes(size, '\0');
    call("nvrtcGet" + what, program, bytes.data());
    return bytes;
  }

  std::string fetch_text(Program program, const std::string& what) const {
    const std::string text = fetch(program, what);
    return text.substr(0, text.find('\0'));
  }

  void* library = nullptr;
  int major = 0, minor = 0;
};

const Nvrtc& nvrtc() {
  static const Nvrtc loaded;
  return loaded;
}

}  // namespace

const CompilerIdentity& compiler_identity() {
  static const CompilerIdentity identity = identify();
  return identity;
}

std::string compiler_version() { return fmt::format("{}.{}", nvrtc().major, nvrtc().minor); }

CompiledKernel compile(const std::string& source, std::span<const std::string> flags) {
  const ProfilerRange range("compile");
  const Nvrtc& api = nvrtc();
  std::vector<const char*> paths, texts, options;
  for (const EmbeddedSource& file : embedded_sources()) {
    paths.push_back(file.path);
    texts.push_back(file.text);
  }
  for (const std::string& flag : flags) options.push_back(flag.c_str());
  // The driver's own cache would hide the assembler's report, and keep a second copy of each kernel.
  if (api.major * 100 + api.minor >= 1209) options.push_back("--no-cache");

  Program program = nullptr;
  api.call("nvrtcCreateProgram", &program, source.c_str(), "kernel.cu", static_cast<int>(paths.size()), texts.data(),
           paths.data());
  const std::shared_ptr<ProgramHandle> owner(program,
                                             [&](Program done) { api.try_call("nvrtcDestroyProgram", &done); });
  const int status = api.try_call("nvrtcCompileProgram", program, static_cast<int>(options.size()), options.data());
  std::string report = api.fetch_text(program, "ProgramLog");
  if (status != 0) fail(ErrorKind::compilation, "NVRTC {} could not compile a kernel:\n{}", compiler_version(), report);
  return {api.fetch(program, "CUBIN"), api.fetch_text(program, "PTX"), std::move(report)};
}

}  // namespace warploom
