#pragma once

#include "device/types.cuh"

namespace warploom::device {

/// What the tuner does to a tensor. `kRead` only passes it through the cache.
enum Inspection : int { kSave, kRestore, kPoison, kCompare, kRead };

struct InspectArguments {
  Inspection inspection;
  Strided tensor;
  i64 heads, rows, columns, count;
  void* copy;  ///< Row-major.
  float tolerance;
  int* differs;
};

}  // namespace warploom::device
