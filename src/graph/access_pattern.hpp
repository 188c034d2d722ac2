// Works out, from an offset's formula, which of a thread's elements are neighbours in memory.
#pragma once

#include "graph/kernel/arguments.cuh"
#include "graph/program.hpp"

namespace warploom::graph {

/// A condition for vector access that only a call can settle.
struct Multiple {
  Index value;
  int of;
  bool is_address = false;
};

/// See kernel/access.cuh.
struct AccessPattern {
  int row_span = 1, column_span = 1;
  device::Direction direction = device::kApart;
};

/// For tiles of `rows` by `columns` that start at multiples of those. Adds what the pattern relies on to `needs`.
AccessPattern pattern_of(const Access& access, const Buffer& buffer, int rows, int columns,
                         std::vector<Multiple>& needs);

/// Whether the elements of `access` are adjacent along a coordinate, however they are aligned.
bool is_contiguous(const Access& access, Coordinate along);

}  // namespace warploom::graph
