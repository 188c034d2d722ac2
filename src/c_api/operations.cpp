#include <cmath>

#include "c_api/boundary.hpp"

using namespace warploom;
using namespace warploom::c_api;

namespace {

Quantized<Tensor> quantized_of(Given& given, std::string_view name, const Tensor& data) {
  return given.read(name, Quantized<Tensor>{.data = data});
}

Factor<Tensor> factor_of(Given& given, std::string_view name, std::string_view how, const Tensor& data) {
  Factor<Tensor> factor(data);
  if (const auto made = given.read<std::optional<Quantization>>(how)) factor.format = factor_format(*made);
  return given.read(name, factor);
}

/// Holds what a `Destination` points to.
class Out {
 public:
  Out(Given& given, const wl_tensor* out)
      : is_quantized_(given.has("out.scales")),
        parts_(is_quantized_ ? quantized_of(given, "out", WL_VIEW(out)) : Quantized<Tensor>{.data = WL_VIEW(out)}),
        sums_(given.read<std::optional<Tensor>>("out.column_sums")) {}

  operator Destination() const {
    const Tensor* sums = sums_ ? &*sums_ : nullptr;
    return is_quantized_ ? Destination(parts_, sums) : Destination(parts_.data, sums);
  }

 private:
  bool is_quantized_;
  Quantized<Tensor> parts_;
  std::optional<Tensor> sums_;
};

NormOptions norm_options(Given& given) {
  const bool clamps = given.has("clamp.low") || given.has("clamp.high");
  return given.last(clamps ? NormOptions{.clamp = {{-HUGE_VAL, HUGE_VAL}}} : NormOptions{});
}

Factor<Tensor> weight_of(const wl_option* options, const Tensor& codes, const Tensor& scales, const Tensor& zeros) {
  const auto format = Given("a quantised weight", options).last<WeightFormat>();
  // The layout checks the format, which is all that is taken from it.
  return {codes, weight_layout({1, 256}, bf16, format).format, scales, zeros};
}

wl_tensor layout_beside(const Tensor& part, const Tensor& whole) {
  return layout_of(part.dtype(), part.shape(), whole.device());
}

}  // namespace

wl_status wl_linear(const wl_tensor* out, const wl_tensor* x, const wl_tensor* weight, const wl_option* options,
                    wl_stream stream) {
  return guarded([&] {
    Given given("linear", options);
    const Out result(given, out);
    const Factor<Tensor> left = factor_of(given, "x", "x.how", WL_VIEW(x)),
                         right = factor_of(given, "weight", "weight.how", WL_VIEW(weight));
    linear(result, left, right, given.last<LinearOptions>(), stream_from(stream));
  });
}

wl_status wl_matmul(const wl_tensor* out, const wl_tensor* a, const wl_tensor* b, const wl_option* options,
                    wl_stream stream) {
  return guarded([&] {
    matmul(WL_VIEW(out), WL_VIEW(a), WL_VIEW(b), Given("matmul", options).last<MatmulOptions>(), stream_from(stream));
  });
}

wl_status wl_complex_matmul(const wl_tensor* out, const wl_tensor* a, const wl_tensor* b, const wl_option* options,
                            wl_stream stream) {
  return guarded([&] {
    complex_matmul(WL_VIEW(out), WL_VIEW(a), WL_VIEW(b), Given("complex_matmul", options).last<MatmulOptions>(),
                   stream_from(stream));
  });
}

wl_status wl_grouped_linear(const wl_tensor* out, const wl_tensor* x, const wl_tensor* weights, const wl_tensor* ends,
                            const wl_option* options, wl_stream stream) {
  return guarded([&] {
    Given given("grouped_linear", options);
    const Out result(given, out);
    const Factor<Tensor> left = factor_of(given, "x", "x.how", WL_VIEW(x)),
                         right = factor_of(given, "weights", "weights.how", WL_VIEW(weights));
    const auto routing = given.read("", Routing<Tensor>{WL_VIEW(ends)});
    grouped_linear(result, left, right, routing, given.last<LinearOptions>(), stream_from(stream));
  });
}

wl_status wl_grouped_weight_gradient(const wl_tensor* out, const wl_tensor* grad, const wl_tensor* x,
                                     const wl_tensor* ends, const wl_option* options, wl_stream stream) {
  return guarded([&] {
    Given given("grouped_weight_gradient", options);
    const auto routing = given.read("", Routing<Tensor>{WL_VIEW(ends)});
    grouped_weight_gradient(WL_VIEW(out), WL_VIEW(grad), WL_VIEW(x), routing, given.last<MatmulOptions>(),
                            stream_from(stream));
  });
}

