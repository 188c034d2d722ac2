#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "cli/report.hpp"
#include "warploom/graph.hpp"

namespace CLI {
class App;
}

namespace warploom::cli {

/// `warploom compile`.
class CompileCommand {
 public:
  explicit CompileCommand(CLI::App& command);
  Report run() const;

 private:
  std::vector<Device> targets() const;

  std::vector<std::filesystem::path> inputs_;
  std::filesystem::path bundle_;
  std::vector<std::string> gpus_;
  std::string dtype_;
  std::int64_t largest_ = kLargestRehearsed, tensor_parallel_ = 1;
};

/// `warploom cache`.
class CacheCommand {
 public:
  explicit CacheCommand(CLI::App& command);
  Report run() const;

 private:
  std::optional<unsigned> kept_mebibytes_;
};

}  // namespace warploom::cli
