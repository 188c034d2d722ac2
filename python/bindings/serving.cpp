#include "serving.hpp"

#include <nanobind/stl/array.h>

#include "bindings.hpp"

namespace warploom::python {
namespace {

using Layout = std::array<int, 7>;

CacheSpec spec_of(const Layout& layout) {
  const auto& [page_size, kv_heads, head_dim, dtype, format, value_dim, values_in_keys] = layout;
  return {page_size, kv_heads,           head_dim, static_cast<DType>(dtype), static_cast<CacheFormat>(format),
          value_dim, values_in_keys != 0};
}

/// Checks a new cache's arguments, and gives its layout and the bytes of a page.
nb::tuple cache_layout(int page_size, int kv_heads, int head_dim, std::string_view dtype,
                       const std::optional<std::string_view>& format, int value_dim, bool values_in_keys) {
  const int type = place_among("KVCache", "dtype", dtype, {name_of(f16), name_of(bf16), name_of(f32), name_of(f64)});
  const int code = format ? 1 + place_among("KVCache", "format", *format, {"fp8", "int8", "int4"}) : 0;
  const Layout layout{
      page_size, kv_heads, head_dim, static_cast<int>(f16) + type, code, value_dim, values_in_keys ? 1 : 0};
  return nb::make_tuple(layout, spec_of(layout).page_bytes());
}

nb::object run_append(const nb::tuple& arguments, bool dispatched) {
  Call call("KVCache.append", arguments, dispatched, "k");
  const auto v = call.optional_tensor("v");
  const CacheArgument cache(call);
  const PageTable table = read_page_table(call);
  const Tensor starts = call.tensor("starts");
  const auto offsets = call.optional_tensor("cu_seqlens");
  return call.run([&] { cache.view(true).append(call.first(), v, table, starts, offsets, call.stream()); });
}

nb::object run_write(const nb::tuple& arguments, bool dispatched) {
  Call call("KVCache.write", arguments, dispatched, "k");
  const auto v = call.optional_tensor("v");
  const CacheArgument cache(call);
  const Tensor slots = call.tensor("slots");
  return call.run([&] { cache.view(true).write(call.first(), v, slots, call.stream()); });
}

nb::object run_gather(const nb::tuple& arguments, bool dispatched) {
  Call call("KVCache.gather", arguments, dispatched, "the cache");
  const CacheArgument cache(call, call.first());
  const PageTable table = read_page_table(call);
  const Tensor lengths = call.tensor("lengths");
  const auto positions = call.optional<std::int64_t>("max_length");
  if (call.needs_dispatcher()) return nb::none();
  const KVCache view = cache.view(false);
  const CacheSpec& spec = view.spec();
  if (table.keys.rank() != 2)
    reject("KVCache.gather: page_table is {}; expected [batch, pages]", to_string(table.keys));
  if (positions.value_or(0) < 0) reject("KVCache.gather: max_length is {}; expected zero or more", *positions);
  const auto result = [&](int channels) {
    return call.result(
        {table.keys.size(0), positions.value_or(table.keys.size(1) * spec.page_size), spec.kv_heads, channels},
        spec.dtype, false);
  };
  const Tensor k = result(spec.head_dim), v = result(spec.value_dim);
  return call.run([&] { view.gather(k, v, table, lengths, call.stream()); });
}

nb::object run_copy(const nb::tuple& arguments, bool dispatched) {
  Call call("KVCache.copy_pages", arguments, dispatched, "the cache");
  const CacheArgument cache(call, call.first());
  const Tensor from = call.tensor("sources"), to = call.tensor("targets");
  return call.run([&] { cache.view(true).copy_pages(from, to, call.stream()); });
}

nb::object run_rope(const nb::tuple& arguments, bool dispatched) {
  Call call("apply_rope", arguments, dispatched, "x");
  const Rope rope = read_rope(call).value_or(Rope{});
  const RopeOptions options{call.optional_tensor("starts"), call.optional_tensor("cu_seqlens"), call.flag("backward")};
  if (call.needs_dispatcher()) return nb::none();
  const Tensor out = call.result(call.first().shape(), call.first().dtype());
  return call.run([&] { apply_rope(out, call.first(), rope, options, call.stream()); });
}

}  // namespace

CacheArgument::CacheArgument(Call& call, const Tensor& first)
    : call_(call),
      first_(first),
      read_only_(call.last_was_read_only()),
      values_(call.optional_tensor("the value pool")),
      spec_(spec_of(call.optional<Layout>("the cache's layout").value_or(Layout{}))) {
  read_only_ |= call.last_was_read_only();
}

KVCache CacheArgument::view(bool writes) const {
  if (writes && read_only_)
    reject("{}: the cache is a read-only array; expected one that may be written", call_.operation());
  return values_ ? KVCache(first_, *values_) : KVCache(first_, spec_);
}

PageTable read_page_table(Call& call) {
  const Tensor keys = call.tensor("page_table");
  return {keys, call.optional_tensor("the values' page table").value_or(keys)};
}

std::optional<Rope> read_rope(Call& call) {
  const auto numbers = call.optional<std::array<double, 17>>("rope");
  const auto positions = call.optional_tensor("positions"), bases = call.optional_tensor("rope_bases");
  if (!numbers) {
    if (positions || bases) reject("{}: positions or rope_bases is given; expected a rope to use it", call.operation());
    return std::nullopt;
  }
  auto real = [next = numbers->begin()]() mutable { return *next++; };
  const auto whole = [&] { return static_cast<int>(std::clamp<double>(real(), INT32_MIN, INT32_MAX)); };
  return Rope{.base = real(),
              .channels = whole(),
              .first_channel = whole(),
              .interleaved = whole() != 0,
              .scaling = static_cast<RopeScaling>(whole()),
              .factor = real(),
              .original_length = real(),
              .beta_fast = real(),
              .beta_slow = real(),
              .truncate = whole() != 0,
              .attention_factor = real(),
              .low_freq_factor = real(),
              .high_freq_factor = real(),
              .sections = {whole(), whole(), whole()},
              .sections_interleaved = whole() != 0,
              .positions = positions,
              .bases = bases};
}

void bind_serving(nb::module_& module) {
  module.def("cache_layout", cache_layout, nb::arg("page_size"), nb::arg("kv_heads"), nb::arg("head_dim"),
             nb::arg("dtype"), nb::arg("format").none(), nb::arg("value_dim"), nb::arg("values_in_keys"));
  module.def("cache_append", run_append);
  module.def("cache_write", run_write);
  module.def("cache_gather", run_gather);
  module.def("cache_copy", run_copy);
  module.def("apply_rope", run_rope);
}

}  // namespace warploom::python
