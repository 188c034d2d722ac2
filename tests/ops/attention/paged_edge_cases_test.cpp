#include <algorithm>
#include <cmath>

#include "ops/kv_cache/paged_scenario.hpp"

namespace warploom::test {
namespace {

/// How many values of each of the first axis's entries are NaN.
std::vector<std::int64_t> count_nans(const Array& out) {
  const std::vector<double> values = out.values();
  const std::int64_t each = out.element_count() / out.size(0);
  std::vector<std::int64_t> counts(out.size(0));
  for (std::int64_t i = 0; i < std::ssize(values); ++i) counts[i / each] += std::isnan(values[i]) ? 1 : 0;
  return counts;
}

struct Path {
  const char* name;
  CacheFormat format;
  int page_size, queries;
  const char* engine;
};

class PagedIndices : public testing::TestWithParam<Path> {
 protected:
  static PagedScenario scenario() {
    const Path& path = GetParam();
    return {.spec = {path.page_size, 2, 64, bf16, path.format},
            .group = 2,
            .lengths = {200, 200, 200},
            .queries = path.queries};
  }

  /// Sequence 1 alone is NaN, on both devices, and both flags are set.
  static void expect_middle_broken(PagedCall& call) {
    take_index_error(gpu());
    call.run(GetParam().engine);
    paged_attention(call.on(cpu, "out"), call.on(cpu, "q"), call.cache(cpu), call.table(cpu),
                    call.on(cpu, "kv_lengths"), call.options(cpu));
    for (const Device device : {cpu, gpu()}) {
      for (const char* name : {"out", "lse"}) {
        const Array& result = call.on(device, name);
        EXPECT_EQ(count_nans(result), (std::vector<std::int64_t>{0, result.element_count() / 3, 0})) << name;
      }
      EXPECT_TRUE(take_index_error(device));
    }
    EXPECT_EQ(bytes_of(call.on(gpu(), "storage")), bytes_of(call.on(cpu, "storage")));
  }
};
INSTANTIATE_TEST_SUITE_P(, PagedIndices,
                         testing::Values(Path{"decode", {}, 16, 1, ""},
                                         Path{"decode_int4", CacheFormat::int4, 16, 2, ""},
                                         Path{"prefill", {}, 16, 20, ""},
                                         Path{"prefill_int8", CacheFormat::int8, 16, 20, ""},
                                         Path{"small_pages", {}, 2, 20, ""}, Path{"portable", {}, 16, 20, "portable"}),
                         [](const auto& info) { return info.param.name; });

TEST_P(PagedIndices, ABadPageTurnsItsSequenceToNaN) {
  for (const int page : {-1, 1 << 20, INT32_MIN}) {
    PagedCall call(scenario());
    call.set("key_pages", call.arrays["key_pages"].size(1) + 3, page);
    expect_middle_broken(call);
  }
}

TEST_P(PagedIndices, ABadLengthTurnsItsSequenceToNaN) {
  for (const int length : {-1, 100000, INT32_MAX, GetParam().queries > 1 ? 1 : INT32_MIN}) {
    PagedCall call(scenario());
    call.set("kv_lengths", 1, length);
    expect_middle_broken(call);
  }
}

TEST_P(PagedIndices, PagesBehindTheWindowMayBeGone) {
  PagedScenario s = scenario();
  s.options.window.left = 50;
  PagedCall call(s);
  for (int page = 0; (page + 1) * s.spec.page_size <= 200 - s.queries - 50; ++page) call.set("key_pages", page, -1);
  take_index_error(gpu());
  call.run(GetParam().engine);
  EXPECT_TRUE(call.matches_reference());
  EXPECT_EQ(count_nans(call.on(gpu(), "out")), (std::vector<std::int64_t>{0, 0, 0}));
  EXPECT_FALSE(take_index_error(gpu()));
}

TEST(PagedEdges, DisorderedOffsetsWriteNothingToTheCache) {
  for (const int count : {3, 40}) {
    PagedCall call({.lengths = {50, 50}, .counts = {count, 2}});
    const auto before = bytes_of(call.arrays["storage"]);
    call.set("cu_seqlens_q", 1, 1000);
    call.run();
    EXPECT_TRUE(call.matches_reference());
    EXPECT_EQ(bytes_of(call.on(gpu(), "storage")), before);
    EXPECT_TRUE(take_index_error(gpu()) && take_index_error(cpu));
  }
}

TEST(PagedEdges, ANeighbourChangesNoBitUnderBatchInvariance) {
  PagedCall call({.spec = {16, 1, 64},
                  .lengths = {19802, 400, 50},
                  .counts = {1, 40, 1},
                  .append = false,
                  .options = {.batch_invariant = true}});
  const auto first_row = [&](int batch, int neighbour) {
    const Array offsets = int_array({0, 1, 1 + neighbour, 2 + neighbour}, gpu());
    const int tokens = batch == 1 ? 1 : neighbour + batch - 1;
    PagedAttentionOptions options{.cu_seqlens_q = offsets.slice(0, 0, batch + 1), .batch_invariant = true};
    const Array out(bf16, {tokens, 4, 64}, gpu()), lse(f32, {4, tokens}, gpu());
    options.lse = lse;
    paged_attention(out, call.on(gpu(), "q").slice(0, 0, tokens), call.cache(gpu()),
                    call.table(gpu()).keys.slice(0, 0, batch), call.on(gpu(), "kv_lengths").slice(0, 0, batch),
                    options);
    std::vector<double> row = out.values();
    row.resize(256);
    row.push_back(lse.values()[0]);
    return row;
  };
  const std::vector<double> alone = first_row(1, 0);
  for (const auto& [batch, neighbour] : {std::pair{2, 9}, {2, 10}, {3, 1}, {3, 40}})
    EXPECT_EQ(first_row(batch, neighbour), alone);
  call.run();
  EXPECT_TRUE(call.matches_reference());
}

TEST(PagedEdges, HighPagesActAsLowOnes) {
  if (simulated()) GTEST_SKIP() << "needs 4.3 GB on a real GPU";
  const CacheSpec spec{16, 8, 128};
  const Array storage(u8, {65540, spec.page_bytes()}, gpu());
  const KVCache cache(storage, spec);
  Random random(0);
  const auto fill = [&](int first_page, const Array& tokens, int queries) {
    const Array table = int_array({first_page, first_page + 1}, gpu()), out(bf16, {1, queries, 8, 128}, gpu());
    cache.append(tokens, tokens, table.unsqueeze(0), int_array({0}, gpu()));
    const Tensor last = tokens.slice(1, 32 - queries, 32);
    paged_attention(out, last, cache, table.unsqueeze(0), int_array({32}, gpu()), {.k = last, .v = last});
    return out.values();
  };
  const Array tokens = random_array(random, bf16, {1, 32, 8, 128}).to(gpu()),
              other = random_array(random, bf16, {1, 32, 8, 128}).to(gpu());
  for (const int queries : {1, 32}) EXPECT_EQ(fill(65536, tokens, queries), fill(0, tokens, queries));
  fill(65536, other, 1);
  const Array k(bf16, tokens.shape(), gpu()), v(bf16, tokens.shape(), gpu());
  cache.gather(k, v, int_array({0, 1}, gpu()).unsqueeze(0), int_array({32}, gpu()));
  EXPECT_EQ(k.values(), tokens.values());
}

TEST(PagedEdges, Fp8StaysAccurateOverALongContext) {
  const auto error = [](int length) {
    PagedCall call({.spec = {64, 1, 64, bf16, CacheFormat::fp8}, .lengths = {length}, .options = {.scale = 1e-3}});
    call.run();
    EXPECT_TRUE(call.matches_reference());
    return rows_match(call.on(gpu(), "out").values(), call.on(cpu, "out").values(), 64, 0x1p-7, 1e-6);
  };
  EXPECT_TRUE(error(4096));
  EXPECT_TRUE(error(65536));
}

TEST(PagedEdges, AVastTableStillRuns) {
  // Counting tiles for this capacity would overflow, so the schedule takes larger steps.
  PagedCall call({.spec = {16, 8, 64}, .group = 1, .lengths = std::vector(130, 16), .append = false});
  const Tensor& narrow = call.on(gpu(), "key_pages");
  const Tensor vast(narrow.data(), i32, {130, 1 << 25}, {narrow.stride(0), 0}, gpu());
  paged_attention(call.on(gpu(), "out"), call.on(gpu(), "q"), call.cache(gpu()), vast, call.on(gpu(), "kv_lengths"),
                  call.options(gpu()));
  EXPECT_TRUE(call.matches_reference());
}

TEST(PagedArguments, AreNamed) {
  const auto refused = [](const char* text, const std::function<void(PagedCall&)>& change) {
    PagedCall call({});
    change(call);
    return fails_with(text, [&] {
      paged_attention(call.on(cpu, "out"), call.on(cpu, "q"), call.cache(cpu), call.table(cpu),
                      call.on(cpu, "kv_lengths"), call.options(cpu));
    });
  };
  EXPECT_TRUE(refused("a multiple of 2 heads", [](PagedCall& c) { c.arrays["q"] = Array(bf16, {1, 1, 3, 64}); }));
  EXPECT_TRUE(refused("v is missing", [](PagedCall& c) { c.arrays.erase("v"); }));
  EXPECT_TRUE(refused("k is missing", [](PagedCall& c) { c.arrays.erase("k"); }));
  EXPECT_TRUE(refused("page_table is int64", [](PagedCall& c) { c.arrays["key_pages"] = Array(i64, {1, 8}); }));
  EXPECT_TRUE(refused("kv_lengths is int32 [2]", [](PagedCall& c) { c.arrays["kv_lengths"] = int_array({1, 1}); }));
  EXPECT_TRUE(refused("turns 66 channels", [](PagedCall& c) { c.scenario.options.rope = Rope{.channels = 66}; }));
  EXPECT_TRUE(refused("logn_length is 1", [](PagedCall& c) { c.scenario.options.logn_length = 1; }));
}

}  // namespace
}  // namespace warploom::test
