// KVCache's four operations.
#include <algorithm>

#include "ops/kv_cache/cache_call.hpp"
#include "plan/built_plan.hpp"
#include "plan/single_kernel.hpp"
#include "runtime/kernel_views.hpp"

namespace warploom {
namespace {

using namespace cache_ops;

/// One kernel over a cache, with a warp for each of `tasks`.
template <class Arguments>
class CacheOperation final : public SingleKernelOperation {
 public:
  /// What differs among the operations.
  struct Kind {
    const char* name;
    KernelSource (*source)(const CacheTraits&, device::TokenTraits);
    void (*reference)(const CacheTraits&, const Arguments&);
  };
  static const Kind kKind;

  CacheOperation(const KVCache& cache, const Arguments& arguments, std::int64_t tasks, device::TokenTraits tokens = {})
      : device_(cache.keys().rows.device()), traits_{traits_of(cache), tokens}, arguments_(arguments), tasks_(tasks) {}

  const Family& family() const override {
    static const Family family = family_named(kKind.name);
    return family;
  }

  Device device() const override { return device_; }
  Signature signature() const override { return Signature(traits_); }
  std::string describe() const override { return cache_ops::describe(traits_); }
  bool empty() const override { return tasks_ == 0; }
  void run_reference() const override { kKind.reference(traits_, arguments_); }
  KernelSource source() const override { return kKind.source(traits_, traits_.tokens); }
  void launch(const Kernel& kernel, cuda::Stream stream) const override {
    kernel.launch(warp_per_task(tasks_, device_, rope_ops::kRopeTableBytes), arguments_, stream);
  }

 private:
  Device device_;
  struct Traits : CacheTraits {
    device::TokenTraits tokens;
    std::uint16_t unused = 0;
  } traits_;
  Arguments arguments_;
  std::int64_t tasks_;
};

using Append = CacheOperation<device::AppendArguments>;
using Gather = CacheOperation<device::GatherArguments>;
using Copy = CacheOperation<device::CopyArguments>;

KernelSource cache_source(std::string_view name, std::string_view file, const CacheTraits& traits) {
  KernelSource source(name, file);
  return add_cache_config(source, traits);
}

template <>
const Append::Kind Append::kKind{"KVCache.append", append_source, [](const CacheTraits& traits, const auto& arguments) {
                                   append_reference(traits, {}, arguments);
                                 }};
template <>
const Gather::Kind Gather::kKind{"KVCache.gather",
                                 [](const CacheTraits& traits, device::TokenTraits) {
                                   return cache_source("cache_gather", "ops/kv_cache/gather_kernel.cuh", traits);
                                 },
                                 gather_reference};
template <>
const Copy::Kind Copy::kKind{"KVCache.copy_pages",
                             [](const CacheTraits& traits, device::TokenTraits) {
                               return cache_source("cache_copy", "ops/kv_cache/copy_kernel.cuh", traits);
                             },
                             copy_reference};

void run_append(const KVCache& cache, const Tensor& k, device::AppendArguments arguments, Stream stream) {
  arguments.batch.error_flag = arguments.cache.error_flag = index_error_flag(k.device());
  device::TokenTraits tokens{};
  rope_ops::note_rows(tokens, arguments.tokens.keys);
  rope_ops::note_rows(tokens, arguments.tokens.values);
  run_eagerly(Append(cache, arguments, k.element_count() / k.size(-1), tokens), stream);
}

}  // namespace

void KVCache::append(const Tensor& k, const std::optional<Tensor>& v, const PageTable& page_table, const Tensor& starts,
                     const std::optional<Tensor>& cu_seqlens, Stream stream) const {
  const Checker check("KVCache.append", keys_.rows.device());
  rope_ops::check_token_shape(check, "k", k, cu_seqlens.has_value(), "cu_seqlens");
  if (cu_seqlens && k.rank() == 4) check.expected("k", k, "[token, head, channel], since cu_seqlens is given");
  const int sequences = rope_ops::count_sequences(check, k, "cu_seqlens", cu_seqlens);
  check.input("starts", starts, {i32}, {sequences});
  const CheckedCache cache(check, *this, &page_table, sequences);
  device::TokenBatch batch = rope_ops::token_batch(k, sequences, cu_seqlens, starts);
  batch.capacity = cache.capacity;
  run_append(*this, k, {batch, cache.arguments, check_new_tokens(check, *this, k, k, v)}, stream);
}

void KVCache::write(const Tensor& k, const std::optional<Tensor>& v, const Tensor& slots, Stream stream) const {
  const Checker check("KVCache.write", keys_.rows.device());
  rope_ops::check_token_shape(check, "k", k, true, "a slot for each");
  device::NewTokens tokens = check_new_tokens(check, *this, k, k, v);
  // Broadcasting would send several tokens to one slot.
  check.input("slots", slots, {i32, i64}, k.rank() == 4 ? Dims{k.size(0), k.size(1)} : Dims{k.size(0)});
  tokens.slots = rope_ops::per_token_indices(check, "slots", slots, k);
  run_append(*this, k, {rope_ops::token_batch(k, 0, {}, {}), CheckedCache(check, *this, nullptr, 0).arguments, tokens},
             stream);
}

void KVCache::gather(const Tensor& k, const Tensor& v, const PageTable& page_table, const Tensor& lengths,
                     Stream stream) const {
  const Checker check("KVCache.gather", keys_.rows.device());
  rope_ops::check_token_shape(check, "k", k, false, "another operation");
  const auto sequences = static_cast<int>(k.size(0)), positions = static_cast<int>(k.size(1));
  CheckedCache cache(check, *this, &page_table, sequences);
  check.input("lengths", lengths, {i32}, {sequences});
  check.output("k", k, spec_.dtype, {sequences, positions, spec_.kv_heads, spec_.head_dim});
  check.output("v", v, spec_.dtype, {sequences, positions, spec_.kv_heads, spec_.value_dim});
  check.outputs_apart({{"k", &k}, {"v", &v}}, {{"the cache", &keys_.rows}, {"the cache", &values_.rows}});
  cache.arguments.error_flag = index_error_flag(k.device());
  const device::GatherArguments arguments{
      cache.arguments, by_position(k), by_position(v), int_vector(lengths),
      sequences,       positions,      spec_.kv_heads, std::min(cache.capacity, positions)};
  run_eagerly(Gather(*this, arguments, k.element_count() / spec_.head_dim), stream);
}

void KVCache::copy_pages(const Tensor& from, const Tensor& to, Stream stream) const {
  const Checker check("KVCache.copy_pages", keys_.rows.device());
  if (from.rank() != 1 || from.size(0) > INT32_MAX)
    check.expected("the list of source pages", from, "one axis, under 2^31");
  const auto pages = [&](const char* name, const Tensor& tensor) {
    check.input(name, tensor, {i32, i64}, from.shape());
    return device::Indices{{.data = tensor.data(), .row = tensor.stride(0)}, tensor.dtype() == i64 ? 1 : 0};
  };
  device::CopyArguments arguments{CheckedCache(check, *this, nullptr, 0).arguments,
                                  pages("the list of source pages", from), pages("the list of target pages", to),
                                  static_cast<int>(from.size(0)), spec_.kv_heads};
  arguments.cache.error_flag = index_error_flag(from.device());
  run_eagerly(Copy(*this, arguments, from.size(0) * spec_.kv_heads), stream);
}

}  // namespace warploom
