// Norms, softmax, activations and quantisation are each a small graph, made at the first call with new types or
// options.
#pragma once

#include <map>

#include "warploom/conv.hpp"
#include "warploom/graph.hpp"

namespace warploom::named {

/// The options of a product, or of what makes its weights.
struct ProductRequest {
  FactorFormat x{}, weight{};
  ProductOptions options{};
  int top_k = 1;
};

/// The sizes that an operation over positions has compiled in.
struct SpatialRequest {
  Dims window{};  ///< For a convolution the whole weight's shape, and for resampling `up`, whose `down` is the stride.
  Sliding sliding{};
  int groups = 1;
};

/// An operation and its options. Which optional inputs it has shows in those that are given.
struct Request {
  std::string_view operation;
  int variant = 0;    ///< The activation, the format of a scale or a checkpoint, or whether softmax is causal.
  bool flag = false;  ///< Zero-centred, gated, log or most recent.
  bool batch_invariant = false;
  std::optional<Quantization> quantization{};  ///< Of the result, or for `dequantize` of the input.
  std::optional<ProductRequest> product{};
  std::optional<SpatialRequest> spatial{};
};

struct Wanted {
  std::string_view name;
  std::optional<DType> dtype{};  ///< Replaces the usual type, if both are floating.
};

using Values = std::map<std::string, Expr, std::less<>>;

/// The wanted results, over any expressions.
WARPLOOM_API std::vector<Expr> formulas(const Request& request, const Values& inputs, std::span<const Wanted> wanted);

/// The parts that `quantize` makes, in the order of their fields.
std::vector<std::optional<Expr>> results_of(const Quantized<Expr>& x);

struct Prepared {
  Graph graph;
  GraphPlan plan;  ///< Takes the inputs and the wanted results in the order given.
};

/// Every size is dynamic. Only types and ranks are read, and the axes along which a parameter broadcasts.
WARPLOOM_API const Prepared& prepare(const Request& request, Bindings inputs, std::span<const Wanted> wanted);

}  // namespace warploom::named
