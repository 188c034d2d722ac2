#pragma once

#include "graph/graph_check.hpp"

namespace warploom::test {

/// A factor of a test, with seeded contents.
struct FactorCase {
  DType dtype = bf16;
  FactorFormat format{};
  std::optional<DType> scales{};
  bool has_zeros = false;
  bool transposed = false;
  Layout layout{};
  Dims batch{};
};

/// A graph around one product.
struct ProductCase {
  int rows = 40, columns = 72, depth = 192;
  FactorCase a{}, b{};
  ProductOptions options{};
  /// Makes the outputs. By default there is one, the product.
  std::function<void(Graph&, const Expr& product, GraphInputs&)> finish{};
  double tolerance = 2e-6;

  /// With `routing`, it is grouped.
  std::vector<double> ends{};
  bool gather = false, scatter = false;
  int top_k = 1;
};

Factor<Expr> add_factor(Graph& graph, GraphInputs& inputs, const std::string& name, const FactorCase& how, int rows,
                        int depth);
Expr add_input(Graph& graph, GraphInputs& inputs, const std::string& name, DType dtype, const Feed& feed);
Routing<Expr> add_routing(Graph& graph, GraphInputs& inputs, const ProductCase& spec);

/// Runs it on the GPU with `plan`, as `PlanOptions::parse` reads it, and compares it with the CPU. No kernel may spill.
testing::AssertionResult product_matches(const ProductCase& spec, const std::string& plan = "");

/// Those that this GPU has.
std::vector<std::string> own_engines();

}  // namespace warploom::test
