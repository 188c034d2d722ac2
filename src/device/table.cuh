#pragma once

#include "device/types.cuh"

namespace warploom::device {

/// A tensor that a formula looks up; see `lookup` in attention_rules.hpp.
struct Table {
  void* data;
  int sizes[4];    // NOLINT(modernize-avoid-c-arrays)
  i64 strides[4];  // NOLINT(modernize-avoid-c-arrays)

  WL_SHARED u32 place(int axis, int index) const {
    const u32 from_start = index < 0 ? index + sizes[axis] : index, last = sizes[axis] - 1;
    return from_start < last ? from_start : last;
  }

  WL_SHARED i64 step(int axis, int index) const { return place(axis, index) * strides[axis]; }

  template <class T, class... Index>
  WL_SHARED T& at(Index... index) const {
    auto* address = static_cast<char*>(data);
    [[maybe_unused]] int axis = 0;
    ((address += place(axis, index) * (strides[axis] * static_cast<i64>(sizeof(T))), ++axis), ...);
    return *reinterpret_cast<T*>(address);
  }
};

}  // namespace warploom::device
