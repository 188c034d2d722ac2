#pragma once

#include "cli/model.hpp"

namespace CLI {
class App;
}

namespace warploom::cli {

/// `warploom tune`.
class TuneCommand {
 public:
  explicit TuneCommand(CLI::App& command);

  void run(bool as_json) const;

 private:
  std::vector<ProductShape> shapes() const;

  std::string config_, dtype_, store_, gemm_config_;
  std::vector<std::string> lists_;
  Model model_;
  Workload workload_;
  int gpu_ = 0;
  std::string engine_;
  bool weights_transposed_ = false, only_list_ = false, again_ = false;
};

}  // namespace warploom::cli
