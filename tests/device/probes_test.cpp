// The matrix and copy instructions, each against values worked out here. Passing on both a GPU and the simulator is
// what shows that the two agree.
#include "support/support.hpp"

namespace warploom::test {
namespace {

/// Small integers, whose products are exact in every type. The kernels below use the same formulas.
int left_value(int row, int k) { return (row * 7 + k * 3) % 11 - 5; }
int right_value(int k, int column) { return (k * 5 + column * 9) % 13 - 6; }

constexpr const char* kMatrices = R"(
WL_DEVICE float left(int row, int k) { return (row * 7 + k * 3) % 11 - 5; }
WL_DEVICE float right(int k, int column) { return (k * 5 + column * 9) % 13 - 6; }
template <class Tile, class Value> WL_DEVICE void fill(Tile& tile, Value value) {
  using T = typename Tile::Element;
  for (int i = threadIdx.x; i < Tile::kRows * Tile::kColumns; i += blockDim.x) {
    const int row = i / Tile::kColumns, column = i % Tile::kColumns, within = column % Tile::kChunkColumns;
    reinterpret_cast<T*>(tile.chunk(row, column - within))[within] = from_float<T>(value(row, column));
  }
}
template <int N> WL_DEVICE void save(u32* data, Accumulator<N>& d) {
  d.for_each([&](float x, int half, int column) {
    data[(threadIdx.x / 32 * 16 + thread_row(half)) * N + thread_column() + column] = int(x);
  });
}
)";

std::vector<std::uint32_t> product(int rows, int columns, int depth) {
  std::vector<std::uint32_t> result;
  for (int i = 0; i < rows * columns; ++i) {
    int sum = 0;
    for (int k = 0; k < depth; ++k) sum += left_value(i / columns, k) * right_value(k, i % columns);
    result.push_back(sum);
  }
  return result;
}

TEST(WarpProbe, WarpProducts) {
  for (const char* type : {"f16", "bf16", "float"}) {
    for (const bool transposed : {false, true}) {
      const std::string body = fmt::format("using T = {}; constexpr bool kTransposed = {};", type, transposed) + R"(
        struct Tiles { PaddedTile<T, 16, 32> a; PaddedTile<T, 48, 32> bt; PaddedTile<T, 32, 48> b; };
        auto& tiles = shared_memory<Tiles>();
        fill(tiles.a, left), fill(tiles.b, right), fill(tiles.bt, [](int n, int k) { return right(k, n); });
        __syncthreads();
        Accumulator<48> d[1];
        Accumulator<32> a[1];
        d[0].clear();
        a[0].for_each([](float& x, int half, int column) { x = left(thread_row(half), thread_column() + column); });
        if (kTransposed) multiply_transposed(d, tiles.a, 0, tiles.bt); else multiply(d, a, tiles.b);
        save(data, d[0]);)";
      const Probe probe{.body = body, .data = std::vector<std::uint32_t>(768), .declarations = kMatrices};
      EXPECT_EQ(probe.run(), product(16, 48, 32)) << type << (transposed ? " transposed" : "");
    }
  }
}

TEST(WarpProbe, StoreAndTransposeMatrices) {
  const Probe probe{.body = R"(
    const u32 mine = 2 * thread | (2 * thread + 1) << 16;
    asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(shared_address(shared + thread % 16 * 16)), "r"(mine), "r"(mine + 0x400040) : "memory");
    __syncwarp();
    data[thread] = reinterpret_cast<u32*>(shared)[thread];
    data[32 + thread] = reinterpret_cast<u32*>(shared)[32 + thread] - 0x400040;
    asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(data[64 + thread]) : "r"(mine));)",
                    .data = std::vector<std::uint32_t>(96)};
  if (gpu_info(gpu()).architecture < 90) GTEST_SKIP() << "stmatrix needs Hopper or later";
  const auto result = probe.run();
  for (std::uint32_t i = 0; i < 96; ++i) {
    const std::uint32_t low = i % 4 * 16 + i % 32 / 4;
    ASSERT_EQ(result[i], low | (low + 8) << 16) << i;
  }
}

