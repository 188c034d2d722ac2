#pragma once

#include <nlohmann/json.hpp>

namespace warploom::cli {

/// A command's result. It prints as JSON, or as a table with the same keys.
using Report = nlohmann::ordered_json;

void print(const Report& report, bool as_json);

Report system_report();

}  // namespace warploom::cli
