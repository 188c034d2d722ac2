// Choosing engines and knobs by hand or by measurement. These work on whatever operations a function calls, eagerly or
// through a graph, on the calling thread.
#pragma once

#include <functional>
#include <optional>

#include "warploom/plan.hpp"

namespace warploom {

/// While it lives, this thread's calls of `family`, such as "matmul" or "attention", follow `options` and not the
/// tuning store. With no family, the limits in `options` hold for all.
class WARPLOOM_API PlanScope {
 public:
  PlanScope(std::string family, const PlanOptions& options);
  ~PlanScope() = default;
  PlanScope(const PlanScope&) = delete;
  PlanScope& operator=(const PlanScope&) = delete;

  /// The innermost scope's options for that family, if any. They last as long as the process.
  static const PlanOptions* options_for(std::string_view family);

 private:
  std::shared_ptr<const void> entry_;
};

/// One way to run an operation.
struct Candidate {
  std::string plan;  ///< As `PlanOptions::parse` reads it.
  std::vector<Knob> knobs{};
  std::vector<KernelInfo> kernels{};
  std::size_t workspace_size = 0;
  double microseconds = 0;  ///< With a cold cache. Zero if it was not timed.
  std::string rejection{};  ///< Why it cannot be used, if it cannot.
  std::string library{};    ///< The release of the library behind it, if one is.
  Config details{};         ///< How that library names its choice.
};

/// The candidates for one call.
struct Survey {
  std::string operation;
  std::int64_t rows = 0;
  std::vector<std::int64_t> sizes{};    ///< The others, which a stored result has to match.
  Candidate untuned{};                  ///< What the heuristic picks.
  std::vector<Candidate> candidates{};  ///< Once timed, the winner is first.
  bool from_store = false;              ///< It had been tuned before.
};

struct TuneOptions {
  /// Only this engine and the families that have it, if it is named, and only plans within these limits.
  PlanOptions limits{};
  bool again = false;  ///< Also tunes what the store has.
  bool store = true;
};

/// Runs `calls`, and gives each operation's candidates, compiled but not timed.
WARPLOOM_API std::vector<Survey> list_plans(const std::function<void()>& calls, const PlanOptions& limits = {});

/// Runs `calls`, tuning each GPU operation on its own tensors as it comes. The calls give their usual results.
/// It waits for the GPU, so it cannot be captured. Calls with `batch_invariant` are left alone.
WARPLOOM_API std::vector<Survey> tune(const std::function<void()>& calls, const TuneOptions& options = {});

/// The file that `tune` writes and all calls read: WARPLOOM_TUNING_STORE, or one beside the cached kernels.
WARPLOOM_API std::string tuning_store();
/// Reads that file now, and uses it from here on.
WARPLOOM_API void use_tuning_store(const std::string& path);

}  // namespace warploom