TEST(WarpProbe, ChunkCopiesFillWithZeros) {
  Probe probe{.body = R"(
    ptx::copy_chunk(shared_address(shared + 16 * thread), data + 4 * thread, thread % 5 * 4);
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
    reinterpret_cast<uint4*>(data)[thread] = reinterpret_cast<uint4*>(shared)[thread];)",
              .data = std::vector<std::uint32_t>(128, 9)};
  const auto result = probe.run();
  for (int i = 0; i < 128; ++i) ASSERT_EQ(result[i], i % 4 < i / 4 % 5 ? 9U : 0U) << i;
}

/// NVRTC copies the last instruction into both branches.
TEST(WarpProbe, AnInstructionAfterABranchGetsItsInput) {
  const Probe probe{.body = R"(
    float x = __uint_as_float(data[thread]);
    if (data[32] != 0) {
      x = ptx::exp2(x >= 0 || x < 0 ? fminf(x, 3) : x + 1);
    } else {
      data[33] = thread;
    }
    data[thread] = x;)",
                    .data = std::vector<std::uint32_t>(34, 0x41000000)};
  EXPECT_EQ(probe.run()[5], 8);
}

class HopperProbe : public testing::Test {
  void SetUp() override {
    if (!on_hopper()) GTEST_SKIP() << "needs a Hopper GPU";
  }
};

TEST_F(HopperProbe, WarpgroupProducts) {
  for (const char* type : {"f16", "bf16"}) {
    for (const char* call : {"start_multiply_transposed(d, tiles.a, tiles.bt)",
                             "start_multiply_transposed(d, a, tiles.bt)", "start_multiply(d, a, tiles.b, false)"}) {
      // Both sizes cross from one panel into a second.
      const std::string body = fmt::format("using T = {};", type) + R"(
        struct Tiles { SwizzledTile<T, 64, 80> a; SwizzledTile<T, 96, 80> bt; SwizzledTile<T, 80, 96> b; };
        auto& tiles = shared_memory<Tiles>();
        fill(tiles.a, left), fill(tiles.b, right), fill(tiles.bt, [](int n, int k) { return right(k, n); });
        ptx::fence_for_async_readers();
        __syncthreads();
        Operand<T, 80> a;
        load_operand(a, tiles.a, thread / 32 * 16);
        Accumulator<96> d;
        d.clear();)" + call + "; finish_products<0>(d); save(data, d);";
      const Probe probe{
          .body = body, .data = std::vector<std::uint32_t>(6144), .threads = 128, .declarations = kMatrices};
      EXPECT_EQ(probe.run(), product(64, 96, 80)) << type << " " << call;
    }
  }
}

TEST_F(HopperProbe, BoxesAreSwizzledZeroFilledAndMulticast) {
  // 20 rows of 24 words, numbered from one. The box of 16 rows starts at row 10 and so hangs over two edges.
  std::vector<double> values(480);
  for (int i = 0; i < 480; ++i) values[i] = i + 1;
  const Array source(i32, {1, 1, 20, 24}, values, gpu());
  for (const int blocks : {1, 2}) {
    const Probe probe{.body = R"(
      struct Layout { SwizzledTile<u32, 16, 32> tile; ptx::Barrier full; };
      auto& layout = shared_memory<Layout>();
      if (thread == 0) layout.full.init(1), ptx::Barrier::fence_init();
      ptx::cluster_sync();
      if (thread == 0) start_tile_load(layout.tile, map, {0, 10, 0, 0}, layout.full, ptx::cluster_size());
      layout.full.wait(0);
      for (int i = thread; i < 512; i += 32) data[512 * blockIdx.x + i] = reinterpret_cast<u32*>(shared)[i];
      ptx::cluster_sync();)",
                      .data = std::vector<std::uint32_t>(std::size_t{512} * blocks),
                      .cluster_size = blocks,
                      .mapped = source,
                      .box_rows = 16 / blocks};
    const auto result = probe.run();
    for (int i = 0; i < 512 * blocks; ++i) {
      const int row = i % 512 / 32, column = (i % 32 / 4 ^ row % 8) * 4 + i % 4;
      ASSERT_EQ(result[i], row < 10 && column < 24 ? (row + 10U) * 24 + column + 1 : 0U)
          << blocks << " blocks, word " << i;
    }
  }
}

}  // namespace
}  // namespace warploom::test
