// A graph as JSON: the calls that built it, in order, and its inputs and outputs among their results.
#pragma once

#include "expr/options.hpp"
#include "warploom/graph.hpp"

namespace warploom {

/// With `merges`, a call that repeats another is listed once.
std::string graph_text(const Graph& graph, bool merges = false);
Graph graph_from_text(std::string_view text);

/// For options with no expressions among them.
std::string options_text(const Options& options);
Options options_from_text(std::string_view text);

}  // namespace warploom
