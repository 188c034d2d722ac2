#include "cli/kernels.hpp"

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <map>

#include "warploom/kernels.hpp"

namespace warploom::cli {

CompileCommand::CompileCommand(CLI::App& command) {
  command.add_option("records", records_, "Files that runs wrote with WARPLOOM_RECORD")->required();
  command.add_option("-o,--output", bundle_, "The bundle to write")->required();
}

Report CompileCommand::run() const {
  const BundleInfo info = compile_bundle(bundle_, records_);
  return {{"bundle", bundle_.string()},
          {"kernels", info.kernels},
          {"architectures", fmt::format("sm_{}", fmt::join(info.architectures, ", sm_"))},
          {"bytes", info.bytes}};
}

CacheCommand::CacheCommand(CLI::App& command) {
  command.add_option("--prune", kept_mebibytes_, "First delete the least recently used kernels, down to this many MiB")
      ->check(CLI::NonNegativeNumber);
}

Report CacheCommand::run() const {
  if (kept_mebibytes_) prune_cache(std::uint64_t{*kept_mebibytes_} << 20);
  const std::vector<CachedKernel> kernels = cached_kernels();
  std::map<std::string, int> counts;
  std::uint64_t bytes = 0;
  for (const CachedKernel& kernel : kernels) {
    const std::string name = kernel.path.filename();
    ++counts[name.substr(0, name.rfind('_'))];
    bytes += kernel.bytes;
  }
  Report report{{"kernels", kernels.size()}, {"bytes", bytes}};
  for (const auto& [kind, count] : counts) report[kind] = count;
  return report;
}

}  // namespace warploom::cli
