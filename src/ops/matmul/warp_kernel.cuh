// Matmul on cp.async and mma.sync, for every GPU. With few rows it is the skinny kernel: tiles are
// narrow, so that every multiprocessor streams weights, and a block's warps divide the depth.
#pragma once

#include "ops/matmul/loader.cuh"
#include "ops/matmul/warp_step.cuh"

namespace warploom::device {

/// Carries a factor's scales to shared memory through registers, one stage ahead.
template <class Config, class Format, int kLines>
class ScaleLoader {
  using Layout = WarpProductLayout<Config>;
  static constexpr u32 kSpans = Layout::kSpans, kCount = Format::kScaled ? kLines * kSpans : 0;
  static constexpr int kPasses = divide_up(kCount, Layout::kThreads);

 public:
  WL_DEVICE void begin(const ProductArguments& args, const Factor& factor, const Work& work, int first, int end) {
    WL_UNROLL for (int pass = 0; pass < kPasses; ++pass) {
      // Rows outside the factor borrow the scales of one inside.
      rows_[pass].begin(factor.grid, work.batch, work.head,
                        max(line_in_memory<Format>(factor, first + entry(pass) / kSpans, end, args.rows), 0));
    }
  }

  WL_DEVICE void load(const Factor& factor, const Work& work, int first_depth) {
    WL_UNROLL for (int pass = 0; pass < kPasses; ++pass) {
      const int depth = first_depth + entry(pass) % kSpans * Layout::kSpan;
      held_[pass] = {};
      if (entry(pass) < kCount && depth < work.depth_end) held_[pass] = rows_[pass].load(factor.grid, depth);
    }
  }

  template <class Scales>
  WL_DEVICE void store(Scales& target) const {
    WL_UNROLL for (int pass = 0; pass < kPasses; ++pass) {
      if (entry(pass) >= kCount) break;
      target.scales[entry(pass) % kSpans][entry(pass) / kSpans] =
          decode(held_[pass].scale) * Layout::Weights::kShrinkage;
      if constexpr (Format::kHasZeros)
        target.offsets[entry(pass) % kSpans][entry(pass) / kSpans] = Layout::Weights::offset_for(held_[pass].zero);
    }
  }

 private:
  static WL_DEVICE u32 entry(int pass) { return threadIdx.x % Layout::kThreads + pass * Layout::kThreads; }

  ScaleRow<Format> rows_[kPasses + 1];
  StoredScale<Format> held_[kPasses + 1];
};

template <class Config>
class WarpProduct {
  using Layout = WarpProductLayout<Config>;
  using A = typename Config::A;
  using B = typename Config::B;
  static constexpr int kStages = Config::kStages, kSides = Config::kSides, kStrips = Layout::kStrips;
  static constexpr int kTileWarps = Config::kWarpsDown * Config::kWarpsAcross;

 public:
  WL_DEVICE WarpProduct(const ProductArguments& args, const Work& work)
      : args_(args), work_(work), shared_(shared_memory<typename Layout::Shared>()) {
    work_.row_end = min(work.row_end, work.row + Layout::kRows);
  }

  /// L2 stays coherent, so this may run while the previous kernel is still writing.
  WL_DEVICE void prefetch() const {
    constexpr int kSize = sizeof(typename B::Type);
    const int bytes = min(work_.depth_end - work_.depth, Config::kPrefetchStages * Layout::kDepth) /
                      Layout::kPerElement * kSize / 16 * 16;
    for (int i = static_cast<int>(threadIdx.x); i < Config::kTileColumns && bytes > 0; i += Layout::kThreads) {
      const Factor& factor = args_.b[i / Layout::kSideColumns];
      const int column = work_.column + i % Layout::kSideColumns;
      if (column >= args_.columns) continue;
      ptx::prefetch(address_of<typename B::Type>(factor.view, work_.batch, work_.head, column) +
                        work_.depth / Layout::kPerElement,
                    bytes);
      if constexpr (B::kScaled) {
        ScaleRow<B> row;
        row.begin(factor.grid, work_.batch, work_.head, column);
        ptx::prefetch(row.scale_at(factor.grid, work_.depth / factor.grid.block_depth));
        if constexpr (B::kHasZeros) ptx::prefetch(row.zero_at(factor.grid, work_.depth / factor.grid.block_depth));
      }
    }
  }

