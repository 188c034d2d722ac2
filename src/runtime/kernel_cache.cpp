#include "runtime/kernel_cache.hpp"

#include <cstdlib>
#include <vector>

#include "runtime/diagnostics.hpp"
#include "runtime/disk_cache.hpp"
#include "runtime/embedded_sources.hpp"
#include "runtime/files.hpp"
#include "runtime/hash.hpp"
#include "runtime/once_map.hpp"

namespace warploom {
namespace {

const std::string& templates_hash() {
  static const std::string hash = [] {
    std::string all;
    for (const EmbeddedSource& file : embedded_sources()) all += fmt::format("{}\n{}\n", file.path, file.text);
    return hash_hex(all);
  }();
  return hash;
}

/// Reads the N of "N suffix" in the assembler's report.
int number_before(const std::string& report, std::string_view suffix) {
  const std::size_t end = report.find(suffix);
  if (end == std::string::npos) return 0;
  return static_cast<int>(std::strtol(&report[report.rfind(' ', end - 1) + 1], nullptr, 10));
}

void dump(const std::string& name, const std::string& source, const CompiledKernel& kernel) {
  const std::filesystem::path directory = environment("WARPLOOM_DUMP_DIR");
  if (directory.empty()) return;
  std::error_code ignored;
  std::filesystem::create_directories(directory, ignored);
  const auto write = [&](const char* extension, const std::string& bytes) {
    if (!publish_file(directory / (name + extension), bytes)) log_line("could not write to {}", directory.string());
  };
  write(".cu", source);
  write(".ptx", kernel.ptx);
  write(".cubin", kernel.cubin);
  write(".log", kernel.report);
}

}  // namespace

KernelBinary obtain_kernel(const std::string& stem, const std::string& text, int architecture) {
  // wgmma and setmaxnreg exist only on the "a" target.
  std::vector<std::string> flags{fmt::format("-arch=sm_{}{}", architecture, architecture == 90 ? "a" : ""),
                                 "-std=c++20", "-default-device", "--ptxas-options=-v"};
  const std::string hash = hash_hex(
      fmt::format("{} {} {} {}", compiler_identity().fingerprint, templates_hash(), fmt::join(flags, " "), text));
  const std::string name = fmt::format("{}_{}", stem, hash);

  static auto& memory = *new OnceMap<std::string, KernelBinary>;
  std::string origin = "memory";
  KernelBinary binary = memory.get(name, [&] {
    Stopwatch stopwatch;
    std::optional<CompiledKernel> kernel = DiskCache::standard().find(name);
    origin = kernel ? "disk" : "compiled";
    if (!kernel) {
      flags.push_back("-DWL_KERNEL_NAME=" + name);
      kernel = compile(text, flags);
      DiskCache::standard().store(name, *kernel);
    }
    const KernelInfo info{.name = name,
                          .origin = origin,
                          .registers = number_before(kernel->report, " registers"),
                          .spilled_bytes = number_before(kernel->report, " bytes stack frame"),
                          .serialised_wgmma = kernel->report.find("are serialized") != std::string::npos};
    log_line("{}: {} in {:.1f} ms; {} registers, {} bytes spilled", name, origin == "disk" ? "read from disk" : origin,
             stopwatch.lap() / 1e3, info.registers, info.spilled_bytes);
    dump(name, text, *kernel);
    return KernelBinary{info, std::make_shared<const std::string>(std::move(kernel->cubin))};
  });
  binary.info.origin = origin;
  return binary;
}

}  // namespace warploom
