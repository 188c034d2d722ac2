#pragma once

#include "support/buffer.hpp"

namespace warploom::test {

Array random_array(Random& random, DType dtype, const Dims& shape);
Array int_array(const std::vector<int>& values, Device device = cpu);
std::vector<std::uint8_t> bytes_of(const Array& array);

/// Where a cache's rows lie: in Warploom's own pages, or in pools as other libraries have them.
enum class Pools { own, slots_first, heads_first, channels_first };

/// A `paged_attention` call on seeded random data. Pages are shuffled, and every byte that holds no token is NaN.
struct PagedScenario {
  CacheSpec spec{.page_size = 16, .kv_heads = 2, .head_dim = 64};
  int group = 4;
  std::vector<int> lengths{100};  ///< With this call's tokens.
  std::vector<int> counts{};      ///< Queries for each sequence, which are packed. Empty means `queries` each.
  int queries = 1;
  bool padded = false;  ///< `counts` go in as `q_lengths`, and nothing is packed.
  bool append = true, biases = false, alibi = false, sinks = false, separate_tables = false;
  Pools pools = Pools::own;
  PagedAttentionOptions options{};  ///< Only those that are not tensors.
  unsigned seed = 0;
};

class PagedCall {
 public:
  explicit PagedCall(const PagedScenario& given);

  /// Runs on the GPU with `engine`, or eagerly if that is empty.
  void run(const std::string& engine = "", Stream stream = {});
  /// Compares the cache with the CPU's, and then the results with the CPU's over the GPU's cache.
  testing::AssertionResult matches_reference();

  /// Each device's copy is made on first use.
  const Array& on(Device device, const std::string& name);
  KVCache cache(Device device);
  PageTable table(Device device);
  PagedAttentionOptions options(Device device);
  /// Changes one entry before the call runs.
  void set(const std::string& name, std::int64_t index, int value);

  PagedScenario scenario;
  std::map<std::string, Array> arrays;  ///< On the CPU.

 private:
  KVCache cache_in(const Array& storage) const;
  void make_pages(Random& random);
  std::vector<double> gathered(const Array& storage);

  std::map<std::string, Array> device_arrays_;
};

testing::AssertionResult is_right(const PagedScenario& scenario, const std::string& engine = "");

}  // namespace warploom::test
