#pragma once

#include <optional>
#include <span>

#include "expr/node.hpp"
#include "warploom/plan.hpp"
#include "warploom/stream.hpp"

namespace warploom {

/// A node that has kernels of its own. It gets its operands as strided tensors.
class ExternalOperation {
 public:
  virtual ~ExternalOperation() = default;

  /// Checks the call too. Addresses may be null.
  virtual std::size_t workspace_size(const Tensor& result, std::span<const Tensor> operands) const = 0;
  virtual void run(const Tensor& result, std::span<const Tensor> operands, Workspace workspace,
                   Stream stream) const = 0;
};

}  // namespace warploom
