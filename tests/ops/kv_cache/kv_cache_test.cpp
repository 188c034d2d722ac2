#include <algorithm>
#include <cmath>

#include "ops/kv_cache/paged_scenario.hpp"

namespace warploom::test {
namespace {

/// Eight pages of four tokens, with two heads of 128 channels, on one device.
struct SmallCache {
  SmallCache(Device device, DType dtype, CacheFormat format)
      : device(device),
        spec{4, 2, 128, dtype, format},
        storage(u8, {8, spec.page_bytes()}, std::vector<double>(8 * spec.page_bytes(), 255), device),
        cache(storage, spec) {}

  Array ints(const Dims& shape, const std::vector<double>& values, DType type = i32) const {
    return {type, shape, values, device};
  }

  /// The keys of pages 0 to 7, in order.
  std::vector<double> keys() const {
    const Array k(spec.dtype, {1, 32, 2, 128}, device), v(spec.dtype, k.shape(), device);
    cache.gather(k, v, ints({1, 8}, {0, 1, 2, 3, 4, 5, 6, 7}), ints({1}, {32}));
    return k.values();
  }

  Device device;
  CacheSpec spec;
  Array storage;
  KVCache cache;
};

std::vector<double> token(const std::vector<double>& values, int index) {
  return {values.begin() + 256 * index, values.begin() + 256 * (index + 1)};
}

class Cache : public testing::TestWithParam<std::tuple<DType, CacheFormat>> {
 protected:
  static SmallCache on(Device device) { return {device, std::get<0>(GetParam()), std::get<1>(GetParam())}; }
  /// Relative to the row, for normal values.
  static double precision() {
    return std::array{0.0, 0.04, 0.011, 0.125}.at(static_cast<std::size_t>(std::get<1>(GetParam())));
  }

  Random random{0};
  Array tokens = random_array(random, std::get<0>(GetParam()), {7, 2, 128});
};
INSTANTIATE_TEST_SUITE_P(, Cache,
                         testing::Combine(testing::Values(bf16, f16),
                                          testing::Values(CacheFormat::plain, CacheFormat::fp8, CacheFormat::int8,
                                                          CacheFormat::int4)));

TEST_P(Cache, AppendsRaggedBatchesWithTheSameBytesEverywhere) {
  const SmallCache host = on(cpu), card = on(gpu());
  for (const SmallCache* c : {&host, &card}) {
    const Array k = tokens.to(c->device);
    c->cache.append(k, k, c->ints({3, 2}, {5, 2, 0, 0, 7, 1}), c->ints({3}, {3, 8, 0}), c->ints({4}, {0, 2, 2, 7}));
  }
  EXPECT_EQ(bytes_of(card.storage), bytes_of(host.storage));
  const std::vector<double> keys = card.keys();
  EXPECT_TRUE(rows_match(keys, host.keys(), 128, 0, 1));
  int index = 0;
  for (const int slot : {23, 8, 28, 29, 30, 31, 4})
    EXPECT_TRUE(rows_match(token(keys, slot), token(tokens.values(), index++), 128, precision(), 1));
  EXPECT_EQ(std::ranges::count_if(keys, [](double x) { return !std::isnan(x); }), tokens.element_count());
}

TEST_P(Cache, WritesBySlotAndCopiesPages) {
  for (const Device device : {cpu, gpu()}) {
    const SmallCache c = on(device);
    const Array k = tokens.to(device);
    take_index_error(device);
    c.cache.write(k, k, c.ints({7}, {9, -1, 10, 0, -1, -1, -1}, i64));
    c.cache.copy_pages(c.ints({2}, {2, 2}), c.ints({2}, {6, 4}, i64));
    const std::vector<double> keys = c.keys();
    EXPECT_FALSE(take_index_error(device));
    for (const int slot : {9, 17, 25})
      EXPECT_TRUE(rows_match(token(keys, slot), token(tokens.values(), 0), 128, precision(), 1));
    EXPECT_EQ(std::ranges::count_if(keys, [](double x) { return !std::isnan(x); }), 7 * 256);
  }
}

TEST_P(Cache, BadIndicesDropTheWrite) {
  for (const Device device : {cpu, gpu()}) {
    const SmallCache c = on(device);
    const Array k = tokens.to(device);
    const auto dropped = [&] { return bytes_of(c.storage) == bytes_of(on(cpu).storage) && take_index_error(device); };
    c.cache.write(k, k, c.ints({7}, {32, -2, 0x1p40, -1, -1, -1, -1}, i64));
    EXPECT_TRUE(dropped());
    c.cache.append(k.unsqueeze(0), k.unsqueeze(0), c.ints({1, 2}, {0, 1}), c.ints({1}, {2}));
    EXPECT_TRUE(dropped());
    c.cache.append(k.unsqueeze(0), k.unsqueeze(0), c.ints({1, 2}, {8, -1}), c.ints({1}, {0}));
    EXPECT_TRUE(dropped());
    c.cache.copy_pages(c.ints({2}, {0, 8}), c.ints({2}, {-1, 0}));
    EXPECT_TRUE(dropped());
  }
}

TEST_P(Cache, KeepsConstantRowsAndAnyMagnitude) {
  const SmallCache c = on(gpu());
  const bool wide = c.spec.dtype == bf16;
  const std::array sizes{1.5, 0.0, -40.0, wide ? 1e15 : 4e3, wide ? 1e-12 : 1e-2, 1.0, 1.0};
  std::vector<double> values = tokens.values();
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = (i < 3 * 256 ? 1 : values[i]) * sizes[i / 256];
  values[5 * 256 + 9] = NAN;
  const Array k(c.spec.dtype, tokens.shape(), values, gpu());
  c.cache.write(k, k, c.ints({7}, {0, 1, 2, 3, 4, 5, 6}));
  const std::vector<double> keys = c.keys();
  for (int i = 0; i < 5; ++i)
    EXPECT_TRUE(rows_match(token(keys, i), token(k.values(), i), 128, i < 3 ? 0 : precision(), 1e-30)) << i;
  EXPECT_TRUE(std::isnan(keys[5 * 256 + 9]));
}

TEST(CacheSpec, FourBitsTakeAtMostFourAndAHalf) {
  EXPECT_EQ((CacheSpec{64, 1, 64, bf16, CacheFormat::int4}.page_bytes()), 64 * 2 * 64 * 9 / 16);
  EXPECT_EQ((CacheSpec{64, 8, 128, bf16, CacheFormat::int4}.page_bytes()), 8 * 8704);
  EXPECT_TRUE(fails_with("multiples of 64", [] { CacheSpec{64, 1, 80, bf16, CacheFormat::int8}.page_bytes(); }));
  EXPECT_TRUE(fails_with("page_size is 0", [] { CacheSpec{0}.page_bytes(); }));
  EXPECT_TRUE(fails_with("storage is uint8 [2, 5]", [] { KVCache(Array(u8, {2, 5}), CacheSpec{}); }));
}

}  // namespace
}  // namespace warploom::test
