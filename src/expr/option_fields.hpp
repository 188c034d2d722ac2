// The fields of the public option structs, and the values of their enumerations. Saved graphs and C programs use these
// names, so none may change.
#pragma once

#include "expr/options.hpp"
#include "warploom/warploom.hpp"

namespace warploom {

inline ValueNames value_names(Activation /*any*/) { return {"gelu", "gelu_tanh", "silu", "relu"}; }
inline ValueNames value_names(Alignment /*any*/) { return {"bottom_right", "top_left"}; }
inline ValueNames value_names(CacheFormat /*any*/) { return {"plain", "fp8", "int8", "int4"}; }
inline ValueNames value_names(Checkpoint /*any*/) { return {"gptq", "gptq_v2", "awq"}; }
inline ValueNames value_names(Expr::Type /*any*/) { return {"boolean", "integer", "real"}; }
inline ValueNames value_names(FourOverSix /*any*/) { return {"off", "absolute_error", "squared_error"}; }
inline ValueNames value_names(Granularity /*any*/) { return {"usual", "tensor", "row", "block", "square"}; }
inline ValueNames value_names(Packing /*any*/) { return {"none", "uint4", "int4", "e2m1"}; }
inline ValueNames value_names(QuantizedFormat /*any*/) {
  return {"e4m3", "e5m2", "int8", "mxfp8", "mxfp8_e5m2", "nvfp4"};
}
inline ValueNames value_names(Reduction /*any*/) {
  return {"sum", "product", "min", "max", "amax", "mean", "norm1", "norm2", "product_no_zeros"};
}
inline ValueNames value_names(Pooling /*any*/) { return {"max", "average", "average_without_padding"}; }
inline ValueNames value_names(Resampling /*any*/) { return {"nearest", "linear"}; }
inline ValueNames value_names(RopeScaling /*any*/) { return {"none", "linear", "dynamic", "yarn", "llama3"}; }

// clang-format off
template <class Visit>
void visit_fields(Range& whole, const Visit& visit) WL_FIELDS(start, stop, step)

template <class Visit>
void visit_fields(Window& whole, const Visit& visit) WL_FIELDS(left, right)

template <class T, class Visit>
void visit_fields(BasicAttentionOptions<T>& whole, const Visit& visit) WL_FIELDS(
    causal, scale, window, alignment, bias, mask, softcap, alibi_slopes, sinks, score_mod, mask_mod, block_mask,
    dropout, dropout_seed, dropout_mask, q_lengths, kv_lengths, cu_seqlens_q, cu_seqlens_k, lse, row_max, row_sum,
    q_scales, k_scales, v_scales, tiled_scales, quantize, out_scale, amax, batch_invariant, deterministic)

template <class Visit>
void visit_fields(BlockMaskOptions& whole, const Visit& visit) WL_FIELDS(mask, mask_mod)

template <class Visit>
void visit_fields(Rope& whole, const Visit& visit) WL_FIELDS(
    base, channels, first_channel, interleaved, scaling, factor, original_length, beta_fast, beta_slow, truncate,
    attention_factor, low_freq_factor, high_freq_factor, sections, sections_interleaved, positions, bases)

template <class Visit>
void visit_fields(RopeOptions& whole, const Visit& visit) WL_FIELDS(starts, cu_seqlens, backward)

template <class Visit>
void visit_fields(CacheSpec& whole, const Visit& visit) WL_FIELDS(
    page_size, kv_heads, head_dim, dtype, format, value_dim, values_in_keys)

template <class Visit>
void visit_fields(PagedAttentionOptions& whole, const Visit& visit) WL_FIELDS(
    k, v, q_lengths, cu_seqlens_q, q_bias, k_bias, v_bias, rope, logn_length, read_only_lengths, causal, scale, window,
    alignment, softcap, alibi_slopes, sinks, lse, score_mod, mask_mod, batch_invariant)

template <class Visit>
void visit_fields(Quantization& whole, const Visit& visit) WL_FIELDS(
    format, granularity, power_of_two, min_amax, tiled_scales, round_scales_up, four_over_six, largest_scale)

template <class T, class Visit>
void visit_fields(Quantized<T>& whole, const Visit& visit) WL_FIELDS(
    how, data, scales, tensor_scale, transposed_data, transposed_scales, transposed_tensor_scale, amax, given_scale,
    seed)

template <class Visit>
void visit_fields(FactorFormat& whole, const Visit& visit) WL_FIELDS(
    packing, block_rows, block_columns, tiled_scales, tensor_scale_per_row)

template <class T, class Visit>
void visit_fields(Factor<T>& whole, const Visit& visit) WL_FIELDS(data, format, scales, zeros, tensor_scale)

template <class T, class Visit>
void visit_fields(Routing<T>& whole, const Visit& visit) WL_FIELDS(ends, gather, scatter, top_k)

template <class Visit>
void visit_fields(ProductOptions& whole, const Visit& visit) WL_FIELDS(dtype, tf32, fast_accumulation)

template <class Visit>
void visit_fields(MatmulOptions& whole, const Visit& visit) WL_FIELDS(product, batch_invariant)

template <class Visit>
void visit_fields(LinearOptions& whole, const Visit& visit) WL_FIELDS(
    bias, activation, gated, residual, preactivation, product, batch_invariant)

template <class Visit>
void visit_fields(WeightFormat& whole, const Visit& visit) WL_FIELDS(bits, group)

template <class Visit>
void visit_fields(ActivationOptions& whole, const Visit& visit) WL_FIELDS(gated, bias)

template <class Visit>
void visit_fields(NormOptions& whole, const Visit& visit) WL_FIELDS(
    eps, zero_centered, residual, sum, clamp, clamp_mask, mean, rstd, batch_invariant)

template <class Visit>
void visit_fields(NormState& whole, const Visit& visit) WL_FIELDS(
    x, weight, mean, rstd, clamp_mask, zero_centered, batch_invariant)

template <class T, class Visit>
void visit_fields(BasicSoftmaxOptions<T>& whole, const Visit& visit) WL_FIELDS(
    scale, mask, causal, log, batch_invariant)

template <class Visit>
void visit_fields(TransposeOptions& whole, const Visit& visit) WL_FIELDS(column_sums, scale)

template <class Visit>
void visit_fields(DelayedScalingOptions& whole, const Visit& visit) WL_FIELDS(format, margin, most_recent)

template <class Visit>
void visit_fields(Sliding& whole, const Visit& visit) WL_FIELDS(
    stride, padding, padding_after, dilation, channels_last)

template <class T, class Visit>
void visit_fields(BasicConvOptions<T>& whole, const Visit& visit) WL_FIELDS(
    sliding, groups, bias, residual, activation, product)

template <class Visit>
void visit_fields(LayerGradients& whole, const Visit& visit) WL_FIELDS(x, weight, bias, residual)

template <class Visit>
void visit_fields(PoolOptions& whole, const Visit& visit) WL_FIELDS(sliding, indices)

template <class T, class Visit>
void visit_fields(BasicCausalConvOptions<T>& whole, const Visit& visit) WL_FIELDS(
    bias, activation, state, sequence_ids)

template <class T, class Visit>
void visit_fields(BasicBatchNormOptions<T>& whole, const Visit& visit) WL_FIELDS(
    weight, bias, running_mean, running_variance, training, eps, momentum, residual, activation, mean, rstd)

template <class Visit>
void visit_fields(GraphOptions& whole, const Visit& visit) {
  WL_AGAIN(WL_VISIT(name, batch_invariant, lazy, target))  // The knobs have names of their own.
}
// clang-format on

}  // namespace warploom
