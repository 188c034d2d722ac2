#pragma once

#include "expr/internal.hpp"
#include "named/named.hpp"

namespace warploom::named {

/// What a recipe sees of a call.
struct Given {
  const Request& request;
  const Values& inputs;

  std::optional<Expr> optional(std::string_view name) const;
  Expr operator[](std::string_view name) const;
  /// These two also check the type.
  Expr floating(std::string_view name) const;
  Expr floating_like(std::string_view name, const Expr& like) const;
};

/// Each gives every result that it can. "out" is the one that may be quantised, and have its columns summed.
/// With the input "output_grad", each input also has a result whose name starts with "grad_".
Values norm_recipe(const Given& given);
Values norm_backward_recipe(const Given& given);
Values softmax_recipe(const Given& given);
Values softmax_backward_recipe(const Given& given);
Values activation_recipe(const Given& given);
Values activation_backward_recipe(const Given& given);
Values dequantize_recipe(const Given& given);
Values update_scaling_recipe(const Given& given);
/// Its variant is zero, or one more than the activation.
Values linear_recipe(const Given& given);
Values matmul_recipe(const Given& given);
Values weight_gradient_recipe(const Given& given);
Values quantize_weight_recipe(const Given& given);
Values import_weight_recipe(const Given& given);
Values values_recipe(const Given& given);
Values conv_recipe(const Given& given);
Values pool_recipe(const Given& given);
Values resample_recipe(const Given& given);
Values causal_conv_recipe(const Given& given);
Values batch_norm_recipe(const Given& given);
Values batch_norm_finalize_recipe(const Given& given);
Values batch_moments_recipe(const Given& given);
Values combined_moments_recipe(const Given& given);
Values sum_of_parts_recipe(const Given& given);

/// `x`, which has to have this shape.
Expr with_shape(const Expr& x, std::string_view name, const Indices& shape);
/// A tensor that holds one element, as a scalar.
Expr only_element(const Expr& x);
/// The same for a scale, which is float32.
Expr single(const Expr& x);
/// `x`, if its rows are whole groups of `size`. Where their length is dynamic, the error of a run says `rule`.
std::optional<Expr> in_whole_groups(const Expr& x, int size, const char* rule);

/// The same values, with each row's tensor scale multiplied into float32 scales of its blocks.
Factor<Expr> with_one_level_of_scales(Factor<Expr> x);

/// An eager call from C++.
class Call {
 public:
  explicit Call(const Request& request) : request_(request) { bindings_.reserve(12); }

  /// Inputs come before outputs.
  Call& in(std::string_view name, double number);
  Call& in(std::string_view name, const std::optional<Tensor>& tensor);
  Call& out(std::string_view name, const std::optional<Tensor>& tensor);
  /// Comes before other outputs.
  Call& out(const Destination& destination);

  const GraphPlan& plan() const {
    return prepare(request_, std::span(bindings_).first(bindings_.size() - wanted_.size()), wanted_).plan;
  }
  Bindings bindings() const { return std::span<const Binding>(bindings_); }
  void run(Stream stream) const { plan().run(bindings(), stream); }

 private:
  Request request_;
  std::vector<Binding> bindings_;
  std::vector<Wanted> wanted_;
};

}  // namespace warploom::named
