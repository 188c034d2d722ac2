#include "c_api/boundary.hpp"

using namespace warploom;
using namespace warploom::c_api;

wl_status wl_conv(const wl_tensor* out, const wl_tensor* x, const wl_tensor* weight, const wl_option* options,
                  wl_stream stream) {
  return guarded([&] {
    conv(WL_VIEW(out), WL_VIEW(x), WL_VIEW(weight), Given("conv", options).last<ConvOptions>(), stream_from(stream));
  });
}

wl_status wl_conv_backward(const wl_tensor* grad, const wl_tensor* x, const wl_tensor* weight, const wl_option* options,
                           wl_stream stream) {
  return guarded([&] {
    Given given("conv_backward", options);
    const auto gradients = given.read<LayerGradients>("grad");
    conv_backward(gradients, WL_VIEW(grad), WL_VIEW(x), WL_VIEW(weight), given.last<ConvOptions>(),
                  stream_from(stream));
  });
}

wl_status wl_pool(const wl_tensor* out, const wl_tensor* x, const char* mode, const wl_option* options,
                  wl_stream stream) {
  return guarded([&] {
    Given given("pool", options);
    const auto window = given.required<Dims>("window");
    pool(WL_VIEW(out), WL_VIEW(x), value_named<Pooling>(mode, "mode"), window, given.last<PoolOptions>(),
         stream_from(stream));
  });
}

wl_status wl_pool_backward(const wl_tensor* out, const wl_tensor* grad, const wl_tensor* x, const char* mode,
                           const wl_option* options, wl_stream stream) {
  return guarded([&] {
    Given given("pool_backward", options);
    const auto window = given.required<Dims>("window");
    const auto sliding = given.read<Sliding>("sliding");
    given.finish();
    pool_backward(WL_VIEW(out), WL_VIEW(grad), WL_VIEW(x), value_named<Pooling>(mode, "mode"), window, sliding,
                  stream_from(stream));
  });
}

wl_status wl_resample(const wl_tensor* out, const wl_tensor* x, const char* mode, wl_stream stream) {
  return guarded(
      [&] { resample(WL_VIEW(out), WL_VIEW(x), value_named<Resampling>(mode, "mode"), stream_from(stream)); });
}

wl_status wl_resample_backward(const wl_tensor* out, const wl_tensor* grad, const wl_tensor* x, const char* mode,
                               wl_stream stream) {
  return guarded([&] {
    resample_backward(WL_VIEW(out), WL_VIEW(grad), WL_VIEW(x), value_named<Resampling>(mode, "mode"),
                      stream_from(stream));
  });
}

wl_status wl_causal_conv1d(const wl_tensor* out, const wl_tensor* x, const wl_tensor* weight, const wl_option* options,
                           wl_stream stream) {
  return guarded([&] {
    causal_conv1d(WL_VIEW(out), WL_VIEW(x), WL_VIEW(weight), Given("causal_conv1d", options).last<CausalConvOptions>(),
                  stream_from(stream));
  });
}

wl_status wl_causal_conv1d_update(const wl_tensor* out, const wl_tensor* x, const wl_tensor* weight,
                                  const wl_option* options, wl_stream stream) {
  return guarded([&] {
    causal_conv1d_update(WL_VIEW(out), WL_VIEW(x), WL_VIEW(weight),
                         Given("causal_conv1d_update", options).last<CausalConvOptions>(), stream_from(stream));
  });
}

wl_status wl_causal_conv1d_backward(const wl_tensor* grad, const wl_tensor* x, const wl_tensor* weight,
                                    const wl_option* options, wl_stream stream) {
  return guarded([&] {
    Given given("causal_conv1d_backward", options);
    const auto gradients = given.read<LayerGradients>("grad");
    causal_conv1d_backward(gradients, WL_VIEW(grad), WL_VIEW(x), WL_VIEW(weight), given.last<CausalConvOptions>(),
                           stream_from(stream));
  });
}

wl_status wl_batch_norm(const wl_tensor* out, const wl_tensor* x, const wl_option* options, wl_stream stream) {
  return guarded([&] {
    batch_norm(WL_VIEW(out), WL_VIEW(x), Given("batch_norm", options).last<BatchNormOptions>(), stream_from(stream));
  });
}

wl_status wl_batch_norm_backward(const wl_tensor* grad, const wl_tensor* x, const wl_option* options,
                                 wl_stream stream) {
  return guarded([&] {
    Given given("batch_norm_backward", options);
    const auto gradients = given.read<LayerGradients>("grad");
    batch_norm_backward(gradients, WL_VIEW(grad), WL_VIEW(x), given.last<BatchNormOptions>(), stream_from(stream));
  });
}

wl_status wl_batch_norm_finalize(const wl_tensor* scale, const wl_tensor* shift, const wl_tensor* sum,
                                 const wl_tensor* sum_of_squares, int64_t count, const wl_option* options,
                                 wl_stream stream) {
  return guarded([&] {
    batch_norm_finalize(WL_VIEW(scale), WL_VIEW(shift), WL_VIEW(sum), WL_VIEW(sum_of_squares), count,
                        Given("batch_norm_finalize", options).last<BatchNormOptions>(), stream_from(stream));
  });
}
