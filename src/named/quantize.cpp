// The eager calls of quantize.hpp.
#include <cmath>

#include "core/fail.hpp"
#include "named/recipes.hpp"

namespace warploom {

Quantized<Tensor> quantized_layout(const Dims& shape, const Quantization& how) {
  const Tensor checked(nullptr, f32, shape);
  const Quantized<Expr> parts = quantize(Graph().input("x", f32, checked.shape()), how);
  const auto layout = [](const std::optional<Expr>& x) {
    return x ? std::optional(Tensor(nullptr, x->dtype(), x->shape())) : std::nullopt;
  };
  return {how,
          *layout(parts.data),
          *layout(parts.scales),
          layout(parts.tensor_scale),
          layout(parts.transposed_data),
          layout(parts.transposed_scales),
          layout(parts.transposed_tensor_scale),
          layout(parts.amax)};
}

void quantize(const Destination& out, const Tensor& x, Stream stream) {
  named::Call({"quantize"}).in("x", x).out(out).run(stream);
}

void quantize_many(std::span<const Quantized<Tensor>> outs, std::span<const Tensor> tensors, Stream stream) {
  if (outs.size() != tensors.size())
    reject("quantize_many: there are {} results for {} tensors", outs.size(), tensors.size());
  std::vector<named::Call> calls(outs.size(), named::Call({"quantize"}));
  std::vector<Bindings> bindings;
  for (std::size_t i = 0; i < calls.size(); ++i) {
    bindings.push_back(calls[i].in("x", tensors[i]).out(outs[i]).bindings());
    if (&calls[i].plan() != &calls[0].plan())
      reject("quantize_many: tensor {} differs from the first in its rank, its types or how it is quantised", i);
  }
  if (!calls.empty()) calls[0].plan().run_many(bindings, stream);
}

void hadamard_rotate(const Destination& out, const Tensor& x, Stream stream) {
  named::Call({"hadamard_rotate"}).in("x", x).out(out).run(stream);
}

void dequantize(const Tensor& out, const Quantized<Tensor>& x, Stream stream) {
  named::Call({.operation = "dequantize", .quantization = x.how})
      .in("data", x.data)
      .in("scales", x.scales)
      .in("tensor_scale", x.tensor_scale)
      .out("out", out)
      .run(stream);
}

void transpose(const Tensor& out, const Tensor& x, const TransposeOptions& options, Stream stream) {
  named::Call({"transpose"})
      .in("x", x)
      .in("descale", options.scale)
      .out("out", out)
      .out("column_sums", options.column_sums)
      .run(stream);
}

void update_scaling(const ScalingState& updated, const ScalingState& state, const Tensor& amax,
                    const DelayedScalingOptions& options, Stream stream) {
  named::Call({.operation = "update_scaling", .variant = static_cast<int>(options.format), .flag = options.most_recent})
      .in("history", state.history)
      .in("scale", state.scale)
      .in("amax", amax)
      .in("margin_factor", std::exp2(-static_cast<double>(options.margin)))
      .out("new_history", updated.history)
      .out("new_scale", updated.scale)
      .run(stream);
}

}  // namespace warploom
