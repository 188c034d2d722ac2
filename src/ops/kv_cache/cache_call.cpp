#include "ops/kv_cache/cache_call.hpp"

#include <algorithm>

#include "plan/single_kernel.hpp"
#include "runtime/kernel_views.hpp"

namespace warploom::cache_ops {
namespace {

device::Pool check_pool(const Checker& check, const KVCache::Pool& pool, const Tensor* table, int sequences) {
  rope_ops::check_activation_type(check, "the cache", pool.rows);
  const Tensor& parameters = pool.parameters;
  device::Pool checked{.rows = by_position(pool.rows), .pages = static_cast<int>(pool.rows.size(0))};
  if (parameters.rank() == 3)
    checked.parameters = {parameters.data(), parameters.stride(0), parameters.stride(2), parameters.stride(1)};
  if (table == nullptr) return checked;
  check.input("page_table", *table, {i32});
  if (table->rank() != 2 || table->size(0) != sequences)
    check.expected("page_table", *table, "shape [{}, pages]", sequences);
  checked.table = static_cast<const int*>(table->data());
  checked.table_batch = table->stride(0);
  checked.table_column = table->stride(1);
  return checked;
}

}  // namespace

CacheTraits traits_of(const KVCache& cache) {
  const CacheSpec& spec = cache.spec();
  const auto aligned = [](const Tensor& rows) {
    return has_aligned_rows(rows, 16) && rows.size(3) * size_of(rows.dtype()) % 16 == 0;
  };
  return {spec.page_size,
          static_cast<std::uint16_t>(spec.head_dim),
          static_cast<std::uint16_t>(spec.value_dim),
          spec.dtype,
          spec.format,
          spec.values_in_keys,
          aligned(cache.keys().rows) && aligned(cache.values().rows)};
}

std::string describe(const CacheTraits& traits) {
  constexpr std::array kFormats{"", " in fp8", " in int8", " in int4"};
  return fmt::format(
      "{}{}, {}/{} channels{}{}", name_of(traits.element), kFormats.at(static_cast<std::size_t>(traits.format)),
      traits.key_channels, traits.value_channels, traits.values_in_keys ? " stored once" : "",
      traits.page_size == 0 ? ""
                            : fmt::format(", {}pages of {}", traits.aligned ? "" : "unaligned ", traits.page_size));
}

KernelSource& add_cache_config(KernelSource& source, const CacheTraits& traits) {
  return source.type("Element", traits.element)
      .constant("kKeyChannels", traits.key_channels)
      .constant("kValueChannels", traits.value_channels)
      .constant("kPageSize", traits.page_size)
      .constant("kFormat", static_cast<int>(traits.format))
      .constant("kValuesInKeys", traits.values_in_keys)
      .constant("kAlignedPools", traits.aligned);
}

CheckedCache::CheckedCache(const Checker& check, const KVCache& cache, const PageTable* table, int sequences)
    : arguments{check_pool(check, cache.keys(), table != nullptr ? &table->keys : nullptr, sequences),
                check_pool(check, cache.values(), table != nullptr ? &table->values : nullptr, sequences)} {
  if (table == nullptr) return;
  if (cache.spec().values_in_keys && table->keys.data() != table->values.data()) {
    check.refuse("there are two page tables, but this cache stores values in its keys; expected one");
  }
  const std::int64_t width = std::min({table->keys.size(1), table->values.size(1), std::int64_t{rope_ops::kMaxLength}});
  capacity = static_cast<int>(std::min<std::int64_t>(width * cache.spec().page_size, rope_ops::kMaxLength));
}

device::NewTokens check_new_tokens(const Checker& check, const KVCache& cache, const Tensor& like, const Tensor& k,
                                   const std::optional<Tensor>& v) {
  const CacheSpec& spec = cache.spec();
  const auto rows = [&](const char* name, const Tensor& tensor, int channels) {
    Dims shape = like.shape();
    shape[like.rank() - 2] = spec.kv_heads;
    shape[like.rank() - 1] = channels;
    check.input(name, tensor, {spec.dtype}, shape);
    return device::TokenRows{by_position(with_rank(tensor, 4)), {}, spec.kv_heads};
  };
  if (v.has_value() == spec.values_in_keys) {
    check.refuse("v is {}", v ? "given, but this cache stores values in its keys; expected k alone"
                              : "missing; expected one beside k");
  }
  return {.keys = rows("k", k, spec.head_dim), .values = v ? rows("v", *v, spec.value_dim) : device::TokenRows{}};
}

KernelSource append_source(const CacheTraits& traits, device::TokenTraits rope) {
  KernelSource source("cache_append", "ops/kv_cache/append_kernel.cuh");
  return rope_ops::add_rope_config(add_cache_config(source, traits), rope);
}

void launch_append(const Kernel& kernel, const device::AppendArguments& arguments, Device device, cuda::Stream stream) {
  const std::int64_t tokens = std::int64_t{arguments.batch.entries} * arguments.batch.rows;
  kernel.launch(warp_per_task(tokens * arguments.tokens.keys.heads, device, rope_ops::kRopeTableBytes), arguments,
                stream);
}

}  // namespace warploom::cache_ops
