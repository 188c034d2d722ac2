#pragma once

#include <atomic>
#include <mutex>

#include "graph/source.hpp"
#include "warploom/graph.hpp"

namespace warploom::graph {

/// One program on one GPU. Each of its forms is compiled at its first use.
class FusedStage {
 public:
  struct Compiled {
    Tuning tuning;
    FusedSource source;
    KernelBinary binary;
    std::optional<Kernel> kernel;
    SharedRequest rehearsed;  ///< In place of those two, on a `target_gpu`.
  };

  struct Launch : Tuner::Launch {
    const Compiled* compiled = nullptr;  ///< Null if there is nothing to write.
    const std::int64_t* symbols = nullptr;
  };

  /// With no `device`, it compiles for `gpu` but cannot launch.
  FusedStage(const Program& program, std::span<const Buffer> buffers, const GpuInfo& gpu, const Gpu* device,
             const GraphOptions& options);

  const Tuner& tuner() const { return tuner_; }
  const Compiled& compiled(Form form) const;
  void add_kernels(std::vector<KernelInfo>& kernels) const;

  /// Also sets the symbols that count this stage's partial results.
  Launch prepare(std::int64_t* symbols, bool large, bool many) const;
  /// Calls that have the same kernel and block shape share a launch. Reorders `launches`.
  static void launch(std::span<Launch> launches, cuda::Stream stream);

 private:
  const Program& program_;
  std::span<const Buffer> buffers_;
  const Gpu* device_;
  int architecture_, most_shared_bytes_;
  Tuner tuner_;

  struct Slot {
    std::mutex mutex;
    std::unique_ptr<const Compiled> owner;
    std::atomic<const Compiled*> ready;
  };
  mutable std::array<Slot, Form::kCount> slots_;
};

}  // namespace warploom::graph
