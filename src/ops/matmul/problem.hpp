#pragma once

#include <memory>

#include "ops/matmul/epilogue.hpp"
#include "plan/operation.hpp"
#include "warploom/matmul.hpp"

namespace warploom::matmul_ops {

/// What kernels are specialised for about a factor.
struct FactorTraits {
  DType type = bf16;
  device::Nibbles packing = device::kWholeElements;
  device::Major major = device::kDepthMajor;
  bool indexed = false, scaled = false, has_zeros = false, tiled_scales = false;
  /// A row's scales and zeros are contiguous, and each covers exactly `depth_to_scale`.
  bool simple_scales = false;
  DType scale_type = f32;
  /// So many neighbours, from a multiple of that, have one scale. A power of two, up to 128.
  std::uint8_t depth_to_scale = 128, rows_to_scale = 128;

  bool is_fp8() const { return type == e4m3 || type == e5m2; }
  int bits() const { return packing == device::kWholeElements ? 8 * size_of(type) : 4; }
  friend bool operator==(const FactorTraits&, const FactorTraits&) = default;
};

struct Traits {
  FactorTraits a, b;
  DType wide = bf16;  ///< What factors become if tensor cores cannot take them as they are.
  device::Grouping grouping = device::kUngrouped;
  bool scattered = false, tf32 = false, fast_accumulation = false, batch_invariant = false;
  /// For cuBLASLt. Its scalars and bias must not vary with the batch, nor the depth of codes be ragged.
  bool is_one_plain_batch = true, has_aligned_bias = false, has_whole_chunks = false;
  bool has_library_blocks = false;  ///< Scales of 1 x 128 by 128 x 128 lie as cuBLASLt reads them on Hopper.
  /// Bits for each input that can be read in aligned pairs, and each output whose lines are whole aligned chunks.
  std::uint8_t inputs_in_pairs = 0, aligned_outputs = 0;
  Epilogue::Fingerprint epilogue{}, prologue{};
};

/// A factor of one call.
struct Matrices {
  Tensor data;  ///< [batch, head, row, depth], with size one where it repeats.
  device::Factor arguments;
};

/// What a graph asks of a product. The graph has checked types, shapes and overlaps.
struct Request {
  struct Side {
    const Factor<Tensor>* factor = nullptr;
    int half = -1;  ///< 0 or 1 for only that half of its rows.
  };
  Side a, b[2];
  device::Grouping grouping;
  const Routing<Tensor>* routing;
  DType wide;
  ProductOptions options;
  bool batch_invariant;
  const std::shared_ptr<const Epilogue>&epilogue, &prologue;
  std::span<const Tensor> inputs, outputs;
  unsigned reshaped_outputs;  ///< A bit for each that is row-major, in any shape.
};

class Problem final : public Operation {
 public:
  explicit Problem(const Request& request);

  const Family& family() const override;
  Device device() const override { return a.data.device(); }
  Signature signature() const override { return Signature(traits); }
  int size_class(const GpuInfo& gpu) const override;
  std::string describe() const override;
  bool empty() const override { return arguments.matrices == 0 || arguments.rows == 0 || arguments.columns == 0; }
  void run_reference() const override;
  std::optional<TuningSizes> tuning_sizes() const override;
  std::string describe_for_tuning() const override;
  std::vector<Tensor> results() const override;
  bool reads_results() const override;

  int sides() const { return epilogue->is_paired ? 2 : 1; }
  /// [batch, head, row, column]
  Tensor output(int number) const;

  Traits traits;
  const std::shared_ptr<const Epilogue>&epilogue, &prologue;  ///< The second may be null.
  Matrices a, b[2];
  /// All but the factors, and what engines choose.
  device::ProductArguments arguments{};
};

inline const Problem& as_problem(const Operation& operation) { return static_cast<const Problem&>(operation); }

/// With zero strides along the batch axes of size one.
device::Strided strided(const Tensor& matrices);

}  // namespace warploom::matmul_ops
