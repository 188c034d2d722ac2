#pragma once

#include "device/types.cuh"

namespace warploom::device {

struct MergeState {
  Strided out, lse;
};

struct MergeArguments {
  MergeState merged, first, second;
  int rows, positions, heads;
};

}  // namespace warploom::device
