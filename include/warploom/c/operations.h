/* Products, norms, softmax, activations and quantisation.
 *
 * A factor is its codes, with options under its own name: "weight.scales", "weight.zeros", "weight.tensor_scale", and
 * either "weight.format.packing" and so on, or "weight.how.format" and so on if `quantize` made it.
 *
 * An `out` that is a Destination in C++ takes "out.column_sums". With "out.scales" it is quantised, and takes the other
 * fields of Quantized too, such as "out.how.format" and "out.amax". */
#ifndef WARPLOOM_C_OPERATIONS_H
#define WARPLOOM_C_OPERATIONS_H

#include "warploom/c/base.h"

WL_API wl_status wl_linear(const wl_tensor* out, const wl_tensor* x, const wl_tensor* weight, const wl_option* options,
                           wl_stream stream);
WL_API wl_status wl_matmul(const wl_tensor* out, const wl_tensor* a, const wl_tensor* b, const wl_option* options,
                           wl_stream stream);
WL_API wl_status wl_complex_matmul(const wl_tensor* out, const wl_tensor* a, const wl_tensor* b,
                                   const wl_option* options, wl_stream stream);
/* These two also take "gather", "scatter" and "top_k". */
WL_API wl_status wl_grouped_linear(const wl_tensor* out, const wl_tensor* x, const wl_tensor* weights,
                                   const wl_tensor* ends, const wl_option* options, wl_stream stream);
WL_API wl_status wl_grouped_weight_gradient(const wl_tensor* out, const wl_tensor* grad, const wl_tensor* x,
                                            const wl_tensor* ends, const wl_option* options, wl_stream stream);

/* `weight` and `bias` may be NULL. The clamp is "clamp.low" and "clamp.high". */
WL_API wl_status wl_layer_norm(const wl_tensor* out, const wl_tensor* x, const wl_tensor* weight, const wl_tensor* bias,
                               const wl_option* options, wl_stream stream);
WL_API wl_status wl_rms_norm(const wl_tensor* out, const wl_tensor* x, const wl_tensor* weight, const wl_tensor* bias,
                             const wl_option* options, wl_stream stream);
/* Takes the options of NormState, and "grad.weight", "grad.bias" and "sum_grad". */
WL_API wl_status wl_norm_backward(const wl_tensor* grad_x, const wl_tensor* grad, const wl_tensor* x,
                                  const wl_tensor* rstd, const wl_option* options, wl_stream stream);
WL_API wl_status wl_softmax(const wl_tensor* out, const wl_tensor* x, const wl_option* options, wl_stream stream);
WL_API wl_status wl_softmax_backward(const wl_tensor* out, const wl_tensor* grad, const wl_tensor* y,
                                     const wl_option* options, wl_stream stream);
/* `kind` is "gelu", "gelu_tanh", "silu" or "relu". */
WL_API wl_status wl_activate(const wl_tensor* out, const wl_tensor* x, const char* kind, const wl_option* options,
                             wl_stream stream);
WL_API wl_status wl_activate_backward(const wl_tensor* out, const wl_tensor* grad, const wl_tensor* x, const char* kind,
                                      const wl_option* options, wl_stream stream);

/* The type and shape of one part, such as "data" or "scales", under the options of Quantization. */
WL_API wl_status wl_quantized_layout(const wl_tensor* x, const wl_option* how, const char* part, wl_tensor* layout);
WL_API wl_status wl_quantize(const wl_tensor* out, const wl_tensor* x, const wl_option* options, wl_stream stream);
/* Each has a list of options. */
WL_API wl_status wl_quantize_many(size_t count, const wl_tensor* outs, const wl_tensor* tensors,
                                  const wl_option* const* options, wl_stream stream);
/* Takes "x.scales", "x.how.format" and so on. */
WL_API wl_status wl_dequantize(const wl_tensor* out, const wl_tensor* x, const wl_option* options, wl_stream stream);
WL_API wl_status wl_hadamard_rotate(const wl_tensor* out, const wl_tensor* x, const wl_option* options,
                                    wl_stream stream);
WL_API wl_status wl_transpose(const wl_tensor* out, const wl_tensor* x, const wl_option* options, wl_stream stream);
WL_API wl_status wl_update_scaling(const wl_tensor* new_history, const wl_tensor* new_scale, const wl_tensor* history,
                                   const wl_tensor* scale, const wl_tensor* amax, const wl_option* options,
                                   wl_stream stream);

/* Weights in 4 or 8 bits. These take the options of WeightFormat, "bits" and "group". A layout has the weight's device.
 */
WL_API wl_status wl_weight_layout(const wl_tensor* weight, const wl_option* format, wl_tensor* codes, wl_tensor* scales,
                                  wl_tensor* zeros);
WL_API wl_status wl_quantize_weight(const wl_tensor* codes, const wl_tensor* scales, const wl_tensor* zeros,
                                    const wl_tensor* weight, const wl_option* options, wl_stream stream);
/* `kind` is "gptq", "gptq_v2" or "awq". */
WL_API wl_status wl_import_weight(const wl_tensor* codes, const wl_tensor* scales, const wl_tensor* zeros,
                                  const char* kind, const wl_tensor* qweight, const wl_tensor* qzeros,
                                  const wl_tensor* given_scales, const wl_option* options, wl_stream stream);

WL_API wl_status wl_prune(const wl_tensor* out, const wl_tensor* weight, wl_stream stream);
WL_API wl_status wl_sparse_weight_size(const wl_tensor* weight, int64_t* bytes);
WL_API wl_status wl_sparsify(const wl_tensor* bytes, const wl_tensor* weight, wl_stream stream);
/* The weight's type and sizes are taken from `x` and `out`. */
WL_API wl_status wl_sparse_linear(const wl_tensor* out, const wl_tensor* x, const wl_tensor* bytes, wl_stream stream);

#endif
