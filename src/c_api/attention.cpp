#include "c_api/boundary.hpp"

using namespace warploom;
using namespace warploom::c_api;

// NOLINTBEGIN(readability-identifier-naming)
struct wl_cache {
  KVCache cache;
};
struct wl_plan {
  const Plan& any() const {
    return std::visit([](const Plan& own) -> const Plan& { return own; }, plan);
  }

  std::variant<AttentionPlan, AttentionBackwardPlan, QkvAttentionPlan, PagedAttentionPlan> plan;
};
// NOLINTEND(readability-identifier-naming)

namespace {

PageTable table_of(Given& given, const wl_tensor* page_table) {
  const Tensor keys = WL_VIEW(page_table);
  return {keys, given.read("value_page_table", keys)};
}

struct Backward {
  Backward(Given& given, AttentionGradients of_inputs, const Tensor& seed)
      : gradients(std::move(of_inputs)), seeds(seed) {
    const auto read = [&](std::string_view name) { return given.read<std::optional<Tensor>>(name); };
    gradients.bias = read("grad.bias");
    gradients.alibi_slopes = read("grad.alibi_slopes");
    gradients.sinks = read("grad.sinks");
    gradients.scales = read("grad.scales");
    gradients.amax = read("grad.amax");
    seeds.lse = read("seeds.lse");
    seeds.out_scales = read("seeds.out_scales");
    const auto rule = given.read<std::optional<ScoreMod>>("score_mod");
    for (std::size_t i = 0; rule && i < rule->tensors().size(); ++i)
      gradients.looked_up.push_back(read(fmt::format("grad.looked_up.{}", i)));
  }

  AttentionGradients gradients;
  AttentionSeeds seeds;
};

PlanOptions choices_of(Given& given, const wl_saved* saved) {
  PlanOptions choices =
      saved != nullptr
          ? PlanOptions::load({static_cast<const char*>(not_null(saved->data, "saved->data")), saved->bytes})
          : PlanOptions::parse(given.read<std::string>("plan"));
  choices.target = given.read("target", 0);
  return given.limits(choices);
}

template <class Own>
const Own& plan_as(const wl_plan* plan) {
  if (!std::holds_alternative<Own>(WL_AT(plan).plan)) reject("the plan is of another operation");
  return std::get<Own>(plan->plan);
}

}  // namespace

wl_status wl_cache_page_bytes(const wl_option* spec, int64_t* bytes) {
  return guarded([&] { WL_AT(bytes) = Given("KVCache", spec).last<CacheSpec>().page_bytes(); });
}

wl_status wl_cache_create(const wl_tensor* storage, const wl_option* spec, wl_cache** cache) {
  return guarded([&] { WL_GIVE(cache, KVCache(WL_VIEW(storage), Given("KVCache", spec).last<CacheSpec>())); });
}

wl_status wl_cache_over_pools(const wl_tensor* keys, const wl_tensor* values, wl_cache** cache) {
  return guarded([&] { WL_GIVE(cache, KVCache(WL_VIEW(keys), WL_VIEW(values))); });
}

void wl_cache_destroy(wl_cache* cache) { delete cache; }

wl_status wl_cache_append(const wl_cache* cache, const wl_tensor* k, const wl_tensor* v, const wl_tensor* page_table,
                          const wl_tensor* starts, const wl_option* options, wl_stream stream) {
  return guarded([&] {
    Given given("cache_append", options);
    const PageTable table = table_of(given, page_table);
    const auto offsets = given.read<std::optional<Tensor>>("cu_seqlens");
    given.finish();
    WL_AT(cache).cache.append(WL_VIEW(k), WL_OPTIONAL(v), table, WL_VIEW(starts), offsets, stream_from(stream));
  });
}

wl_status wl_cache_write(const wl_cache* cache, const wl_tensor* k, const wl_tensor* v, const wl_tensor* slots,
                         wl_stream stream) {
  return guarded([&] { WL_AT(cache).cache.write(WL_VIEW(k), WL_OPTIONAL(v), WL_VIEW(slots), stream_from(stream)); });
}

wl_status wl_cache_gather(const wl_cache* cache, const wl_tensor* k, const wl_tensor* v, const wl_tensor* page_table,
                          const wl_tensor* lengths, const wl_option* options, wl_stream stream) {
  return guarded([&] {
    Given given("cache_gather", options);
    const PageTable table = table_of(given, page_table);
    given.finish();
    WL_AT(cache).cache.gather(WL_VIEW(k), WL_VIEW(v), table, WL_VIEW(lengths), stream_from(stream));
  });
}