wl_status wl_layer_norm(const wl_tensor* out, const wl_tensor* x, const wl_tensor* weight, const wl_tensor* bias,
                        const wl_option* options, wl_stream stream) {
  return guarded([&] {
    Given given("layer_norm", options);
    const Out result(given, out);
    layer_norm(result, WL_VIEW(x), WL_OPTIONAL(weight), WL_OPTIONAL(bias), norm_options(given), stream_from(stream));
  });
}

wl_status wl_rms_norm(const wl_tensor* out, const wl_tensor* x, const wl_tensor* weight, const wl_tensor* bias,
                      const wl_option* options, wl_stream stream) {
  return guarded([&] {
    Given given("rms_norm", options);
    const Out result(given, out);
    rms_norm(result, WL_VIEW(x), WL_OPTIONAL(weight), WL_OPTIONAL(bias), norm_options(given), stream_from(stream));
  });
}

wl_status wl_norm_backward(const wl_tensor* grad_x, const wl_tensor* grad, const wl_tensor* x, const wl_tensor* rstd,
                           const wl_option* options, wl_stream stream) {
  return guarded([&] {
    Given given("norm_backward", options);
    const auto read = [&](std::string_view name) { return given.read<std::optional<Tensor>>(name); };
    const NormGradients gradients{WL_VIEW(grad_x), read("grad.weight"), read("grad.bias")};
    const std::optional<Tensor> sum_grad = read("sum_grad");
    norm_backward(gradients, WL_VIEW(grad), given.last(NormState{.x = WL_VIEW(x), .rstd = WL_VIEW(rstd)}), sum_grad,
                  stream_from(stream));
  });
}

wl_status wl_softmax(const wl_tensor* out, const wl_tensor* x, const wl_option* options, wl_stream stream) {
  return guarded([&] {
    softmax(WL_VIEW(out), WL_VIEW(x), Given("softmax", options).last<SoftmaxOptions>(), stream_from(stream));
  });
}

wl_status wl_softmax_backward(const wl_tensor* out, const wl_tensor* grad, const wl_tensor* y, const wl_option* options,
                              wl_stream stream) {
  return guarded([&] {
    softmax_backward(WL_VIEW(out), WL_VIEW(grad), WL_VIEW(y), Given("softmax_backward", options).last<SoftmaxOptions>(),
                     stream_from(stream));
  });
}

wl_status wl_activate(const wl_tensor* out, const wl_tensor* x, const char* kind, const wl_option* options,
                      wl_stream stream) {
  return guarded([&] {
    Given given("activate", options);
    const Out result(given, out);
    activate(result, WL_VIEW(x), value_named<Activation>(kind, "kind"), given.last<ActivationOptions>(),
             stream_from(stream));
  });
}

wl_status wl_activate_backward(const wl_tensor* out, const wl_tensor* grad, const wl_tensor* x, const char* kind,
                               const wl_option* options, wl_stream stream) {
  return guarded([&] {
    Given given("activate_backward", options);
    const Out result(given, out);
    activate_backward(result, WL_VIEW(grad), WL_VIEW(x), value_named<Activation>(kind, "kind"),
                      given.last<ActivationOptions>(), stream_from(stream));
  });
}

wl_status wl_quantized_layout(const wl_tensor* x, const wl_option* how, const char* part, wl_tensor* layout) {
  return guarded([&] {
    Options parts;
    write_options(parts, "", quantized_layout(WL_VIEW(x).shape(), Given("quantized_layout", how).last<Quantization>()));
    const auto found = std::ranges::find(parts, WL_STRING(part), &Option::name);
    if (found == parts.end() || !std::holds_alternative<Tensor>(found->value))
      reject("quantized_layout: this format has no part '{:.60}'", part);
    WL_AT(layout) = layout_beside(std::get<Tensor>(found->value), WL_VIEW(x));
  });
}

wl_status wl_quantize(const wl_tensor* out, const wl_tensor* x, const wl_option* options, wl_stream stream) {
  return guarded([&] {
    Given given("quantize", options);
    const Out result(given, out);
    given.finish();
    quantize(result, WL_VIEW(x), stream_from(stream));
  });
}

wl_status wl_quantize_many(size_t count, const wl_tensor* outs, const wl_tensor* tensors,
                           const wl_option* const* options, wl_stream stream) {
  return guarded([&] {
    std::vector<Quantized<Tensor>> results;
    std::vector<Tensor> inputs;
    for (std::size_t i = 0; i < count; ++i) {
      Given given("quantize_many", (&WL_AT(options))[i]);
      results.push_back(quantized_of(given, "out", tensor_from(&WL_AT(outs) + i, "outs")));
      inputs.push_back(tensor_from(&WL_AT(tensors) + i, "tensors"));
      given.finish();
    }
    quantize_many(results, inputs, stream_from(stream));
  });
}

