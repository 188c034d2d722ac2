// Each operation across ranks against the same one on a single device.
#include "dist/nccl_api.hpp"
#include "dist/thread_ranks.hpp"
#include "support/buffer.hpp"

#if __has_include(<nccl.h>)
#include <nccl.h>
#endif

namespace warploom::test {
namespace {

struct World {
  int size;
  bool on_gpu;
};

class Ranks : public testing::TestWithParam<World> {
 protected:
  Array noise(const Dims& shape, double scale = 1, double mean = 0) {
    std::vector<double> values(Tensor(nullptr, dtype, shape).element_count());
    for (double& value : values) value = mean + scale * random.normal();
    return {dtype, shape, values, device};
  }
  Array room(const Dims& shape) const { return {dtype, shape, device}; }
  Array statistics(const Dims& shape) const { return {f32, shape, device}; }

  Tensor share(const Tensor& x, int axis, int index) const {
    return x.slice(axis, x.size(axis) / count * index, x.size(axis) / count * (index + 1));
  }

  void expect_close(const Array& got, const Array& want) const {
    EXPECT_TRUE(rows_match(got.values(), want.values(), got.size(-1), dtype == f32 ? 1e-5 : 1.5e-2, 1));
  }

  std::vector<std::string> run(const std::function<void(const Communicator&, int)>& work) const {
    return on_ranks(count, device, [&](const Communicator& ranks) { work(ranks, ranks.rank()); });
  }

