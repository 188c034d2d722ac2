#pragma once

#include <span>

#include "expr/node.hpp"
#include "warploom/plan.hpp"
#include "warploom/stream.hpp"

namespace warploom {

/// What a node runs that has kernels of its own. It gets its operands as strided tensors, and a graph's scalars as
/// tensors on the CPU. With several results there is a node for each, numbered by its `axis`, and all have the same
/// operands.
class ExternalOperation {
 public:
  virtual ~ExternalOperation() = default;

  virtual int result_count() const { return 1; }
  /// Whether it writes `result` in another shape, which only a row-major tensor can take.
  virtual bool needs_row_major(const Expr& /*result*/) const { return false; }
  /// Whether each element of that operand is read only for the results at its own place.
  virtual bool reads_in_place(std::size_t /*operand*/) const { return false; }
  virtual std::string describe(const Expr::Node& node) const { return node.name; }

  /// Checks the call too. Addresses may be null.
  virtual std::size_t workspace_size(std::span<const Tensor> results, std::span<const Tensor> operands) const = 0;
  virtual void run(std::span<const Tensor> results, std::span<const Tensor> operands, Workspace workspace,
                   Stream stream) const = 0;
};

/// The results of the call that gives `x`, in order, from among `nodes`.
inline std::vector<Expr> results_with(const Expr& x, std::span<const Expr> nodes) {
  std::vector<Expr> results(x.node().external->result_count(), x);
  for (const Expr& other : nodes) {
    if (results.size() > 1 && other.node().external == x.node().external) results[other.node().axis] = other;
  }
  return results;
}

}  // namespace warploom