wl_status wl_dequantize(const wl_tensor* out, const wl_tensor* x, const wl_option* options, wl_stream stream) {
  return guarded([&] {
    Given given("dequantize", options);
    const Quantized<Tensor> parts = quantized_of(given, "x", WL_VIEW(x));
    given.finish();
    dequantize(WL_VIEW(out), parts, stream_from(stream));
  });
}

wl_status wl_hadamard_rotate(const wl_tensor* out, const wl_tensor* x, const wl_option* options, wl_stream stream) {
  return guarded([&] {
    Given given("hadamard_rotate", options);
    const Out result(given, out);
    given.finish();
    hadamard_rotate(result, WL_VIEW(x), stream_from(stream));
  });
}

wl_status wl_transpose(const wl_tensor* out, const wl_tensor* x, const wl_option* options, wl_stream stream) {
  return guarded([&] {
    transpose(WL_VIEW(out), WL_VIEW(x), Given("transpose", options).last<TransposeOptions>(), stream_from(stream));
  });
}

wl_status wl_update_scaling(const wl_tensor* new_history, const wl_tensor* new_scale, const wl_tensor* history,
                            const wl_tensor* scale, const wl_tensor* amax, const wl_option* options, wl_stream stream) {
  return guarded([&] {
    update_scaling({WL_VIEW(new_history), WL_VIEW(new_scale)}, {WL_VIEW(history), WL_VIEW(scale)}, WL_VIEW(amax),
                   Given("update_scaling", options).last<DelayedScalingOptions>(), stream_from(stream));
  });
}

wl_status wl_weight_layout(const wl_tensor* weight, const wl_option* format, wl_tensor* codes, wl_tensor* scales,
                           wl_tensor* zeros) {
  return guarded([&] {
    const Tensor whole = WL_VIEW(weight);
    const Factor<Tensor> parts =
        weight_layout(whole.shape(), whole.dtype(), Given("weight_layout", format).last<WeightFormat>());
    WL_AT(codes) = layout_beside(parts.data, whole);
    WL_AT(scales) = layout_beside(*parts.scales, whole);
    WL_AT(zeros) = layout_beside(*parts.zeros, whole);
  });
}

wl_status wl_quantize_weight(const wl_tensor* codes, const wl_tensor* scales, const wl_tensor* zeros,
                             const wl_tensor* weight, const wl_option* options, wl_stream stream) {
  return guarded([&] {
    quantize_weight(weight_of(options, WL_VIEW(codes), WL_VIEW(scales), WL_VIEW(zeros)), WL_VIEW(weight),
                    stream_from(stream));
  });
}

wl_status wl_import_weight(const wl_tensor* codes, const wl_tensor* scales, const wl_tensor* zeros, const char* kind,
                           const wl_tensor* qweight, const wl_tensor* qzeros, const wl_tensor* given_scales,
                           const wl_option* options, wl_stream stream) {
  return guarded([&] {
    import_weight(weight_of(options, WL_VIEW(codes), WL_VIEW(scales), WL_VIEW(zeros)),
                  value_named<Checkpoint>(kind, "kind"), WL_VIEW(qweight), WL_VIEW(qzeros), WL_VIEW(given_scales),
                  stream_from(stream));
  });
}

wl_status wl_prune(const wl_tensor* out, const wl_tensor* weight, wl_stream stream) {
  return guarded([&] { prune(WL_VIEW(out), WL_VIEW(weight), stream_from(stream)); });
}

wl_status wl_sparse_weight_size(const wl_tensor* weight, int64_t* bytes) {
  return guarded([&] { WL_AT(bytes) = sparse_weight_size(WL_VIEW(weight)); });
}

wl_status wl_sparsify(const wl_tensor* bytes, const wl_tensor* weight, wl_stream stream) {
  return guarded([&] { sparsify(WL_VIEW(bytes), WL_VIEW(weight), stream_from(stream)); });
}

wl_status wl_sparse_linear(const wl_tensor* out, const wl_tensor* x, const wl_tensor* bytes, wl_stream stream) {
  return guarded([&] {
    const Tensor left = WL_VIEW(x), result = WL_VIEW(out);
    if (left.rank() != 2 || result.rank() != 2)
      reject("sparse_linear: x is {} and out is {}; expected matrices", to_string(left), to_string(result));
    sparse_linear(result, left, {WL_VIEW(bytes), left.dtype(), result.size(1), left.size(1)}, stream_from(stream));
  });
}
