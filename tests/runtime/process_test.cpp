// CUDA graphs that the caller builds, and forks.
#include <omp.h>
#include <sys/wait.h>
#include <unistd.h>

#include "runtime/gpu.hpp"
#include "runtime/handles.hpp"
#include "support/support.hpp"

namespace warploom::test {
namespace {

Array random_array(DType dtype, const Dims& shape, unsigned seed) {
  Random random(seed);
  std::vector<double> values(Tensor(nullptr, dtype, shape).element_count());
  for (double& value : values) value = random.normal();
  return {dtype, shape, values, gpu()};
}

class CudaGraph : public testing::Test {
 protected:
  Owned<cuda::GraphExec> instantiate() {
    return create(driver().instantiate_graph, driver().destroy_graph_exec, graph.get(), 0);
  }
  static void launch(const Owned<cuda::GraphExec>& executable) {
    check(driver().launch_graph(executable.get(), nullptr), "launch a graph");
  }

  const ContextScope scope{Gpu::of(gpu())};
  const Owned<cuda::Graph> graph = create(driver().create_graph, driver().destroy_graph, 0);
};

TEST_F(CudaGraph, RebindsAddressesAndScalars) {
  Graph formulas;
  const Expr a = formulas.input("a", f16, {24, 64});
  formulas.output("y", softmax(linear(formulas.scalar("gain") * a, a)));
  const GraphPlan plan = formulas.compile({.lazy = true});
  const Array first = random_array(f16, {24, 64}, 1), second = random_array(f16, {24, 64}, 2),
              want(f16, {24, 24}, gpu()), got(f16, {24, 24}, gpu()), other(f16, {24, 24}, gpu());
  const auto calls = [&](const Array& x, double gain, const Array& y) {
    return [&, gain](Stream stream) { plan.run({{"a", x}, {"gain", gain}, {"y", y}}, stream); };
  };
  CudaGraphNode node(graph.get(), {}, gpu(), calls(first, 0.5, got));
  const auto executable = instantiate();
  launch(executable);
  calls(first, 0.5, want)({});
  EXPECT_EQ(got.values(), want.values());

  node.rebind(executable.get(), calls(second, 0.01, other));
  EXPECT_TRUE(fails_with(
      "as many kernels",
      [&] {
        node.rebind(executable.get(),
                    [&](Stream stream) { calls(first, 1, got)(stream), calls(first, 1, got)(stream); });
      },
      ErrorKind::driver));
  EXPECT_TRUE(
      fails_with("is missing", [&] { node.rebind(executable.get(), [&](Stream stream) { plan.run({}, stream); }); }));
  launch(executable);
  calls(second, 0.01, want)({});
  EXPECT_EQ(other.values(), want.values());
}

TEST_F(CudaGraph, BackwardFollowsForwardWithTheSameBits) {
  const Dims shape{1, 40, 2, 32};
  const Array x = random_array(bf16, shape, 3), out(bf16, shape, gpu()), lse(f32, {1, 2, 40}, gpu());
  const std::array<Array, 3> gradients{Array(bf16, shape, gpu()), Array(bf16, shape, gpu()), Array(bf16, shape, gpu())};
  const AttentionOptions options{.causal = true, .lse = lse, .deterministic = true};
  const auto forward = [&](Stream stream) { attention(out, x, x, x, options, stream); };
  const auto backward = [&](Stream stream) {
    attention_backward({gradients[0], gradients[1], gradients[2]}, x, out, x, x, x, options, stream);
  };
  const CudaGraphNode first(graph.get(), {}, gpu(), forward);
  const CudaGraphNode second(graph.get(), std::array{first.handle()}, gpu(), backward);
  const auto executable = instantiate();
  launch(executable);
  const std::array got{gradients[0].values(), gradients[1].values(), gradients[2].values()};
  forward({}), backward({});
  for (int i = 0; i < 3; ++i) EXPECT_EQ(got[i], gradients[i].values());
}

TEST(Fork, AChildKeepsTheCpuAndIsToldAboutTheGpu) {
  const int threads = omp_get_max_threads();
  omp_set_num_threads(2);
  const std::vector<double> ones(1 << 17, 1);
  std::optional<Array> on_gpu(std::in_place, f32, Dims{1 << 17}, ones, gpu());  // This starts OpenMP's threads.
  const pid_t child = fork();
  if (child == 0) {
    alarm(20);
    const bool is_told = fails_with(
        "forked after CUDA had started", [&] { gelu(*on_gpu, *on_gpu); }, ErrorKind::unavailable);
    on_gpu.reset();
    _exit(is_told && gpu_count() == 0 && Array(f32, {1 << 17}, ones).values() == ones ? 0 : 1);
  }
  omp_set_num_threads(threads);
  int status = 1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(on_gpu->values(), ones);
}

}  // namespace
}  // namespace warploom::test
