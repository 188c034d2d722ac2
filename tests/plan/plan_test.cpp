#include <thread>

#include "ops/attention/scenario.hpp"
#include "runtime/driver.hpp"
#include "runtime/gpu.hpp"

namespace warploom::test {
namespace {

AttentionPlan plan_for(AttentionCall& call, const PlanOptions& choices = {}) {
  return {call.tensor("out"), call.tensor("q"),           call.tensor("k"),
          call.tensor("v"),   call.options(Side::device), choices};
}

void run_plan(const AttentionPlan& plan, AttentionCall& call, Workspace workspace = {}) {
  plan.run(call.tensor("out"), call.tensor("q"), call.tensor("k"), call.tensor("v"), call.options(Side::device),
           workspace);
}

const Scenario kRagged{.batch = 2, .options = {.causal = true}, .statistics = true, .key_lengths = {64, 9}};

TEST(Plan, ServesNewSizesWithoutCompiling) {
  AttentionCall first({.channels = 128}),
      second({.batch = 3, .queries = 130, .keys = 77, .heads = 4, .key_heads = 1, .channels = 128});
  const AttentionPlan plan = plan_for(first);
  EXPECT_EQ(plan.engine(), on_hopper() ? "hopper" : "portable");
  run_plan(plan, second);
  EXPECT_TRUE(second.matches_reference());
  EXPECT_EQ(plan_for(second).kernels()[0].origin, "memory");
  EXPECT_EQ(plan_for(first, PlanOptions::parse(plan.to_string())).config(), plan.config());
}

TEST(Plan, RefusesACallThatItWasNotMadeFor) {
  AttentionCall planned({.channels = 128}), other({.channels = 64});
  EXPECT_TRUE(fails_with("the call is (bfloat16, 64/64 channels) on gpu:0; the plan was made for (bfloat16, 128/128",
                         [&] { run_plan(plan_for(planned), other); }));
  EXPECT_TRUE(fails_with("compiled for a target", [&] { run_plan(plan_for(planned, {.target = 80}), planned); }));
}

TEST(Plan, RefusesWrongChoices) {
  AttentionCall call({});
  const auto refused = [&](std::string_view text, std::string_view choices) {
    return fails_with(text, [&] { plan_for(call, PlanOptions::parse(choices)); });
  };
  EXPECT_TRUE(refused("no engine named 'fast'", "fast"));
  EXPECT_TRUE(refused("no knob 'speed'", "portable:speed=11"));
  EXPECT_TRUE(refused("block_keys is 20; expected 16 to 128 in steps of 16", "portable:block_keys=20"));
  EXPECT_TRUE(refused("expected knob=integer", "portable:warps"));
  EXPECT_TRUE(refused("expected knob=integer", "portable:warps=4x"));
  EXPECT_TRUE(fails_with("needs a Hopper GPU", [&] { plan_for(call, {.engine = "hopper", .target = 80}); }));
  EXPECT_TRUE(fails_with("cannot work", [&] { plan_for(call, {"hopper", {{"stages", 6}, {"block_keys", 256}}, 90}); }));
  EXPECT_TRUE(fails_with("the target is 7", [&] { plan_for(call, {.target = 7}); }));
}

TEST(Plan, ChecksItsWorkspace) {
  AttentionCall call(kRagged);
  const AttentionPlan plan = plan_for(call);
  const Array memory(u8, {4096}, gpu());
  EXPECT_TRUE(fails_with("the workspace is 0 bytes", [&] { run_plan(plan, call); }));
  EXPECT_TRUE(fails_with("multiple of 16", [&] { run_plan(plan, call, {memory.slice(0, 4, 4096).data(), 4000}); }));
}

TEST(Plan, WorkspaceIsLinearInLength) {
  const auto bytes = [](std::int64_t length) {
    const Tensor x(nullptr, bf16, {2, length, 2, 64}, gpu());
    return AttentionPlan(x, x, x, x, {.causal = true, .kv_lengths = Tensor(nullptr, i32, {2}, gpu())}).workspace_size();
  };
  EXPECT_LE(bytes(1 << 20), 1U << 20);
  EXPECT_LE(bytes(1 << 21), 2 * bytes(1 << 20));
}

TEST(Eager, TakesScratchFromTheStreamsAllocator) {
  struct Counting : Allocator {
    void* allocate(std::size_t bytes, Device device, CUstream_st* /*stream*/) override {
      return full ? nullptr : arrays.emplace_back(u8, Dims{static_cast<std::int64_t>(bytes)}, device).data();
    }
    void release(void* /*memory*/, Device /*device*/, CUstream_st* /*stream*/) noexcept override { ++released; }
    std::vector<Array> arrays;
    int released = 0;
    bool full = true;
  } allocator;
  AttentionCall call(kRagged);
  EXPECT_TRUE(fails_with(
      "The allocator had no",
      [&] {
        call.run("", {nullptr, &allocator});
      },
      ErrorKind::out_of_memory));
  allocator.full = false;
  call.run("", {nullptr, &allocator});
  EXPECT_TRUE(call.matches_reference());
  EXPECT_EQ(allocator.arrays.size(), 1U);
  EXPECT_EQ(allocator.released, 1);
}

TEST(Eager, ManyThreadsOnTheirOwnStreams) {
  std::vector<std::jthread> threads;
  threads.reserve(8);
  for (unsigned seed = 0; seed < 8; ++seed) {
    threads.emplace_back([seed] {
      Scenario scenario = kRagged;
      scenario.seed = seed;
      AttentionCall call(scenario);
      cuda::Stream stream = nullptr;
      {
        const ContextScope scope(Gpu::of(gpu()));
        check(driver().create_stream(&stream, cuda::kStreamNonBlocking), "create a stream");
      }
      for (int repeat = 0; repeat < 3; ++repeat) call.run("", stream);
      EXPECT_TRUE(call.matches_reference());
      driver().destroy_stream(stream);
    });
  }
}

TEST(Eager, AMissingGpuIsNamed) {
  const Array memory(bf16, {2, 1, 8, 1, 64});
  const auto on_missing = [&](int index) {
    return Tensor(memory.select(0, index).data(), bf16, {1, 8, 1, 64}, gpu(99));
  };
  EXPECT_TRUE(fails_with(
      "gpu:99 does not exist", [&] { attention(on_missing(0), on_missing(1), on_missing(1), on_missing(1)); },
      ErrorKind::unavailable));
}

TEST(SeveralGpus, EachGetsItsOwnKernelAndTheContextIsRestored) {
  if (gpu_count() < 2) GTEST_SKIP() << "needs two GPUs";
  const ContextScope scope(Gpu::of(gpu(0)));
  const std::vector<double> twos(512, 2);
  for (const Device device : {gpu(1), gpu(0)}) {
    const Array x(bf16, {1, 8, 1, 64}, twos, device), out(bf16, x.shape(), device);
    attention(out, x, x, x);
    cuda::Context current = nullptr;
    driver().current_context(&current);
    EXPECT_EQ(current, Gpu::of(gpu(0)).context());
    EXPECT_EQ(out.values(), twos);
  }
}

}  // namespace
}  // namespace warploom::test
