#pragma once

#include "graph/external.hpp"
#include "ops/matmul/problem.hpp"

namespace warploom::graph {

/// A product in a graph. Its operands are the parts of each factor, then those of the routing, and then the inputs of
/// the epilogue and of the prologue. It has at most two batch axes.
class ProductNode final : public ExternalOperation {
 public:
  /// Which of a factor's parts are operands.
  struct Side {
    Side() = default;
    explicit Side(const Factor<Expr>& factor) : format(factor.format), scaled(factor.scales), has_zeros(factor.zeros) {}
    std::size_t parts() const { return 1 + (scaled ? 1 : 0) + (has_zeros ? 1 : 0); }
    friend bool operator==(const Side&, const Side&) = default;

    FactorFormat format;
    bool scaled = false, has_zeros = false;
  };

  /// All that two products must have in common to be paired, besides their left factor and their routing.
  struct Form {
    Side a, b;
    device::Grouping grouping = device::kUngrouped;
    bool gathers = false, scatters = false;
    int top_k = 1;
    DType wide = bf16;
    ProductOptions options;
    friend bool operator==(const Form&, const Form&) = default;
  };

  explicit ProductNode(const Form& given) : form(given) {}

  static const ProductNode* of(const Expr& x) { return dynamic_cast<const ProductNode*>(x.node().external.get()); }

  /// Factor 0 is `a`.
  template <class T>
  Factor<T> factor(std::span<const T> operands, int number) const {
    const Side& side = number == 0 ? form.a : form.b;
    const T* first = &operands[number == 0 ? 0 : form.a.parts() + (number - 1) * form.b.parts()];
    return {first[0], side.format, side.scaled ? std::optional(first[1]) : std::nullopt,
            side.has_zeros ? std::optional(first[2]) : std::nullopt};
  }

  template <class T>
  std::optional<Routing<T>> routing(std::span<const T> operands) const {
    if (form.grouping == device::kUngrouped) return std::nullopt;
    const T* ends = &operands[factor_parts()];
    return Routing<T>{ends[0], form.gathers ? std::optional(ends[1]) : std::nullopt,
                      form.scatters ? std::optional(ends[form.gathers ? 2 : 1]) : std::nullopt, form.top_k};
  }

  std::size_t factor_parts() const {
    return form.a.parts() + form.b.parts() * (epilogue && epilogue->is_paired ? 2 : 1);
  }

  int result_count() const override { return epilogue ? static_cast<int>(epilogue->outputs.size()) : 1; }
  bool needs_row_major(const Expr& result) const override { return (reshaped_results >> result.node().axis & 1) != 0; }
  bool reads_in_place(std::size_t operand) const override { return (operands_in_place >> operand & 1) != 0; }
  std::string describe(const Expr::Node& node) const override;
  std::size_t workspace_size(std::span<const Tensor> results, std::span<const Tensor> operands) const override;
  void run(std::span<const Tensor> results, std::span<const Tensor> operands, Workspace workspace,
           Stream stream) const override;

  Form form;
  std::array<int, 2> halves{-1, -1};  ///< For each right factor: 0 or 1 if only that half of its rows counts.

  // Set by `fuse_products`.
  std::shared_ptr<const matmul_ops::Epilogue> epilogue, prologue;
  bool batch_invariant = false;
  unsigned operands_in_place = 0, reshaped_results = 0;  ///< A bit for each.

 private:
  matmul_ops::Problem problem_for(std::span<const Tensor> results, std::span<const Tensor> operands) const;
};

}  // namespace warploom::graph