  WL_DEVICE void run() {
    const int warp = warp_index(), layer = warp / kTileWarps;
    const int row = warp % Config::kWarpsDown * kStrips * 16,
              column = warp % kTileWarps / Config::kWarpsDown * Layout::kWarpColumns;
    begin();
    WL_UNROLL for (int strip = 0; strip < kStrips; ++strip) sums_[strip].clear();
    int stage = 0, buffer = 0;
    WL_NO_UNROLL for (int depth = work_.depth; depth < work_.depth_end; depth += Layout::kDepth) {
      typename Layout::StageScales& scales = shared_.ring.scales[buffer ^= 1];
      a_scales_.store(scales.a);
      WL_UNROLL for (int side = 0; side < kSides; ++side) b_scales_[side].store(scales.b[side]);
      ptx::wait_for_copies<kStages - 2>();
      __syncthreads();  // This stage has landed, and everyone has left the one before.
      load_scales(depth + Layout::kDepth);
      start_stage(stage == 0 ? kStages - 1 : stage - 1, depth + (kStages - 1) * Layout::kDepth);
      _Pragma("unroll (Layout::kWidens && kStrips > 1 ? 1 : Config::kSteps)") for (int step = 0; step < Config::kSteps;
                                                                                   ++step) {
        WarpStep<Config>(shared_.ring.stages[stage], scales, row, column,
                         (layer * Config::kSteps + step) * Layout::kStepDepth)
            .add_to(sums_, args_, work_, depth);
      }
      stage = stage + 1 == kStages ? 0 : stage + 1;
    }
    __syncthreads();  // The ring's memory gets another use.
    if constexpr (Config::kWarpsDeep > 1) add_layers(warp);
    if (layer != 0) return;
    typename Layout::Writer writer(args_, shared_.ending.slots[warp]);
    WL_UNROLL for (int strip = 0; strip < kStrips; ++strip)
        writer.run(sums_[strip], work_, work_.row + row + 16 * strip, work_.column + column);
  }

 private:
  WL_DEVICE void begin() {
    a_loader_.begin(args_, args_.a, work_, work_.row, work_.row_end);
    a_scales_.begin(args_, args_.a, work_, work_.row, work_.row_end);
    WL_UNROLL for (int side = 0; side < kSides; ++side) {
      b_loaders_[side].begin(args_, args_.b[side], work_, work_.column, args_.columns);
      b_scales_[side].begin(args_, args_.b[side], work_, work_.column, args_.columns);
    }
    load_scales(work_.depth);
    WL_NO_UNROLL for (int stage = 0; stage < kStages - 1; ++stage)
        start_stage(stage, work_.depth + stage * Layout::kDepth);
  }

  WL_DEVICE void load_scales(int depth) {
    a_scales_.load(args_.a, work_, depth);
    WL_UNROLL for (int side = 0; side < kSides; ++side) b_scales_[side].load(args_.b[side], work_, depth);
  }

  WL_DEVICE void start_stage(int number, int depth) {
    if (depth < work_.depth_end) {
      typename Layout::Stage& stage = shared_.ring.stages[number];
      WL_UNROLL for (int side = 0; side < kSides; ++side) b_loaders_[side].template start<Config::kReadsOnce>(
          args_, args_.b[side], stage.b[side], depth, work_.depth_end);
      a_loader_.start(args_, args_.a, stage.a, depth, work_.depth_end);
    }
    ptx::commit_copies();
  }

  WL_DEVICE void add_layers(int warp) {
    constexpr int kFours = Layout::Sums::kCount / 4;
    auto& exchange = shared_.ending.sums;
    if (warp >= kTileWarps) {
      WL_UNROLL for (int i = 0; i < kStrips * kFours; ++i) exchange[warp][i][lane_index()] =
          four_sums(&sums_[i / kFours].values[i % kFours * 4]);
    }
    __syncthreads();
    if (warp >= kTileWarps) return;
    WL_UNROLL for (int other = kTileWarps; other < Layout::kWarps; other += kTileWarps) {
      WL_UNROLL for (int i = 0; i < kStrips * kFours; ++i)
          add_four_sums(&sums_[i / kFours].values[i % kFours * 4], exchange[warp + other][i][lane_index()]);
    }
  }

  const ProductArguments& args_;
  Work work_;
  typename Layout::Shared& shared_;
  TileLoader<A, typename Layout::TileA, Layout::kThreads> a_loader_;
  TileLoader<B, typename Layout::TileB, Layout::kThreads> b_loaders_[kSides];
  ScaleLoader<Config, A, Layout::kRows> a_scales_;
  ScaleLoader<Config, B, Layout::kSideColumns> b_scales_[kSides];
  typename Layout::Sums sums_[kStrips];
};

extern "C" __global__ void __launch_bounds__(WarpProductLayout<Config>::kThreads, Config::kResidentBlocks)
    WL_KERNEL_NAME(const __grid_constant__ ProductArguments args) {
  using Layout = WarpProductLayout<Config>;
  constexpr bool kEarly = Config::kGrouping == kUngrouped;  // Offsets may come from the previous kernel.
  if constexpr (!kEarly) ptx::wait_for_previous_kernel();
  Schedule<Config::kGrouping, Layout::kRows, Layout::kSideColumns> schedule(args);
  Work work;
  for (int number = static_cast<int>(blockIdx.x); schedule.find(number, work); number += gridDim.x) {
    WarpProduct<Config> product(args, work);
    if (Config::kPersistent && number != blockIdx.x) {
      __syncthreads();
    } else if constexpr (kEarly) {
      if constexpr (Config::kPrefetchStages > 0) product.prefetch();
      ptx::wait_for_previous_kernel();
    }
    product.run();
    if constexpr (!Config::kPersistent) break;
  }
}

}  // namespace warploom::device
