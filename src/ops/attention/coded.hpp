// Attention's 8-bit tensors, and their checks.
#pragma once

#include "core/checker.hpp"
#include "ops/attention/code_arguments.cuh"

namespace warploom::attention_ops {

inline bool is_code(DType type) { return type == i8 || type == e4m3 || type == e5m2; }

/// A tensor of [batch, position, head, channel], of any type, and what turns its elements into values.
struct Coded {
  Tensor codes;
  std::optional<Tensor> scales{};  ///< From `check_scales`.
  bool tiled = false, interleaved = false;

  /// Whether a head of a sequence has at most one scale, in float32.
  bool is_scaled_by_head() const;
  device::CodedView view() const;
};

/// `codes` is as the caller gave it. Scales that are not tiled gain axes until they have four.
std::optional<Tensor> check_scales(const Checker& check, const char* name, const std::optional<Tensor>& scales,
                                   const Tensor& codes, bool tiled);

/// For a result of attention over inputs of this type. It checks no more than the type.
void check_result_type(const Checker& check, const char* name, const Tensor& result, DType inputs);

/// For float32 with `count` elements along one axis, or with one in any shape.
std::optional<Tensor> check_floats(const Checker& check, const char* name, const std::optional<Tensor>& floats,
                                   int count);

/// Elements `place` of those, for a kernel.
device::Encoding encoding_of(const std::optional<Tensor>& scales, const std::optional<Tensor>& amax, int place);

}  // namespace warploom::attention_ops