wl_status wl_cache_copy_pages(const wl_cache* cache, const wl_tensor* from, const wl_tensor* to, wl_stream stream) {
  return guarded([&] { WL_AT(cache).cache.copy_pages(WL_VIEW(from), WL_VIEW(to), stream_from(stream)); });
}

wl_status wl_merge_attention(const wl_tensor* out, const wl_tensor* lse, const wl_tensor* first,
                             const wl_tensor* first_lse, const wl_tensor* second, const wl_tensor* second_lse,
                             wl_stream stream) {
  return guarded([&] {
    merge_attention({WL_VIEW(out), WL_VIEW(lse)}, {WL_VIEW(first), WL_VIEW(first_lse)},
                    {WL_VIEW(second), WL_VIEW(second_lse)}, stream_from(stream));
  });
}

wl_status wl_block_mask(const wl_tensor* out, int64_t queries, int64_t keys, const wl_option* options,
                        wl_stream stream) {
  return guarded([&] {
    block_mask(WL_VIEW(out), queries, keys, Given("block_mask", options).last<BlockMaskOptions>(), stream_from(stream));
  });
}

wl_status wl_apply_rope(const wl_tensor* out, const wl_tensor* x, const wl_option* options, wl_stream stream) {
  return guarded([&] {
    Given given("apply_rope", options);
    const auto rope = given.read<Rope>("");
    apply_rope(WL_VIEW(out), WL_VIEW(x), rope, given.last<RopeOptions>(), stream_from(stream));
  });
}

wl_status wl_attention(const wl_tensor* out, const wl_tensor* q, const wl_tensor* k, const wl_tensor* v,
                       const wl_option* options, wl_stream stream) {
  return guarded([&] {
    Given given("attention", options);
    attention(WL_VIEW(out), WL_VIEW(q), WL_VIEW(k), WL_VIEW(v), given.last<AttentionOptions>(), stream_from(stream));
  });
}

wl_status wl_plan_attention(const wl_tensor* out, const wl_tensor* q, const wl_tensor* k, const wl_tensor* v,
                            const wl_option* options, const wl_saved* saved, wl_plan** plan) {
  return guarded([&] {
    Given given("attention", options);
    const PlanOptions choices = choices_of(given, saved);
    WL_GIVE(plan,
            AttentionPlan(WL_VIEW(out), WL_VIEW(q), WL_VIEW(k), WL_VIEW(v), given.last<AttentionOptions>(), choices));
  });
}

wl_status wl_run_attention(const wl_plan* plan, const wl_tensor* out, const wl_tensor* q, const wl_tensor* k,
                           const wl_tensor* v, const wl_option* options, wl_workspace workspace, wl_stream stream) {
  return guarded([&] {
    Given given("attention", options);
    plan_as<AttentionPlan>(plan).run(WL_VIEW(out), WL_VIEW(q), WL_VIEW(k), WL_VIEW(v), given.last<AttentionOptions>(),
                                     {workspace.data, workspace.bytes}, stream);
  });
}

wl_status wl_attention_backward(const wl_tensor* grad_q, const wl_tensor* grad_k, const wl_tensor* grad_v,
                                const wl_tensor* grad_out, const wl_tensor* out, const wl_tensor* q, const wl_tensor* k,
                                const wl_tensor* v, const wl_option* options, wl_stream stream) {
  return guarded([&] {
    Given given("attention_backward", options);
    const Backward call(given, {WL_VIEW(grad_q), WL_VIEW(grad_k), WL_VIEW(grad_v)}, WL_VIEW(grad_out));
    attention_backward(call.gradients, call.seeds, WL_VIEW(out), WL_VIEW(q), WL_VIEW(k), WL_VIEW(v),
                       given.last<AttentionOptions>(), stream_from(stream));
  });
}

wl_status wl_plan_attention_backward(const wl_tensor* grad_q, const wl_tensor* grad_k, const wl_tensor* grad_v,
                                     const wl_tensor* grad_out, const wl_tensor* out, const wl_tensor* q,
                                     const wl_tensor* k, const wl_tensor* v, const wl_option* options,
                                     const wl_saved* saved, wl_plan** plan) {
  return guarded([&] {
    Given given("attention_backward", options);
    const Backward call(given, {WL_VIEW(grad_q), WL_VIEW(grad_k), WL_VIEW(grad_v)}, WL_VIEW(grad_out));
    const PlanOptions choices = choices_of(given, saved);
    WL_GIVE(plan, AttentionBackwardPlan(call.gradients, call.seeds, WL_VIEW(out), WL_VIEW(q), WL_VIEW(k), WL_VIEW(v),
                                        given.last<AttentionOptions>(), choices));
  });
}

