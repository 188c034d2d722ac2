// Where a cache's rows lie in its memory.
#include <algorithm>

#include "core/arithmetic.hpp"
#include "ops/kv_cache/cache_call.hpp"

namespace warploom {
namespace {

constexpr int kMaxPageSize = 1 << 20, kMaxHeads = 1 << 16;

CacheSpec checked(CacheSpec spec) {
  const Checker check("KVCache", cpu);
  if (spec.value_dim == 0) spec.value_dim = spec.head_dim;
  const auto within = [&](const char* name, std::int64_t value, std::int64_t limit) {
    if (value < 1 || value > limit) check.refuse("{} is {}; expected 1 to {}", name, value, limit);
  };
  within("page_size", spec.page_size, kMaxPageSize);
  within("kv_heads", spec.kv_heads, kMaxHeads);
  within("head_dim", spec.head_dim, rope_ops::kMaxChannels);
  within("value_dim", spec.value_dim, spec.values_in_keys ? spec.head_dim : rope_ops::kMaxChannels);
  if (!is_floating(spec.dtype)) check.refuse("dtype is {}; expected a floating type", name_of(spec.dtype));
  if (spec.format == CacheFormat::plain) return spec;
  if (size_of(spec.dtype) != 2)
    check.refuse("dtype is {}; expected float16 or bfloat16 for a quantised cache", name_of(spec.dtype));
  if (spec.head_dim % 64 != 0 || spec.value_dim % 64 != 0) {
    check.refuse("the head sizes are {} and {}; expected multiples of 64 for a quantised cache", spec.head_dim,
                 spec.value_dim);
  }
  return spec;
}

/// A page holds each head in turn: its keys, its values, and then the parameters of each. One head of one page is
/// therefore a single run of memory.
struct HeadLayout {
  explicit HeadLayout(const CacheSpec& spec) {
    const bool quantised = spec.format != CacheFormat::plain;
    const int bits = quantised ? device::code_bits(static_cast<int>(spec.format)) : 8 * size_of(spec.dtype);
    const std::int64_t parameter_bytes = quantised ? 4 * spec.page_size : 0, value_copies = spec.values_in_keys ? 0 : 1;
    key_row = spec.head_dim * bits / 8;
    value_row = spec.value_dim * bits / 8;
    values = value_copies * key_row * spec.page_size;
    key_parameters = (key_row + value_copies * value_row) * spec.page_size;
    value_parameters = key_parameters + value_copies * parameter_bytes;
    bytes = round_up(value_parameters + parameter_bytes, 16);
  }

  std::int64_t key_row, value_row, values, key_parameters, value_parameters, bytes;
};

}  // namespace

std::int64_t CacheSpec::page_bytes() const { return HeadLayout(checked(*this)).bytes * kv_heads; }

KVCache::KVCache(const Tensor& storage, const CacheSpec& spec) : spec_(checked(spec)) {
  const Checker check("KVCache", storage.device(), true);
  const HeadLayout head(spec_);
  const std::int64_t pages = storage.rank() > 0 ? storage.size(0) : 0;
  check.output("storage", storage, u8, {pages, head.bytes * spec_.kv_heads});
  if (!has_aligned_rows(storage, 16) || pages > INT32_MAX)
    check.expected("storage", storage, "under 2^31 contiguous pages that start at multiples of 16 bytes");

  const auto pool = [&](std::int64_t start, std::int64_t row_bytes, std::int64_t row_stride, std::int64_t parameters) {
    auto* first = static_cast<std::byte*>(storage.data());
    const int size = size_of(spec_.dtype);
    Pool made{{first + start,
               spec_.dtype,
               {pages, spec_.page_size, spec_.kv_heads, row_bytes / size},
               {storage.stride(0) / size, row_stride / size, head.bytes / size, 1},
               storage.device()}};
    if (spec_.format != CacheFormat::plain) {
      made.parameters = {first + parameters,
                         i32,
                         {pages, spec_.page_size, spec_.kv_heads},
                         {storage.stride(0) / 4, 1, head.bytes / 4},
                         storage.device()};
    }
    return made;
  };
  keys_ = pool(0, head.key_row, head.key_row, head.key_parameters);
  values_ =
      pool(head.values, head.value_row, spec_.values_in_keys ? head.key_row : head.value_row, head.value_parameters);
}

KVCache::KVCache(const Tensor& keys, const Tensor& values) : keys_{keys}, values_{values} {
  const Checker check("KVCache", keys.device(), true);
  for (const Checker::Named& pool : {Checker::Named{"the key pool", &keys}, {"the value pool", &values}}) {
    const Tensor& tensor = *pool.tensor;
    if (tensor.rank() != 4 || *std::max_element(tensor.shape().begin(), tensor.shape().end()) > INT32_MAX) {
      check.expected(pool.name, tensor, "[page, slot, head, channel], each under 2^31");
    }
    check.output(pool.name, tensor, keys.dtype(), {tensor.size(0), keys.size(1), keys.size(2), tensor.size(3)});
  }
  const auto size = [](const Tensor& tensor, int axis) { return static_cast<int>(tensor.size(axis)); };
  const bool same_memory = keys.data() == values.data() && keys.strides() == values.strides() && keys.data() != nullptr;
  if (values.size(3) == 0) check.expected("the value pool", values, "at least one channel");
  spec_ = checked(
      {size(keys, 1), size(keys, 2), size(keys, 3), keys.dtype(), CacheFormat::plain, size(values, 3), same_memory});
}

}  // namespace warploom
