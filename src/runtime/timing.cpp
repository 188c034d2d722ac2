#include "warploom/timing.hpp"

#include <algorithm>
#include <memory>
#include <thread>
#include <vector>

#include "core/fail.hpp"
#include "runtime/diagnostics.hpp"
#include "runtime/driver.hpp"
#include "runtime/gpu.hpp"
#include "runtime/handles.hpp"

namespace warploom {
namespace {

/// The first round warms up and is dropped.
double median_of_rounds(int rounds, const std::function<double()>& round) {
  round();
  std::vector<double> samples(rounds);
  std::generate(samples.begin(), samples.end(), round);
  std::sort(samples.begin(), samples.end());
  return samples[rounds / 2];
}

}  // namespace

double time_calls(Device device, int calls, const std::function<void(int, Stream)>& call) {
  if (calls < 1) reject("time_calls: calls is {}; expected at least 1", calls);
  const auto call_all = [&](Stream stream) {
    for (int index = 0; index < calls; ++index) call(index, stream);
  };
  if (!device.is_gpu()) {
    return median_of_rounds(3, [&] {
      Stopwatch stopwatch;
      call_all({});
      return stopwatch.lap() / calls;
    });
  }
  const ContextScope scope(Gpu::of(device));
  const Driver& api = driver();
  check(api.synchronize_context(), "finish the queued work");
  const auto graph = capture(call_all);
  const auto stream = create(api.create_stream, api.destroy_stream, cuda::kStreamNonBlocking);
  const auto executable = create(api.instantiate_graph, api.destroy_graph_exec, graph.get(), 0);
  const GpuTimer timer;
  return median_of_rounds(7, [&] {
    // A card slows down within tens of milliseconds of heavy work; the pause gives each round the same start.
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    return timer.microseconds(stream.get(), [&] {
      check(api.launch_graph(executable.get(), stream.get()), "launch a graph");
    }) / calls;
  });
}

}  // namespace warploom