  const int count = GetParam().size;
  const std::int64_t n = count;
  const Device device = GetParam().on_gpu ? gpu() : cpu;
  const DType dtype = device.is_gpu() ? bf16 : f32;
  Random random{1};
};
INSTANTIATE_TEST_SUITE_P(, Ranks, testing::Values(World{1}, World{2}, World{3}, World{7}, World{16}, World{3, true}),
                         [](const auto& own) {
                           return std::to_string(own.param.size) + (own.param.on_gpu ? "OnGpu" : "");
                         });

TEST_P(Ranks, ColumnParallelLayer) {
  const Array x = noise({5 * n, 16}), weight = noise({8 * n, 16}, 0.25), bias = noise({8 * n}),
              grad = noise({5 * n, 8 * n});
  const Array out = room(grad.shape()), of_x = room(x.shape()), of_weight = room(weight.shape());
  const auto logs = run([&](const Communicator& ranks, int rank) {
    all_gather_linear(ranks, share(out, 1, rank), share(x, 0, rank), share(weight, 0, rank),
                      {.bias = share(bias, 0, rank), .activation = Activation::silu});
    all_gather_linear_backward(ranks, {share(of_x, 0, rank), share(of_weight, 0, rank)}, share(grad, 1, rank),
                               share(x, 0, rank), share(weight, 0, rank));
  });
  EXPECT_EQ(logs[0].size(), 2 * (count - 1 + 2));
  const Array want = room(out.shape()), want_x = room(x.shape()), want_weight = room(weight.shape());
  linear(want, x, weight, {.bias = bias, .activation = Activation::silu});
  matmul(want_x, grad, weight);
  matmul(want_weight, grad.transpose(0, 1), x);
  expect_close(out, want), expect_close(of_x, want_x), expect_close(of_weight, want_weight);
}

TEST_P(Ranks, RowParallelLayer) {
  const Array x = noise({5 * n, 16 * n}), weight = noise({8, 16 * n}, 0.25), bias = noise({8}),
              grad = noise({5 * n, 8});
  const Array out = room(grad.shape()), coded = room(grad.shape()), of_x = room(x.shape()),
              of_weight = room(weight.shape());
  run([&](const Communicator& ranks, int rank) {
    for (const Array& own : {out, coded}) {
      linear_reduce_scatter(
          ranks, share(own, 0, rank), share(x, 1, rank), share(weight, 1, rank),
          {.bias = bias, .residual = share(grad, 0, rank), .fp8_payload = own.data() == coded.data()});
    }
    linear_reduce_scatter_backward(ranks, {share(of_x, 1, rank), share(of_weight, 1, rank)}, share(grad, 0, rank),
                                   share(x, 1, rank), share(weight, 1, rank));
  });
  const Array want = room(out.shape()), want_x = room(x.shape()), want_weight = room(weight.shape());
  linear(want, x, weight, {.bias = bias, .residual = grad});
  matmul(want_x, grad, weight);
  matmul(want_weight, grad.transpose(0, 1), x);
  expect_close(out, want), expect_close(of_x, want_x), expect_close(of_weight, want_weight);
  EXPECT_TRUE(rows_match(coded.values(), want.values(), want.element_count(), 0x1p-4, 1));
}

TEST_P(Ranks, AllReduceStartsEachChunkBeforeItWaits) {
  const Array x = noise({300, 16 * n}), weight = noise({8, 16 * n}, 0.25), bias = noise({8}), want = room({300, 8});
  linear(want, x, weight, {.bias = bias});
  const auto logs = run([&](const Communicator& ranks, int rank) {
    const Array out = room(want.shape());
    linear_all_reduce(ranks, out, share(x, 1, rank), share(weight, 1, rank), {.bias = bias});
    expect_close(out, want);
  });
  EXPECT_EQ(logs[0], "<<<>>>");
}

TEST_P(Ranks, KeysThatAreDealtOutByToken) {
  // The last rank has no key.
  const std::int64_t length = std::max<std::int64_t>(n - 1, 1);
  const Array q = noise({2, 1, 4, 16}), k = noise({2, length, 2, 16}), v = noise(k.shape()), want = room(q.shape());
  attention(want, q, k, v);
  std::vector<std::vector<double>> results(count);
  run([&](const Communicator& ranks, int rank) {
    const Array out = room(q.shape()), lse = statistics({2, 4, 1});
    const std::int64_t end = std::min<std::int64_t>(rank + 1, length);
    attention(out, q, k.slice(1, rank, end), v.slice(1, rank, end), {.lse = lse});
    merge_attention(ranks, {out, lse}, {out, lse});
    expect_close(out, want);
    results[rank] = out.values();
  });
  EXPECT_EQ(std::ranges::count(results, results[0]), count);
}

TEST_P(Ranks, RingAttentionAndItsGradients) {
  constexpr std::int64_t kRun = 3;
  const Array q = noise({2, 2 * kRun * n, 2, 16}), k = noise({2, q.size(1), 1, 16}), v = noise(k.shape()),
              grad = noise(q.shape());
  // The whole sequence lies in the order in which the ranks hold it, and a mask knows the true one.
  const auto position = [&](std::int64_t i) {
    const std::int64_t run = i / kRun;
    return (run % 2 == 0 ? run / 2 : 2 * n - 1 - run / 2) * kRun + i % kRun;
  };
  std::vector<double> seen;
  for (std::int64_t i = 0; i < q.size(1) * q.size(1); ++i)
    seen.push_back(position(i % q.size(1)) <= position(i / q.size(1)) ? 1 : 0);
  const Array mask(boolean, {q.size(1), q.size(1)}, seen, device), lse = statistics({2, 2, q.size(1)});
  for (const bool causal : {true, false}) {
    const auto rooms = [&] { return std::array{room(q.shape()), room(q.shape()), room(k.shape()), room(k.shape())}; };
    const auto got = rooms(), want = rooms();
    run([&](const Communicator& ranks, int rank) {
      const auto own = [&](const Tensor& x) { return share(x, 1, rank); };
      const AttentionState result{own(got[0]), share(lse, 2, rank)};
      ring_attention(ranks, result, own(q), own(k), own(v), {.causal = causal});
      ring_attention_backward(ranks, own(got[1]), own(got[2]), own(got[3]), own(grad), result, own(q), own(k), own(v),
                              {.causal = causal});
    });
    const AttentionOptions options{.mask = causal ? std::optional<Tensor>(mask) : std::nullopt, .lse = lse};
    attention(want[0], q, k, v, options);
    attention_backward({want[1], want[2], want[3]}, grad, want[0], q, k, v, options);
    for (int i = 0; i < 4; ++i) expect_close(got[i], want[i]);
  }
}

TEST_P(Ranks, BatchNormOfUnevenBatches) {
  // Rank r has r items, and the last has two more.
  const auto first = [&](std::int64_t rank) { return rank * (rank - 1) / 2 + (rank == n ? 2 : 0); };
  const Array x = noise({first(n), 8, 6}, 1, 5), grad = noise(x.shape()), weight = noise({8});
  const auto layer = [&](const std::function<void(const BatchNormOptions&)>& work) {
    const Array mean = statistics({8}), rstd = statistics({8}), running(f32, {8}, std::vector<double>(8, 1), device);
    work({.weight = weight,
          .running_variance = running,
          .training = true,
          .activation = Activation::silu,
          .mean = mean,
          .rstd = rstd});
    return running.to(cpu);
  };
  const Array out = room(x.shape()), of_x = room(x.shape()), want = room(x.shape()), want_x = room(x.shape());
  const Array want_running = layer([&](const BatchNormOptions& options) {
    batch_norm(want, x, options);
    batch_norm_backward({want_x}, grad, x, options);
  });
  run([&](const Communicator& ranks, int rank) {
    const auto own = [&](const Tensor& all) { return all.slice(0, first(rank), first(rank + 1)); };
    expect_close(layer([&](const BatchNormOptions& options) {
                   batch_norm(ranks, own(out), own(x), options);
                   batch_norm_backward(ranks, {own(of_x)}, own(grad), own(x), options);
                 }),
                 want_running);
  });
  expect_close(out, want), expect_close(of_x, want_x);
}

TEST(Communicator, RanksThatDisagreeAllHearWhyAndGoOn) {
  on_ranks(3, cpu, [](const Communicator& ranks) {
    const Array x(f32, {3}, std::vector<double>(3, ranks.rank()));
    const Tensor own = x.slice(0, 0, ranks.rank() == 2 ? 2 : 3);
    EXPECT_TRUE(fails_with("rank 0 calls max of float32 [3], and rank 2 calls max of float32 [2]",
                           [&] { collective(ranks, Transfer::Kind::max, own, own); }));
    bool ran = false;
    collective(ranks, Transfer::Kind::max, x, x, [&] { ran = true; });
    EXPECT_TRUE(ran);
    EXPECT_EQ(x.values(), std::vector<double>(3, 2));
  });
}

TEST(Communicator, AgreesWithNcclsHeader) {
#if __has_include(<nccl.h>)
  using namespace nccl;
  const ncclConfig_t theirs = NCCL_CONFIG_INITIALIZER;
  const std::vector<std::pair<std::int64_t, std::int64_t>> constants{
      {kSuccess, ncclSuccess},
      {kInProgress, ncclInProgress},
      {kSum, ncclSum},
      {kMax, ncclMax},
      {kUint8, ncclUint8},
      {kInt32, ncclInt32},
      {kFloat16, ncclFloat16},
      {kFloat32, ncclFloat32},
      {kFloat64, ncclFloat64},
      {kBfloat16, ncclBfloat16},
      {kOldestVersion, NCCL_VERSION(2, 19, 0)},
      {sizeof(UniqueId), sizeof(ncclUniqueId)},
      {nccl::Config{}.magic, theirs.magic},
      {nccl::Config{}.cluster_size, theirs.cgaClusterSize},
      {offsetof(nccl::Config, blocking), offsetof(ncclConfig_t, blocking)},
      {offsetof(nccl::Config, most_blocks), offsetof(ncclConfig_t, maxCTAs)},
      {offsetof(nccl::Config, shares_when_split), offsetof(ncclConfig_t, splitShare)}};
  for (std::size_t i = 0; i < constants.size(); ++i)
    EXPECT_EQ(constants[i].first, constants[i].second) << "entry " << i;
#else
  GTEST_SKIP() << "nccl.h is not installed";
#endif
}

}  // namespace
}  // namespace warploom::test
