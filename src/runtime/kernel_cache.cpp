#include "runtime/kernel_cache.hpp"

#include <atomic>
#include <cstdlib>
#include <vector>

#include "core/fail.hpp"
#include "runtime/bundle.hpp"
#include "runtime/diagnostics.hpp"
#include "runtime/disk_cache.hpp"
#include "runtime/files.hpp"
#include "runtime/hash.hpp"
#include "runtime/once_map.hpp"
#include "runtime/record.hpp"

namespace warploom {
namespace {

std::atomic<bool>& is_strict() {
  static std::atomic<bool> strict = !environment("WARPLOOM_STRICT").empty() && environment("WARPLOOM_STRICT") != "0";
  return strict;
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

void forbid_compiling(bool forbidden) { is_strict() = forbidden; }

KernelBinary binary_of(const std::string& name, const std::string& origin, CompiledKernel kernel) {
  return {{.name = name,
           .origin = origin,
           .registers = number_before(kernel.report, " registers"),
           .spilled_bytes = number_before(kernel.report, " bytes stack frame"),
           .serialised_wgmma = kernel.report.find("are serialized") != std::string::npos},
          std::make_shared<const std::string>(std::move(kernel.cubin))};
}

NamedKernel read_or_compile(const KernelRequest& request) {
  if (request.architecture < 70)
    fail(ErrorKind::unavailable, "This GPU is sm_{}; Warploom needs Volta (sm_70) or later.", request.architecture);
  const std::string name =
      fmt::format("{}_{}", request.stem, hash_hex(compiler_identity().fingerprint + request.key()));
  std::optional<CompiledKernel> kernel = DiskCache::standard().find(name);
  const bool was_on_disk = kernel.has_value();
  if (!was_on_disk) {
    if (request.architecture < 75 && !compiler_version().starts_with("12.")) {
      fail(ErrorKind::unavailable,
           "Volta needs NVRTC 12, and this is {}. Install it with `pip install nvidia-cuda-nvrtc-cu12`; if "
           "this machine has no such GPU, also set WARPLOOM_NVRTC to its path.",
           compiler_version());
    }
    std::vector<std::string> flags = request.flags();
    flags.push_back("-DWL_KERNEL_NAME=" + name);
    kernel = compile(request.text, flags);
    DiskCache::standard().store(name, *kernel);
  }
  dump(name, request.text, *kernel);
  return {name, *std::move(kernel), was_on_disk};
}

KernelBinary obtain_kernel(const std::string& stem, const std::string& text, int architecture) {
  const KernelRequest request{stem, text, architecture};
  static auto& memory = *new OnceMap<std::string, KernelBinary>;
  std::string origin = "memory";
  KernelBinary binary = memory.get(request.key(), [&] {
    Stopwatch stopwatch;
    std::optional<KernelBinary> found = find_in_bundles(request);
    // The disk is no safe source either: its entries come and go.
    if (!found && is_strict()) {
      fail(ErrorKind::compilation,
           "this call needs a kernel ({} for sm_{}) that no bundle has, and compiling is forbidden. Give its graph, or "
           "a "
           "run recorded with WARPLOOM_RECORD, to `warploom compile`",
           stem, architecture);
    }
    if (!found) {
      NamedKernel made = read_or_compile(request);
      found = binary_of(made.name, made.was_on_disk ? "disk" : "compiled", std::move(made.kernel));
    }
    add_to_record(request);
    const KernelInfo& info = found->info;
    origin = info.origin;
    log_line("{}: {} in {:.1f} ms; {} registers, {} bytes spilled", info.name,
             origin == "compiled" ? origin : "read from " + origin, stopwatch.lap() / 1e3, info.registers,
             info.spilled_bytes);
    return *std::move(found);
  });
  binary.info.origin = origin;
  return binary;
}

}  // namespace warploom
