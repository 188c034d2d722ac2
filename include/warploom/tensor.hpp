#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>

#include "warploom/dtype.hpp"
#include "warploom/export.hpp"

namespace warploom {

/// Where memory lives: `cpu`, or `gpu(index)` with CUDA's numbering.
struct Device {
  static constexpr int kFirstTarget = 1 << 20;
  int gpu_index = -1;

  constexpr bool is_gpu() const { return gpu_index >= 0; }
  /// See `target_gpu`.
  constexpr bool is_target() const { return gpu_index >= kFirstTarget; }
  friend constexpr bool operator==(Device, Device) = default;
};

inline constexpr Device cpu{};
constexpr Device gpu(int index = 0) { return Device{index}; }

/// Up to eight sizes, or strides, held by value.
class WARPLOOM_API Dims {
 public:
  static constexpr int kMaxRank = 8;

  Dims() = default;
  Dims(std::initializer_list<std::int64_t> values) : Dims(std::span(values.begin(), values.size())) {}
  explicit Dims(std::span<const std::int64_t> values);

  int size() const { return size_; }
  std::int64_t operator[](int axis) const { return values_[axis]; }
  std::int64_t& operator[](int axis) { return values_[axis]; }
  const std::int64_t* begin() const { return values_.data(); }
  const std::int64_t* end() const { return values_.data() + size_; }
  friend bool operator==(const Dims&, const Dims&) = default;

 private:
  std::array<std::int64_t, kMaxRank> values_{};
  int size_ = 0;
};

/// A view of memory that the caller owns. Strides count elements and may be zero or negative.
/// A negative axis counts from the last.
class WARPLOOM_API Tensor {
 public:
  Tensor() = default;
  /// A row-major tensor.
  Tensor(const void* data, DType dtype, const Dims& shape, Device device = cpu);
  Tensor(const void* data, DType dtype, const Dims& shape, const Dims& strides, Device device = cpu);

  void* data() const { return data_; }
  DType dtype() const { return dtype_; }
  Device device() const { return device_; }
  int rank() const { return shape_.size(); }
  const Dims& shape() const { return shape_; }
  const Dims& strides() const { return strides_; }
  std::int64_t size(int axis) const { return shape_[axis < 0 ? axis + rank() : axis]; }
  std::int64_t stride(int axis) const { return strides_[axis < 0 ? axis + rank() : axis]; }
  std::int64_t element_count() const { return element_count_; }

  /// The same memory with two axes exchanged.
  Tensor transpose(int first, int second) const;
  /// Positions `begin` up to `end` of one axis.
  Tensor slice(int axis, std::int64_t begin, std::int64_t end) const;
  /// One position of an axis, which is removed.
  Tensor select(int axis, std::int64_t index) const;
  /// A new axis of size one, at place `axis` of the result.
  Tensor unsqueeze(int axis) const;

 private:
  void* data_ = nullptr;
  Dims shape_, strides_;
  std::int64_t element_count_ = 1;
  Device device_;
  DType dtype_ = f32;
};

WARPLOOM_API std::string to_string(Device device);
WARPLOOM_API std::string to_string(const Dims& dims);
/// Such as "bfloat16 [2, 128, 8, 64] on gpu:0".
WARPLOOM_API std::string to_string(const Tensor& tensor);

}  // namespace warploom
