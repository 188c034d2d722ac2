// Each of the simulator's detectors, shown to fire on a planted fault.
#include "runtime/driver.hpp"
#include "runtime/kernel.hpp"
#include "support/support.hpp"

namespace warploom::test {
namespace {

class Detector : public testing::Test {
 protected:
  void SetUp() override {
    if (!simulated() || !on_hopper()) GTEST_SKIP() << "needs the simulator, posing as Hopper";
  }

  static testing::AssertionResult reports(std::string_view text, const Probe& probe) {
    return fails_with(
        text, [&] { probe.run(); }, ErrorKind::driver);
  }
};

constexpr const char* kBarrier = R"(
  auto& barrier = *reinterpret_cast<ptx::Barrier*>(shared + 4096);
  if (thread == 0) barrier.init(1);
  __syncthreads();)";

TEST_F(Detector, UnknownInstruction) {
  EXPECT_TRUE(reports("unknown instruction brev.b32", {"data[0] = __brev(data[1]);"}));
  EXPECT_TRUE(reports("unknown instruction cvt.rz.f32.s32", {"data[0] = __float_as_uint(__int2float_rz(data[1]));"}));
}

TEST_F(Detector, GlobalAccess) {
  EXPECT_TRUE(reports("access outside an allocation", {"data[thread + 1] = 1;"}));
  EXPECT_TRUE(reports("access outside an allocation", {"data[thread] = data[thread - 1];"}));
  EXPECT_TRUE(reports("misaligned access to global memory", {"*reinterpret_cast<u64*>(data + 1) = 1;"}));
}

TEST_F(Detector, SharedAccess) {
  EXPECT_TRUE(reports("access outside shared memory", {"shared[(96 << 10) + data[0]] = 1;"}));
  EXPECT_TRUE(reports("misaligned access to shared memory", {"*reinterpret_cast<u32*>(shared + 2 + data[0]) = 1;"}));
  EXPECT_TRUE(reports("read of shared memory that nothing wrote", {"data[0] = shared[5];"}));
  EXPECT_TRUE(reports("nothing wrote", {.body = "shared[thread] = 1; data[0] = shared[thread ^ 32];", .threads = 64}));
}

TEST_F(Detector, DeadlockSaysWhoWaitsOnWhat) {
  const Probe probe{
      .body = kBarrier + std::string("if (thread < 32) barrier.wait(0); else ptx::named_barrier_wait(3, 64);"),
      .threads = 64};
  EXPECT_TRUE(reports("deadlock:\n  block 0 warp 0, line", probe));
  EXPECT_TRUE(reports("waits for phase 0 of the mbarrier at offset 4096, which lacks 1 arrivals and 0 bytes", probe));
  EXPECT_TRUE(reports("waits for barrier 3, which has 32 of its 64 threads", probe));
}

TEST_F(Detector, CopiesCompleteOnlyWhenWaitedFor) {
  EXPECT_TRUE(reports("before the copy into it was waited for", {R"(
    ptx::copy_chunk(shared_address(shared + 16 * thread), data, 16);
    ptx::commit_copies();
    ptx::wait_for_copies<1>();
    data[0] = shared[0];)"}));
  const Array source(i32, {1, 1, 8, 32}, gpu());
  const std::string load =
      kBarrier +
      std::string(
          "if (thread == 0) barrier.arrive_expecting(1024), ptx::load_box(shared_address(shared), map, {}, barrier);");
  EXPECT_TRUE(
      reports("before the copy into it was waited for", {.body = load + "data[0] = shared[0];", .mapped = source}));
  EXPECT_TRUE(reports("exited while a bulk copy", {.body = load, .mapped = source}));
  const Tensor too_long(source.data(), i32, {1, 1, 8, 32}, {0, 0, 64, 1}, gpu());
  EXPECT_TRUE(reports("access outside an allocation", {.body = load + "barrier.wait(0);", .mapped = too_long}));
}

TEST_F(Detector, ProductsCompleteOnlyWhenWaitedFor) {
  const auto product = [](const char* before, const char* after) {
    return Probe{.body = fmt::format(R"(
      auto& tile = shared_memory<SwizzledTile<f16, 64, 64>>();
      const auto fill = [&](u32 pair) {{ for (int i = thread; i < 2048; i += 128) reinterpret_cast<u32*>(shared)[i] = pair; }};
      const auto publish = [] {{ ptx::fence_for_async_readers(); __syncthreads(); }};
      Accumulator<64> d;
      d.clear();
      fill(pack<f16>(1, 1));
      {};
      start_multiply_transposed(d, tile, tile);
      {};
      data[0] = int(d.values[0]);)",
                                     before, after),
                 .threads = 128};
  };
  EXPECT_EQ(product("publish()", "finish_products<0>(d)").run()[0], 64U);
  EXPECT_EQ(product("publish()", "fill(pack<f16>(2, 2)); publish(); finish_products<0>(d)").run()[0], 256U);
  EXPECT_TRUE(reports("before its wgmma was waited for", product("publish()", "finish_products<1>(d)")));
  EXPECT_TRUE(reports("with no fence.proxy.async", product("__syncthreads()", "finish_products<0>(d)")));
}

TEST_F(Detector, BlockThatLeavesItsClusterEarly) {
  EXPECT_TRUE(
      reports("which has exited",
              {.body = kBarrier + std::string("if (blockIdx.x == 1 && thread == 0) barrier.arrive_in_block(0);"),
               .cluster_size = 2}));
}

TEST_F(Detector, LaunchesAreChecked) {
  const Gpu& device = Gpu::of(gpu());
  const Kernel kernel(
      obtain_kernel("hasty", R"(extern "C" __global__ void __launch_bounds__(64) WL_KERNEL_NAME(int* p) { *p = 1; })",
                    90),
      device);
  const Array word(i32, {1}, gpu());
  const ContextScope scope(device);
  const auto refused = [&](std::string_view text, LaunchShape shape) {
    return fails_with(
        text, [&] { kernel.launch(shape, word.data(), nullptr); }, ErrorKind::driver);
  };
  EXPECT_TRUE(refused("the grid has 0 blocks", {.blocks = 0}));
  EXPECT_TRUE(refused("128 threads, where the kernel allows 1 to 64", {.threads = 128}));
  EXPECT_TRUE(refused("bytes of shared memory", {.shared_bytes = 228 << 10}));
  EXPECT_TRUE(refused("do not form clusters of 2", {.blocks = 3, .cluster_size = 2}));
  EXPECT_TRUE(refused("before griddepcontrol.wait", {}));
}

TEST_F(Detector, TensorMapsAreChecked) {
  const Array source(i32, {1, 1, 8, 32}, gpu());
  EXPECT_TRUE(reports("the address", {.mapped = source.slice(3, 1, 32)}));
  EXPECT_TRUE(reports("stride 120", {.mapped = Tensor(source.data(), i32, {1, 1, 8, 30}, gpu())}));
  EXPECT_TRUE(reports("size 0", {.mapped = source.slice(2, 0, 0)}));
  EXPECT_TRUE(reports("box size 264", {.mapped = source, .box_rows = 264}));
}

}  // namespace
}  // namespace warploom::test
