// Batch norm over all ranks' batches. Its formulas are in named/batch_norm.cpp.
#include "named/batch_norm.hpp"

#include "dist/step.hpp"
#include "warploom/distributed.hpp"

namespace warploom {
namespace {

using namespace dist;

std::string checked_terms(const char* name, const Tensor& x, const BatchNormOptions& options) {
  if (x.rank() < 2 || !options.training || !options.mean || !options.rstd)
    reject("{}: x is {}; expected a batch and channels, and across ranks the options training, mean and rstd", name,
           to_string(x));
  return fmt::format("{} channels of {}", x.size(1), name_of(x.dtype()));
}

}  // namespace

void batch_norm(const Communicator& ranks, const Tensor& out, const Tensor& x, const BatchNormOptions& options,
                Stream stream) {
  Step step(ranks, "batch_norm", x, checked_terms("batch_norm", x, options), stream);
  // Means and variances combine with no cancellation, where sums of squares would not.
  const Tensor all = step.stage(std::max(x.dtype(), f32), {step.size(), 3, x.size(1)}),
               own = all.select(0, step.rank());
  named::Call({.operation = "batch_moments"})
      .in("input", x)
      .out("means", own.select(0, 0))
      .out("variances", own.select(0, 1))
      .out("counts", own.select(0, 2))
      .run(stream);
  step.start({{Transfer::Kind::all_gather, all, own}}).wait();
  named::Call combine = named::batch_norm_call("combined_moments", options);
  combine.in("means", all.select(1, 0)).in("variances", all.select(1, 1)).in("counts", all.select(1, 2));
  named::run_with_statistics(combine, options, stream);
  named::batch_norm_call_again(x, options).out("out", out).run(stream);
}

void batch_norm_backward(const Communicator& ranks, const LayerGradients& gradients, const Tensor& grad,
                         const Tensor& x, const BatchNormOptions& options, Stream stream) {
  Step step(ranks, "batch_norm_backward", x, checked_terms("batch_norm_backward", x, options), stream);
  const Tensor sums = step.stage(std::max(x.dtype(), f32), {3, x.size(1)});
  named::batch_norm_call_again(x, options)
      .in("output_grad", grad)
      .out("sums_of_grad", sums.select(0, 0))
      .out("sums_of_products", sums.select(0, 1))
      .out("counts", sums.select(0, 2))
      .out("grad_weight", gradients.weight)
      .out("grad_bias", gradients.bias)
      .out("grad_residual", gradients.residual)
      .run(stream);
  step.start({{Transfer::Kind::sum, sums, sums}}).wait();
  if (!gradients.x) return;
  named::batch_norm_call_again(x, options)
      .in("output_grad", grad)
      .in("sums_of_grad", sums.select(0, 0))
      .in("sums_of_products", sums.select(0, 1))
      .in("counts", sums.select(0, 2))
      .out("shared_grad_x", gradients.x)
      .run(stream);
}

}  // namespace warploom
