#pragma once

#include "expr/node.hpp"
#include "warploom/graph.hpp"

namespace warploom::graph {

using Named = Graph::Named;

struct Formulas {
  std::vector<Named> inputs, outputs;
};

std::vector<Expr> values_of(std::span<const Named> named);

/// The graph's formulas, with one symbol for each set of dynamic sizes that have to be equal.
Formulas with_sizes_unified(const Graph& graph);

/// A graph as it runs. Its symbols are numbered from zero, it has no custom nodes, and products have their epilogues.
struct Definition : Formulas {
  Definition(const Graph& graph, const GraphOptions& options);

  std::string name;
  struct Axis {
    int input, axis;
  };
  std::vector<Axis> symbols;  ///< Where each gets its value.
  struct Check {
    Index first, second;
    std::string operation;
  };
  std::vector<Check> checks;  ///< Equalities that the inputs' shapes do not already state.
  Indices element_counts;     ///< Of all values, each formula once.
};

inline bool is_scalar(const Expr& input) { return !input.node().dtype; }
Dims evaluate(const Indices& shape, const std::int64_t* symbols);

/// Computes each node in turn, whole and in double. `bindings` has the inputs and then the outputs.
void run_reference(const Definition& definition, std::span<const Binding* const> bindings, const std::int64_t* symbols);

}  // namespace warploom::graph
