// The tuning store: a JSON file of the best plans, by GPU, software, operation and sizes.
#pragma once

#include "plan/operation.hpp"
#include "warploom/tuning.hpp"

namespace warploom {

struct StoredChoice {
  const PlanOptions* options;
  std::string library;
};

/// For the nearest row count that was tuned, the best plan of each engine, the fastest first. It takes no lock unless
/// the store has changed, and holds until this thread's next call.
std::span<const StoredChoice> stored_choices(const Operation& operation);

/// The name and the sizes that `operation` is kept under.
Survey survey_for(const Operation& operation);

/// What the store has for exactly that call. Refuses a store that could not be added to.
std::optional<Survey> stored_survey(const Operation& operation);

/// Other threads and processes may add at the same time, and any of them may be killed.
void store_survey(const Survey& survey, Device device);

}  // namespace warploom
