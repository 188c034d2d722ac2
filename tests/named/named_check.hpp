#pragma once

#include "graph/graph_check.hpp"
#include "named/named.hpp"

namespace warploom::test {

/// A named operation with inputs of these types, on the GPU and on the CPU.
struct NamedCase {
  named::Request request;
  std::vector<std::pair<std::string, DType>> types;
  std::vector<named::Wanted> wanted;
  GraphInputs inputs;

  const named::Prepared& prepared() const {
    std::vector<Binding> bindings;
    bindings.reserve(types.size() + inputs.scalars.size());
    for (const auto& [name, dtype] : types)
      bindings.emplace_back(name, Tensor(nullptr, dtype, inputs.tensors.at(name).shape));
    for (const auto& [name, value] : inputs.scalars) bindings.emplace_back(name, value);
    return named::prepare(request, bindings, wanted);
  }

  testing::AssertionResult passes_in(int kernels) const {
    const GraphPlan& plan = prepared().plan;
    if (kernels_in(plan) != kernels)
      return testing::AssertionFailure() << "it is not " << kernels << " kernels:\n" << plan.explain();
    return matches_reference(plan, inputs);
  }
};

}  // namespace warploom::test
