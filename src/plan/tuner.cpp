// Finds the candidates for a call of any family, and which is fastest.
#include <set>
#include <utility>

#include "core/fail.hpp"
#include "core/parallel.hpp"
#include "plan/store.hpp"
#include "plan/trial.hpp"

namespace warploom {
namespace {

constexpr int kRounds = 7;
/// A candidate that is this much slower than the best is not timed again.
constexpr double kHopeless = 1.3;
/// The heuristic's pick stays unless another beats it by more than timing's noise.
constexpr double kWorthwhile = 0.985;

struct Entrant {
  std::shared_ptr<const BuiltPlan> plan;
  Candidate summary;
  std::vector<double> samples{};
};

/// Those that cannot work are left out, without being compiled.
std::vector<PlanOptions> candidate_options(const Operation& operation, const PlanOptions& limits) {
  const GpuInfo gpu = within_limits(gpu_info(operation.device()), limits);
  std::vector<PlanOptions> all;
  std::set<std::string> seen;
  for (const Engine* engine : operation.family().engines) {
    if ((!limits.engine.empty() && limits.engine != engine->name()) || engine->objection(operation, gpu)) continue;
    const auto add = [&](Config config) -> std::vector<Knob> {
      for (const auto& [name, value] : limits.config) config[name] = value;
      Knobs knobs(engine->name(), config);
      try {
        const std::unique_ptr<Launcher> launcher = engine->configure(operation, gpu, knobs);
        const bool fits =
            limits.max_workspace == SIZE_MAX || launcher->workspace_size(operation) <= limits.max_workspace;
        PlanOptions options = limits;
        options.engine = engine->name();
        options.config = knobs.finish();
        if (fits && seen.insert(plan_text(options.engine, options.config)).second) all.push_back(options);
      } catch (const Error& error) {
        if (error.kind() != ErrorKind::invalid_argument) throw;
      }
      return knobs.ranges();
    };
    const std::vector<Knob> usual = add({});
    for (const Config& config : engine->alternatives(operation, gpu, usual)) add(config);
  }
  return all;
}

/// The heuristic's pick is first.
std::vector<Entrant> entrants_for(const Operation& operation, const PlanOptions& limits) {
  std::vector<PlanOptions> options = candidate_options(operation, limits);
  options.insert(options.begin(), limits);
  std::vector<Entrant> entrants(options.size());
  run_in_parallel(options.size(), [&](std::size_t i) {
    try {
      const auto plan = std::make_shared<const BuiltPlan>(operation, options[i]);
      entrants[i] = {plan, plan->summary(operation)};
    } catch (const Error& error) {
      if (i == 0) throw;
      entrants[i].summary = {.plan = plan_text(options[i].engine, options[i].config), .rejection = error.what()};
    }
  });
  const auto twin = std::find_if(entrants.begin() + 1, entrants.end(),
                                 [&](const Entrant& other) { return other.summary.plan == entrants[0].summary.plan; });
  if (twin != entrants.end()) entrants.erase(twin);
  return entrants;
}

/// The last engine of a family is the plainest.
BuiltPlan trusted_plan(const Operation& operation) {
  const Engine* plainest = nullptr;
  for (const Engine* engine : operation.family().engines) {
    if (!engine->objection(operation, gpu_info(operation.device()))) plainest = engine;
  }
  return {operation, {.engine = plainest == nullptr ? "" : std::string(plainest->name())}};
}

void check_and_time(const Operation& operation, Stream stream, std::vector<Entrant>& entrants) {
  std::size_t workspace_size = 0;
  for (const Entrant& entrant : entrants) workspace_size = std::max(workspace_size, entrant.summary.workspace_size);
  const Trial trial(operation, stream, trusted_plan(operation), workspace_size);
  for (Entrant& entrant : entrants) {
    if (entrant.plan && !trial.is_right(*entrant.plan)) entrant.summary.rejection = "its result is wrong";
  }
  // Candidates take turns, so that a card which slows as it warms favours none.
  double best = HUGE_VAL;
  for (int round = 0; round < kRounds; ++round) {
    const double limit = round < 2 ? HUGE_VAL : kHopeless * best;
    best = HUGE_VAL;
    for (Entrant& entrant : entrants) {
      if (!entrant.summary.rejection.empty() || entrant.summary.microseconds > limit) continue;
      entrant.samples.push_back(trial.microseconds(*entrant.plan));
      std::ranges::sort(entrant.samples);
      entrant.summary.microseconds = entrant.samples[(entrant.samples.size() - 1) / 2];
      best = std::min(best, entrant.summary.microseconds);
    }
  }
  trial.restore();
}

Survey survey_of(const Operation& operation, const std::vector<Entrant>& entrants) {
  Survey survey = survey_for(operation);
  survey.untuned = entrants[0].summary;
  for (const Entrant& entrant : entrants) survey.candidates.push_back(entrant.summary);
  std::ranges::stable_sort(survey.candidates, {}, [&](const Candidate& candidate) {
    return std::pair(!candidate.rejection.empty(),
                     candidate.microseconds * (candidate.plan == survey.untuned.plan ? kWorthwhile : 1));
  });
  return survey;
}

/// Runs `calls`, and `make` once for each kind and size of operation among them.
std::vector<Survey> for_each_operation(const std::function<void()>& calls, const std::string& engine, bool tunable_only,
                                       const std::function<Survey(const Operation&, Stream)>& make) {
  std::vector<Survey> surveys;
  std::set<std::tuple<std::string, int, std::optional<TuningSizes>>> seen;
  const std::function observer = [&](const Operation& operation, Stream stream) {
    if (!engine.empty() && std::ranges::count(operation.family().engines, engine, &Engine::name) == 0) return;
    const std::optional<TuningSizes> sizes = operation.tuning_sizes();
    if ((sizes || !tunable_only) &&
        seen.emplace(survey_for(operation).operation, operation.device().gpu_index, sizes).second)
      surveys.push_back(make(operation, stream));
  };
  const std::shared_ptr<void> restore(nullptr, [outer = std::exchange(operation_observer, &observer)](
                                                   void* /*nothing*/) { operation_observer = outer; });
  calls();
  return surveys;
}

}  // namespace

std::vector<Survey> list_plans(const std::function<void()>& calls, const PlanOptions& limits) {
  return for_each_operation(calls, limits.engine, false, [&](const Operation& operation, Stream /*stream*/) {
    return survey_of(operation, entrants_for(operation, limits));
  });
}

std::vector<Survey> tune(const std::function<void()>& calls, const TuneOptions& options) {
  return for_each_operation(calls, options.limits.engine, true, [&](const Operation& operation, Stream stream) {
    if (const std::optional<Survey> known = options.store ? stored_survey(operation) : std::nullopt;
        known && !options.again)
      return *known;
    std::vector<Entrant> entrants = entrants_for(operation, options.limits);
    check_and_time(operation, stream, entrants);
    Survey survey = survey_of(operation, entrants);
    if (!survey.candidates[0].rejection.empty())
      fail(ErrorKind::compilation, "tune: no candidate for {} gave the right result", survey.operation);
    if (options.store) store_survey(survey, operation.device());
    return survey;
  });
}

}  // namespace warploom
