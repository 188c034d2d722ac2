#include "cli/kernels.hpp"

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <fstream>
#include <map>
#include <regex>

#include "cli/rehearsal.hpp"
#include "core/fail.hpp"
#include "warploom/kernels.hpp"
#include "warploom/system.hpp"

namespace warploom::cli {
namespace {

namespace fs = std::filesystem;

enum class Input { kRecord, kGraph, kConfig };

/// By how it starts, since its name may be anything.
Input kind_of(const fs::path& path) {
  if (fs::is_directory(path)) return Input::kConfig;
  std::string start(64, ' ');
  if (std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start)).gcount() == 0)
    reject("{} is empty, or not a file that can be read", path.string());
  if (start.starts_with("warploom ")) return Input::kGraph;
  return start.find(R"({"format":)") != std::string::npos ? Input::kRecord : Input::kConfig;
}

GraphPlan read_graph(const fs::path& path) try {
  constexpr std::uintmax_t kMostBytes = 1 << 30;
  if (fs::file_size(path) > kMostBytes) reject("it has more than {} bytes", kMostBytes);
  std::ifstream file(path, std::ios::binary);
  return GraphPlan::load(std::string(std::istreambuf_iterator(file), {}));
} catch (const Error& error) {
  fail(error.kind(), "{}: {}", path.string(), error.what());
}

}  // namespace

CompileCommand::CompileCommand(CLI::App& command) {
  command
      .add_option("inputs", inputs_,
                  "Saved graphs, Hugging Face config.json files, and records that runs wrote with WARPLOOM_RECORD")
      ->required();
  command.add_option("-o,--output", bundle_, "The bundle to write")->required();
  command
      .add_option("--gpu", gpus_, "Architectures, as in 80,90; 90x114 has 114 multiprocessors [this machine's GPUs]")
      ->delimiter(',')
      ->allow_extra_args(false);
  command.add_option("--largest", largest_, "The most tokens in a call, or the largest dynamic size")
      ->check(CLI::Range(1, 1 << 20))
      ->capture_default_str();
  command.add_option("--dtype", dtype_, "Of a model's products [the config's]")->check(CLI::IsMember(product_types()));
  command.add_option("-t,--tensor-parallel", tensor_parallel_, "Ranks that share each layer of a model [1]")
      ->check(CLI::Range(1, 1 << 20));
}

std::vector<Device> CompileCommand::targets() const {
  std::vector<Device> all;
  for (const std::string& text : gpus_) {
    std::smatch parts;
    if (!std::regex_match(text, parts, std::regex(R"((?:sm_?)?(\d{1,3})a?(?:x(\d{1,4}))?)")))
      reject("--gpu is '{:.60}'; expected an architecture such as 90, or 90x114 with its multiprocessors", text);
    GpuInfo info = typical_gpu(std::stoi(parts[1]));
    if (parts[2].matched) info.multiprocessors = std::stoi(parts[2]);
    all.push_back(target_gpu(info));
  }
  for (int index = 0; gpus_.empty() && index < gpu_count(); ++index) all.push_back(target_gpu(gpu_info(gpu(index))));
  if (all.empty()) reject("this machine has no GPU; say which to compile for, as in --gpu 90");
  return all;
}

Report CompileCommand::run() const {
  std::vector<fs::path> records;
  std::vector<GraphPlan> graphs;
  std::vector<Model> models;
  for (const fs::path& path : inputs_) {
    std::error_code ignored;
    if (fs::equivalent(fs::is_directory(path) ? path / "config.json" : path, bundle_, ignored))
      reject("the bundle would overwrite {}", path.string());
    switch (kind_of(path)) {
      case Input::kRecord: records.push_back(path); break;
      case Input::kGraph: graphs.push_back(read_graph(path)); break;
      case Input::kConfig: models.push_back(read_model_config(path));
    }
  }
  for (Model& model : models) model.dtype = dtype_.empty() ? model.dtype : dtype_;
  const bool rehearses = records.size() < inputs_.size();
  if (!rehearses && !gpus_.empty())
    reject("--gpu is given, but a record holds the kernels of the GPU that it was made on");
  const BundleInfo info = compile_bundle(bundle_, records, [&] {
    for (const Device target : rehearses ? targets() : std::vector<Device>{}) {
      for (const GraphPlan& graph : graphs) graph.rehearse(target, largest_);
      for (const Model& model : models) rehearse_model(model, tensor_parallel_, largest_, target);
    }
  });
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
