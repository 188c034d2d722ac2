#pragma once

#include <variant>

#include "graph/definition.hpp"
#include "graph/program.hpp"

namespace warploom::graph {

/// A strided part of a buffer.
struct View {
  int buffer;
  Indices shape, strides;
  Index offset;
};

struct ExternalCall {
  const Expr::Node* node;
  std::vector<View> results, operands;
};

using Stage = std::variant<Program, ExternalCall>;

/// A graph as a list of kernels, for one set of layouts.
struct Schedule {
  std::vector<Buffer> buffers;  ///< The inputs, the outputs, and then the temporaries.
  std::vector<Stage> stages;
  int symbols = 0;
  std::vector<Expr> formulas;  ///< Keeps the stages' nodes alive.
};

/// `layouts` has the inputs and then the outputs.
Schedule fuse(const Definition& definition, std::span<const Layout> layouts, bool batch_invariant);

std::vector<int> buffers_read(const Stage& stage);
std::vector<int> buffers_written(const Stage& stage);

/// Whether an output may have the same memory and strides as an input.
bool may_overwrite(const Schedule& schedule, int output, int input);

std::string explain(const Schedule& schedule);
std::string graphviz(const Schedule& schedule);

}  // namespace warploom::graph
