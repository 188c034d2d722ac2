/* Attention, the paged cache and RoPE. */
#ifndef WARPLOOM_C_ATTENTION_H
#define WARPLOOM_C_ATTENTION_H

#include "warploom/c/base.h"

/* Over `storage`, with the options of CacheSpec; or over pools that exist already. */
typedef struct wl_cache wl_cache;
WL_API wl_status wl_cache_page_bytes(const wl_option* spec, int64_t* bytes);
WL_API wl_status wl_cache_create(const wl_tensor* storage, const wl_option* spec, wl_cache** cache);
WL_API wl_status wl_cache_over_pools(const wl_tensor* keys, const wl_tensor* values, wl_cache** cache);
WL_API void wl_cache_destroy(wl_cache* cache);

/* Wherever there is a page table, the option "value_page_table" gives the values one of their own. */
/* `v` may be NULL. Option: "cu_seqlens". */
WL_API wl_status wl_cache_append(const wl_cache* cache, const wl_tensor* k, const wl_tensor* v,
                                 const wl_tensor* page_table, const wl_tensor* starts, const wl_option* options,
                                 wl_stream stream);
WL_API wl_status wl_cache_write(const wl_cache* cache, const wl_tensor* k, const wl_tensor* v, const wl_tensor* slots,
                                wl_stream stream);
WL_API wl_status wl_cache_gather(const wl_cache* cache, const wl_tensor* k, const wl_tensor* v,
                                 const wl_tensor* page_table, const wl_tensor* lengths, const wl_option* options,
                                 wl_stream stream);
WL_API wl_status wl_cache_copy_pages(const wl_cache* cache, const wl_tensor* from, const wl_tensor* to,
                                     wl_stream stream);

WL_API wl_status wl_attention(const wl_tensor* out, const wl_tensor* q, const wl_tensor* k, const wl_tensor* v,
                              const wl_option* options, wl_stream stream);
/* Besides the forward call's options: "grad.bias", "grad.alibi_slopes", "grad.sinks", "grad.scales", "grad.amax", and
 * "grad.looked_up.0" and so on; "seeds.lse" and "seeds.out_scales". */
WL_API wl_status wl_attention_backward(const wl_tensor* grad_q, const wl_tensor* grad_k, const wl_tensor* grad_v,
                                       const wl_tensor* grad_out, const wl_tensor* out, const wl_tensor* q,
                                       const wl_tensor* k, const wl_tensor* v, const wl_option* options,
                                       wl_stream stream);
WL_API wl_status wl_qkv_attention(const wl_tensor* out, const wl_tensor* qkv, int32_t heads, const wl_option* options,
                                  wl_stream stream);
/* The flag "rope" asks for the usual one. */
WL_API wl_status wl_paged_attention(const wl_tensor* out, const wl_tensor* q, const wl_cache* cache,
                                    const wl_tensor* page_table, const wl_tensor* kv_lengths, const wl_option* options,
                                    wl_stream stream);
WL_API wl_status wl_merge_attention(const wl_tensor* out, const wl_tensor* lse, const wl_tensor* first,
                                    const wl_tensor* first_lse, const wl_tensor* second, const wl_tensor* second_lse,
                                    wl_stream stream);
WL_API wl_status wl_block_mask(const wl_tensor* out, int64_t queries, int64_t keys, const wl_option* options,
                               wl_stream stream);
/* Takes the options of Rope and of RopeOptions. */
WL_API wl_status wl_apply_rope(const wl_tensor* out, const wl_tensor* x, const wl_option* options, wl_stream stream);

/* A plan is made with its call's arguments, and the further options "plan", such as "hopper:stages=2", "target", and
 * the limits of PlanOptions. With `saved`, which may be NULL, it is the plan that wl_plan_save wrote. */
typedef struct wl_plan wl_plan;
typedef struct wl_saved {
  const void* data;
  size_t bytes;
} wl_saved;
WL_API wl_status wl_plan_attention(const wl_tensor* out, const wl_tensor* q, const wl_tensor* k, const wl_tensor* v,
                                   const wl_option* options, const wl_saved* saved, wl_plan** plan);
WL_API wl_status wl_run_attention(const wl_plan* plan, const wl_tensor* out, const wl_tensor* q, const wl_tensor* k,
                                  const wl_tensor* v, const wl_option* options, wl_workspace workspace,
                                  wl_stream stream);
WL_API wl_status wl_plan_attention_backward(const wl_tensor* grad_q, const wl_tensor* grad_k, const wl_tensor* grad_v,
                                            const wl_tensor* grad_out, const wl_tensor* out, const wl_tensor* q,
                                            const wl_tensor* k, const wl_tensor* v, const wl_option* options,
                                            const wl_saved* saved, wl_plan** plan);
WL_API wl_status wl_run_attention_backward(const wl_plan* plan, const wl_tensor* grad_q, const wl_tensor* grad_k,
                                           const wl_tensor* grad_v, const wl_tensor* grad_out, const wl_tensor* out,
                                           const wl_tensor* q, const wl_tensor* k, const wl_tensor* v,
                                           const wl_option* options, wl_workspace workspace, wl_stream stream);
WL_API wl_status wl_plan_qkv_attention(const wl_tensor* out, const wl_tensor* qkv, int32_t heads,
                                       const wl_option* options, const wl_saved* saved, wl_plan** plan);
WL_API wl_status wl_run_qkv_attention(const wl_plan* plan, const wl_tensor* out, const wl_tensor* qkv, int32_t heads,
                                      const wl_option* options, wl_workspace workspace, wl_stream stream);
WL_API wl_status wl_plan_paged_attention(const wl_tensor* out, const wl_tensor* q, const wl_cache* cache,
                                         const wl_tensor* page_table, const wl_tensor* kv_lengths,
                                         const wl_option* options, const wl_saved* saved, wl_plan** plan);
WL_API wl_status wl_run_paged_attention(const wl_plan* plan, const wl_tensor* out, const wl_tensor* q,
                                        const wl_cache* cache, const wl_tensor* page_table, const wl_tensor* kv_lengths,
                                        const wl_option* options, wl_workspace workspace, wl_stream stream);
WL_API size_t wl_plan_workspace_size(const wl_plan* plan);
/* Its engine and knobs. */
WL_API wl_status wl_plan_text(const wl_plan* plan, wl_bytes** text);
WL_API wl_status wl_plan_save(const wl_plan* plan, wl_bytes** bytes);
WL_API void wl_plan_destroy(wl_plan* plan);

#endif
