#pragma once

#include "ops/matmul/engines.hpp"
#include "ops/matmul/staging.hpp"

namespace warploom::matmul_ops {

/// What Warploom's own engines share: staging before the product kernel, and after it the sum over a split depth.
class ProductLauncher : public Launcher {
 public:
  std::vector<KernelSource> sources() const final;
  std::size_t workspace_size(const Operation& operation) const final;
  void launch(const Operation& operation, std::span<const Kernel> kernels, void* workspace,
              cuda::Stream stream) const final;

 protected:
  /// What one block, or cluster, makes at a time.
  struct Tile {
    int rows = 0, columns = 0, depth = 0;
    int at_once = 1;  ///< On the whole GPU.
  };
  /// How a warp's results pass through shared memory.
  struct Slots {
    int chunk_columns, bytes, count = 1;
    bool bulk = false;
  };

  ProductLauncher(const Problem& problem, const GpuInfo& gpu, Tier tier);

  const Traits& traits() const { return staging_.traits(); }
  int sides() const { return epilogue_->is_paired ? 2 : 1; }
  /// Reads the knobs that every such engine has, once `tile_` is set.
  void choose_schedule(Knobs& knobs, bool splits);
  Slots slots_for(int warp_columns) const;
  /// With the fields that do not depend on the engine.
  KernelSource source_with(std::string_view name, std::string_view file, const Slots& slots, bool split) const;

  virtual KernelSource product_source() const = 0;
  virtual void launch_product(const Problem& problem, int tiles, const Kernel& kernel, cuda::Stream stream) const = 0;

  GpuInfo gpu_;
  std::shared_ptr<const Epilogue> epilogue_, prologue_;
  Staging staging_;
  Tile tile_;
  int splits_ = 1;  ///< Zero is as many as fill the GPU.

 private:
  int strip_rows() const { return std::min(tile_.rows, 16); }
  std::int64_t tile_count(const Problem& problem) const;
  int split_depth(const Problem& problem) const;
  int split_count(const Problem& problem) const;

  int band_ = 0;
};

}  // namespace warploom::matmul_ops
