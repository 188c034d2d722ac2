#pragma once

#include <algorithm>
#include <atomic>
#include <future>
#include <thread>
#include <vector>

namespace warploom {

/// Calls `job(i)` for each i under `count`, on as many threads as there are cores. For slow jobs that may throw.
template <class Job>
void run_in_parallel(std::size_t count, const Job& job) {
  std::atomic<std::size_t> taken = 0;
  std::vector<std::future<void>> workers(
      std::min<std::size_t>(count, std::max(std::thread::hardware_concurrency(), 1U)));
  for (std::future<void>& worker : workers) {
    worker = std::async(std::launch::async, [&] {
      for (std::size_t i = taken++; i < count; i = taken++) job(i);
    });
  }
  for (std::future<void>& worker : workers) worker.get();
}

}  // namespace warploom
