#pragma once

#include "device/types.cuh"

namespace warploom::device {

/// A tensor that a formula looks up; see `lookup` in attention_rules.hpp.
struct Table {
  void* data;
  int sizes[4];    // NOLINT(modernize-avoid-c-arrays)
  i64 strides[4];  // NOLINT(modernize-avoid-c-arrays)

  WL_SHARED i64 step(int axis, int index) const {
    const int from_start = index < 0 ? index + sizes[axis] : index, last = sizes[axis] - 1;
    return (from_start < 0 ? 0 : from_start < last ? from_start : last) * strides[axis];
  }

  template <class T, class... Index>
  WL_SHARED T& at(Index... index) const {
    T* address = static_cast<T*>(data);
    [[maybe_unused]] int axis = 0;
    ((address += step(axis++, index)), ...);
    return *address;
  }
};

}  // namespace warploom::device
