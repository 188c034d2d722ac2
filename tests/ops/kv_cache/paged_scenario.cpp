#include "ops/kv_cache/paged_scenario.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "core/arithmetic.hpp"

namespace warploom::test {
namespace {

Array poisoned(DType dtype, const Dims& shape) {
  Array array(dtype, shape);
  std::memset(array.data(), 0xff, array.element_count() * size_of(dtype));
  return array;
}

}  // namespace

Array random_array(Random& random, DType dtype, const Dims& shape) {
  std::vector<double> values(Tensor(nullptr, dtype, shape).element_count());
  for (double& value : values) value = random.normal();
  return {dtype, shape, values};
}

Array int_array(const std::vector<int>& values, Device device) {
  return {i32, {std::ssize(values)}, std::vector<double>(values.begin(), values.end()), device};
}

std::vector<std::uint8_t> bytes_of(const Array& array) {
  const Array host = array.to(cpu);
  const auto* first = static_cast<const std::uint8_t*>(host.data());
  return {first, first + host.element_count() * size_of(host.dtype())};
}

PagedCall::PagedCall(const PagedScenario& given) : scenario(given) {
  PagedScenario& s = scenario;
  CacheSpec& spec = s.spec;
  if (spec.value_dim == 0) spec.value_dim = spec.head_dim;
  Random random(s.seed);
  const int batch = static_cast<int>(s.lengths.size()), heads = s.group * spec.kv_heads;
  const bool packed = !s.counts.empty() && !s.padded;
  std::vector<int> offsets(s.counts.size() + 1);
  std::partial_sum(s.counts.begin(), s.counts.end(), offsets.begin() + 1);
  const int tokens = offsets.back() + 2;  // Two belong to no sequence.
  const auto shape = [&](int head_count, int channels) {
    return packed ? Dims{tokens, head_count, channels} : Dims{batch, s.queries, head_count, channels};
  };
  const auto add = [&](bool wanted, const char* name, DType type, const Dims& sizes) {
    if (wanted) arrays[name] = random_array(random, type, sizes);
  };
  add(true, "q", spec.dtype, shape(heads, spec.head_dim));
  add(s.append, "k", spec.dtype, shape(spec.kv_heads, spec.head_dim));
  add(s.append && !spec.values_in_keys, "v", spec.dtype, shape(spec.kv_heads, spec.value_dim));
  add(s.biases, "q_bias", spec.dtype, {heads, spec.head_dim});
  add(s.biases && s.append, "k_bias", spec.dtype, {spec.kv_heads, spec.head_dim});
  add(s.biases && arrays.contains("v"), "v_bias", spec.dtype, {spec.kv_heads, spec.value_dim});
  add(s.sinks, "sinks", f32, {heads});
  if (s.alibi) {
    std::vector<double> slopes(heads);
    for (double& slope : slopes) slope = std::exp2(-random.between(3, 8));
    arrays["alibi_slopes"] = Array(f32, {heads}, slopes);
  }
  arrays["out"] = poisoned(spec.dtype, shape(heads, spec.value_dim));
  arrays["lse"] = poisoned(f32, packed ? Dims{heads, tokens} : Dims{batch, heads, s.queries});
  arrays["kv_lengths"] = int_array(s.lengths);
  if (!s.counts.empty()) arrays[packed ? "cu_seqlens_q" : "q_lengths"] = int_array(packed ? offsets : s.counts);
  make_pages(random);

  for (int entry = 0; entry < batch; ++entry) {
    const int old = std::max(s.lengths[entry] - (!s.append ? 0 : s.counts.empty() ? s.queries : s.counts[entry]), 0);
    const Array k = random_array(random, spec.dtype, {1, old, spec.kv_heads, spec.head_dim});
    const Array v = random_array(random, spec.dtype, {1, old, spec.kv_heads, spec.value_dim});
    const PageTable all = table(cpu);
    cache(cpu).append(k, spec.values_in_keys ? std::nullopt : std::optional<Tensor>(v),
                      {all.keys.slice(0, entry, entry + 1), all.values.slice(0, entry, entry + 1)}, int_array({0}));
  }
}

void PagedCall::make_pages(Random& random) {
  const PagedScenario& s = scenario;
  int pages = 1;
  for (const int length : s.lengths) pages += divide_up(length, s.spec.page_size);
  const int width = divide_up(*std::ranges::max_element(s.lengths), s.spec.page_size) + 1;
  for (const char* name : {"key_pages", "value_pages"}) {
    std::vector<double> order(pages), entries(s.lengths.size() * width, 1 << 30);
    std::iota(order.begin(), order.end(), 0);
    for (int i = pages - 1; i > 0; --i) std::swap(order[i], order[random.between(0, i)]);
    for (std::size_t entry = 0, taken = 0; entry < s.lengths.size(); ++entry) {
      for (int i = 0; i * s.spec.page_size < s.lengths[entry]; ++i) entries[entry * width + i] = order[taken++];
    }
    arrays[name] = Array(i32, {std::ssize(s.lengths), width}, entries);
  }
  arrays["storage"] = poisoned(u8, {pages, s.spec.page_bytes()});
}

const Array& PagedCall::on(Device device, const std::string& name) {
  if (!device.is_gpu()) return arrays.at(name);
  if (!device_arrays_.contains(name)) device_arrays_[name] = arrays.at(name).to(device);
  return device_arrays_[name];
}

void PagedCall::set(const std::string& name, std::int64_t index, int value) {
  static_cast<int*>(arrays.at(name).data())[index] = value;
}

KVCache PagedCall::cache_in(const Array& storage) const {
  const CacheSpec& spec = scenario.spec;
  if (scenario.pools == Pools::own) return {storage, spec};
  const std::int64_t pages = storage.size(0), slots = spec.page_size, heads = spec.kv_heads;
  const auto pool = [&](std::int64_t start, std::int64_t channels) {
    const auto shaped = [&](const Dims& shape) {
      return Tensor(static_cast<std::byte*>(storage.data()) + start * size_of(spec.dtype), spec.dtype, shape,
                    storage.device());
    };
    if (scenario.pools == Pools::slots_first) return shaped({pages, slots, heads, channels});
    if (scenario.pools == Pools::heads_first) return shaped({pages, heads, slots, channels}).transpose(1, 2);
    return shaped({pages, channels, heads, slots}).transpose(1, 3);
  };
  const Tensor keys = pool(0, spec.head_dim);
  return {keys, spec.values_in_keys ? keys.slice(3, 0, spec.value_dim) : pool(keys.element_count(), spec.value_dim)};
}

KVCache PagedCall::cache(Device device) { return cache_in(on(device, "storage")); }

PageTable PagedCall::table(Device device) {
  return {on(device, "key_pages"), on(device, scenario.separate_tables ? "value_pages" : "key_pages")};
}

PagedAttentionOptions PagedCall::options(Device device) {
  PagedAttentionOptions all = scenario.options;
  const auto take = [&](const char* name, std::optional<Tensor>& option) {
    if (arrays.contains(name)) option = on(device, name);
  };
  for (const auto& [name, option] :
       std::map<const char*, std::optional<Tensor>*>{{"k", &all.k},
                                                     {"v", &all.v},
                                                     {"q_lengths", &all.q_lengths},
                                                     {"cu_seqlens_q", &all.cu_seqlens_q},
                                                     {"q_bias", &all.q_bias},
                                                     {"k_bias", &all.k_bias},
                                                     {"v_bias", &all.v_bias},
                                                     {"read_only_lengths", &all.read_only_lengths},
                                                     {"alibi_slopes", &all.alibi_slopes},
                                                     {"sinks", &all.sinks},
                                                     {"lse", &all.lse}}) {
    take(name, *option);
  }
  if (all.rope) take("positions", all.rope->positions);
  return all;
}

void PagedCall::run(const std::string& engine, Stream stream) {
  const Tensor out = on(gpu(), "out"), q = on(gpu(), "q"), lengths = on(gpu(), "kv_lengths");
  if (engine.empty()) return paged_attention(out, q, cache(gpu()), table(gpu()), lengths, options(gpu()), stream);
  const PagedAttentionPlan plan(out, q, cache(gpu()), table(gpu()), lengths, options(gpu()),
                                PlanOptions::parse(engine));
  const Array workspace = poisoned(u8, {static_cast<std::int64_t>(plan.workspace_size())}).to(gpu());
  plan.run(out, q, cache(gpu()), table(gpu()), lengths, options(gpu()), {workspace.data(), plan.workspace_size()},
           stream);
  synchronize(gpu(), stream);
}

/// Every slot of every page, so that a stray write shows.
std::vector<double> PagedCall::gathered(const Array& storage) {
  const CacheSpec& spec = scenario.spec;
  std::vector<int> pages(storage.size(0));
  std::iota(pages.begin(), pages.end(), 0);
  const int slots = static_cast<int>(pages.size()) * spec.page_size;
  const Array k(spec.dtype, {1, slots, spec.kv_heads, spec.head_dim}),
      v(spec.dtype, {1, slots, spec.kv_heads, spec.value_dim}), all = int_array(pages);
  cache_in(storage).gather(k, v, all.unsqueeze(0), int_array({slots}));
  std::vector<double> both = k.values();
  std::ranges::copy(v.values(), std::back_inserter(both));
  return both;
}

testing::AssertionResult PagedCall::matches_reference() {
  const CacheSpec& spec = scenario.spec;
  const double tolerance = spec.dtype == bf16 ? 0x1p-7 : spec.dtype == f16 ? 0x1p-10 : 1e-5;
  const Array written = on(gpu(), "storage").to(cpu), &out = on(cpu, "out");
  PagedAttentionOptions all = options(cpu);
  paged_attention(out, on(cpu, "q"), cache(cpu), table(cpu), on(cpu, "kv_lengths"), all);
  if (!all.rope && bytes_of(written) != bytes_of(on(cpu, "storage")))
    return testing::AssertionFailure() << "the caches' bytes differ";
  if (all.rope) {
    // The CPU rotates in double, so a value on the edge between two codes may take either.
    const double step = spec.format == CacheFormat::plain ? tolerance : spec.format == CacheFormat::int8 ? 0.02 : 0.12;
    auto result =
        rows_match(gathered(written), gathered(on(cpu, "storage")), std::gcd(spec.head_dim, spec.value_dim), step, 0.5);
    if (!result) return result << " (in the cache)";
    all.k = all.v = all.k_bias = all.v_bias = all.read_only_lengths = std::nullopt;
    paged_attention(out, on(cpu, "q"), cache_in(written), table(cpu), on(cpu, "kv_lengths"), all);
  }
  auto result = rows_match(on(gpu(), "out").values(), out.values(), spec.value_dim, tolerance, 0.5);
  if (!result) return result << " (in out)";
  // Where queries are rounded after their steps, one of them may round the other way, which moves the scores.
  const bool rounded = all.rope || all.logn_length != 0 || spec.format == CacheFormat::int4;
  return rows_match(on(gpu(), "lse").values(), on(cpu, "lse").values(), 1, rounded ? tolerance : 2e-4, 1)
         << " (in lse)";
}

testing::AssertionResult is_right(const PagedScenario& scenario, const std::string& engine) {
  PagedCall call(scenario);
  call.run(engine);
  const CacheSpec& spec = call.scenario.spec;
  return call.matches_reference() << fmt::format(" with '{}', q {}, format {}, pages of {}, seed {}", engine,
                                                 to_string(call.on(cpu, "q")), static_cast<int>(spec.format),
                                                 spec.page_size, scenario.seed);
}

}  // namespace warploom::test
