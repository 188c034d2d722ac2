#pragma once

#include <array>

#include "ops/matmul/arguments.cuh"
#include "warploom/expr.hpp"

namespace warploom::matmul_ops {

/// What becomes of each sum of a product: scalar formulas over the variables "product", "second" if it is paired, and
/// one for each input. A prologue has the same form: there "product" is an element of the left factor.
struct Epilogue {
  struct Input {
    DType dtype;
    bool along_rows, along_columns;
    bool is_number;  ///< It comes as a tensor on the CPU.
  };
  struct Output {
    Expr value;
    DType dtype;
    device::Folding folding = device::kNotFolded;
    Expr combine = 0.0;  ///< Of a fold: a formula over "left" and "right".
    double identity = 0;
  };
  /// The product times up to two scalars, plus a bias, which other libraries can do too. These number inputs.
  struct Affine {
    std::vector<int> scalars;
    std::optional<int> bias;
  };

  Epilogue(Expr::Type sum_type, bool paired, std::vector<Input> all_inputs, std::vector<Output> all_outputs);

  static std::string input_name(std::size_t number) { return "in" + std::to_string(number); }
  /// "product", "second" and the inputs.
  std::vector<std::string> variable_names() const;

  Expr::Type sum;
  bool is_paired;
  std::vector<Input> inputs;
  std::vector<Output> outputs;
  std::optional<Affine> affine;
  using Fingerprint = std::array<char, 24>;
  Fingerprint fingerprint{};
};

}  // namespace warploom::matmul_ops
