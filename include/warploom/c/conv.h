/* Convolution, pooling, resampling and batch norm. A list such as "sliding.stride" is given with wl_integers, and so is
 * pooling's "window". Gradients go to the options "grad.x", "grad.weight", "grad.bias" and "grad.residual". */
#ifndef WARPLOOM_C_CONV_H
#define WARPLOOM_C_CONV_H

#include "warploom/c/base.h"

WL_API wl_status wl_conv(const wl_tensor* out, const wl_tensor* x, const wl_tensor* weight, const wl_option* options,
                         wl_stream stream);
WL_API wl_status wl_conv_backward(const wl_tensor* grad, const wl_tensor* x, const wl_tensor* weight,
                                  const wl_option* options, wl_stream stream);
WL_API wl_status wl_pool(const wl_tensor* out, const wl_tensor* x, const char* mode, const wl_option* options,
                         wl_stream stream);
WL_API wl_status wl_pool_backward(const wl_tensor* out, const wl_tensor* grad, const wl_tensor* x, const char* mode,
                                  const wl_option* options, wl_stream stream);
WL_API wl_status wl_resample(const wl_tensor* out, const wl_tensor* x, const char* mode, wl_stream stream);
WL_API wl_status wl_resample_backward(const wl_tensor* out, const wl_tensor* grad, const wl_tensor* x, const char* mode,
                                      wl_stream stream);
WL_API wl_status wl_causal_conv1d(const wl_tensor* out, const wl_tensor* x, const wl_tensor* weight,
                                  const wl_option* options, wl_stream stream);
WL_API wl_status wl_causal_conv1d_update(const wl_tensor* out, const wl_tensor* x, const wl_tensor* weight,
                                         const wl_option* options, wl_stream stream);
WL_API wl_status wl_causal_conv1d_backward(const wl_tensor* grad, const wl_tensor* x, const wl_tensor* weight,
                                           const wl_option* options, wl_stream stream);
WL_API wl_status wl_batch_norm(const wl_tensor* out, const wl_tensor* x, const wl_option* options, wl_stream stream);
WL_API wl_status wl_batch_norm_backward(const wl_tensor* grad, const wl_tensor* x, const wl_option* options,
                                        wl_stream stream);
WL_API wl_status wl_batch_norm_finalize(const wl_tensor* scale, const wl_tensor* shift, const wl_tensor* sum,
                                        const wl_tensor* sum_of_squares, int64_t count, const wl_option* options,
                                        wl_stream stream);

#endif