wl_status wl_run_attention_backward(const wl_plan* plan, const wl_tensor* grad_q, const wl_tensor* grad_k,
                                    const wl_tensor* grad_v, const wl_tensor* grad_out, const wl_tensor* out,
                                    const wl_tensor* q, const wl_tensor* k, const wl_tensor* v,
                                    const wl_option* options, wl_workspace workspace, wl_stream stream) {
  return guarded([&] {
    Given given("attention_backward", options);
    const Backward call(given, {WL_VIEW(grad_q), WL_VIEW(grad_k), WL_VIEW(grad_v)}, WL_VIEW(grad_out));
    plan_as<AttentionBackwardPlan>(plan).run(call.gradients, call.seeds, WL_VIEW(out), WL_VIEW(q), WL_VIEW(k),
                                             WL_VIEW(v), given.last<AttentionOptions>(),
                                             {workspace.data, workspace.bytes}, stream);
  });
}

wl_status wl_qkv_attention(const wl_tensor* out, const wl_tensor* qkv, int32_t heads, const wl_option* options,
                           wl_stream stream) {
  return guarded([&] {
    Given given("qkv_attention", options);
    qkv_attention(WL_VIEW(out), WL_VIEW(qkv), heads, given.last<AttentionOptions>(), stream_from(stream));
  });
}

wl_status wl_plan_qkv_attention(const wl_tensor* out, const wl_tensor* qkv, int32_t heads, const wl_option* options,
                                const wl_saved* saved, wl_plan** plan) {
  return guarded([&] {
    Given given("qkv_attention", options);
    const PlanOptions choices = choices_of(given, saved);
    WL_GIVE(plan, QkvAttentionPlan(WL_VIEW(out), WL_VIEW(qkv), heads, given.last<AttentionOptions>(), choices));
  });
}

wl_status wl_run_qkv_attention(const wl_plan* plan, const wl_tensor* out, const wl_tensor* qkv, int32_t heads,
                               const wl_option* options, wl_workspace workspace, wl_stream stream) {
  return guarded([&] {
    Given given("qkv_attention", options);
    plan_as<QkvAttentionPlan>(plan).run(WL_VIEW(out), WL_VIEW(qkv), heads, given.last<AttentionOptions>(),
                                        {workspace.data, workspace.bytes}, stream);
  });
}

wl_status wl_paged_attention(const wl_tensor* out, const wl_tensor* q, const wl_cache* cache,
                             const wl_tensor* page_table, const wl_tensor* kv_lengths, const wl_option* options,
                             wl_stream stream) {
  return guarded([&] {
    Given given("paged_attention", options);
    const PageTable table = table_of(given, page_table);
    paged_attention(WL_VIEW(out), WL_VIEW(q), WL_AT(cache).cache, table, WL_VIEW(kv_lengths),
                    given.last<PagedAttentionOptions>(), stream_from(stream));
  });
}

wl_status wl_plan_paged_attention(const wl_tensor* out, const wl_tensor* q, const wl_cache* cache,
                                  const wl_tensor* page_table, const wl_tensor* kv_lengths, const wl_option* options,
                                  const wl_saved* saved, wl_plan** plan) {
  return guarded([&] {
    Given given("paged_attention", options);
    const PageTable table = table_of(given, page_table);
    const PlanOptions choices = choices_of(given, saved);
    WL_GIVE(plan, PagedAttentionPlan(WL_VIEW(out), WL_VIEW(q), WL_AT(cache).cache, table, WL_VIEW(kv_lengths),
                                     given.last<PagedAttentionOptions>(), choices));
  });
}

wl_status wl_run_paged_attention(const wl_plan* plan, const wl_tensor* out, const wl_tensor* q, const wl_cache* cache,
                                 const wl_tensor* page_table, const wl_tensor* kv_lengths, const wl_option* options,
                                 wl_workspace workspace, wl_stream stream) {
  return guarded([&] {
    Given given("paged_attention", options);
    const PageTable table = table_of(given, page_table);
    plan_as<PagedAttentionPlan>(plan).run(WL_VIEW(out), WL_VIEW(q), WL_AT(cache).cache, table, WL_VIEW(kv_lengths),
                                          given.last<PagedAttentionOptions>(), {workspace.data, workspace.bytes},
                                          stream);
  });
}

size_t wl_plan_workspace_size(const wl_plan* plan) { return plan == nullptr ? 0 : plan->any().workspace_size(); }

wl_status wl_plan_text(const wl_plan* plan, wl_bytes** text) {
  return guarded([&] { WL_GIVE(text, WL_AT(plan).any().to_string()); });
}

wl_status wl_plan_save(const wl_plan* plan, wl_bytes** bytes) {
  return guarded([&] { WL_GIVE(bytes, WL_AT(plan).any().save()); });
}

void wl_plan_destroy(wl_plan* plan) { delete plan; }
