#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "cli/report.hpp"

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
  std::vector<std::filesystem::path> records_;
  std::filesystem::path bundle_;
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
