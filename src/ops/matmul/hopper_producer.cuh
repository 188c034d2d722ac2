// Fills the Hopper kernel's ring. The copy engine takes what it can; the warpgroup's threads copy scales, gathered
// rows, and the last block of a group's depth, which must not run into the next group.
#pragma once

#include "ops/matmul/codes.cuh"
#include "ops/matmul/hopper_layout.cuh"
#include "ops/matmul/loader.cuh"

namespace warploom::device {

template <class Config>
class ProductProducer {
  using Layout = HopperProductLayout<Config>;
  using A = typename Config::A;
  using B = typename Config::B;
  static constexpr bool kRagged = Config::kGrouping == kGroupedDepth;
  static constexpr int kBScales = Layout::kColumns / Layout::kScaleColumns;

 public:
  WL_DEVICE ProductProducer(const HopperProductArguments& args, typename Layout::Shared& shared)
      : maps_(args), args_(args.product), shared_(shared) {}

  /// L2 stays coherent, so this may run while the previous kernel is still writing.
  WL_DEVICE void prefetch_first_tile() const {
    Layout::for_each_tile(args_, [&](const Work& work) {
      const int depth = work.depth + lane_index() * Layout::kDepth;
      if (lane_index() < Config::kStages && depth < work.depth_end && B::kMajor == kDepthMajor) {
        const int first = work.column + blockIdx.x % Layout::kBlocksDown * (Layout::kSideColumns / 2);
        WL_UNROLL for (int side = 0; side < Config::kSides; ++side)
            ptx::prefetch_box(maps_.b_maps[side], origin<B>(args_.b[side], work, first, depth));
      }
      return false;
    });
  }

  WL_DEVICE void run() {
    Layout::for_each_tile(args_, [&](const Work& work) {
      if constexpr (A::kIndexed || kRagged) a_loader_.begin(args_, args_.a, work, work.row, work.row_end);
      if constexpr (kRagged) b_loader_.begin(args_, args_.b[0], work, work.column, args_.columns);
      find_scales(work);
      for (int depth = work.depth; depth < work.depth_end; depth += Layout::kDepth) fill_stage(work, depth);
      return true;
    });
  }

 private:
  template <class Format>
  static WL_DEVICE ptx::BoxOrigin origin(const Factor& factor, const Work& work, int first, int depth) {
    return Format::kMajor == kDepthMajor ? box_origin(factor.view, work, first, depth)
                                         : box_origin(factor.view, work, depth, first);
  }

  WL_DEVICE void fill_stage(const Work& work, int depth) {
    ptx::Barrier& full = cursor_.wait_until_empty(shared_.pipeline);
    const int stage = cursor_.stage();
    const bool partial = kRagged && depth + Layout::kDepth > work.depth_end;
    const bool a_by_threads = A::kIndexed || partial, b_by_threads = B::kIndexed || partial;
    if constexpr (Layout::kThreadsLoad) {
      if (a_by_threads) a_loader_.start(args_, args_.a, shared_.a[stage], depth, work.depth_end);
      if (b_by_threads) b_loader_.start(args_, args_.b[0], shared_.b[stage][0], depth, work.depth_end);
      copy_scales(stage, depth);
      if (A::kScaled || B::kScaled || a_by_threads || b_by_threads) full.include_own_copies();
      __syncwarp();
    }
    if (threadIdx.x >= kWarpSize) {
      if (lane_index() == 0) full.arrive();
    } else if (ptx::elect_one()) {
      full.arrive_expecting((a_by_threads ? 0 : sizeof shared_.a[0]) + (b_by_threads ? 0 : sizeof shared_.b[0]));
      if (!a_by_threads)
        load_boxes(shared_.a[stage], maps_.a_map, origin<A>(args_.a, work, work.row, depth), full,
                   Layout::kBlocksAcross);
      WL_UNROLL for (int side = 0; side < Config::kSides; ++side) {
        if (b_by_threads) break;
        load_boxes(shared_.b[stage][side], maps_.b_maps[side], origin<B>(args_.b[side], work, work.column, depth), full,
                   Layout::kBlocksDown);
      }
    }
    cursor_.advance();
  }

  /// Rows and columns outside the result borrow the scales of one inside.
  WL_DEVICE void find_scales(const Work& work) {
    const int thread = static_cast<int>(threadIdx.x);
    const auto first_scale = [&](const ScaleGrid& grid, int row) {
      return address_of<float>(grid.scales, work.batch, work.head, grid.block_row(work.batch, work.head, row));
    };
    WL_UNROLL for (int i = 0; A::kScaled && i < divide_up(Layout::kRows, kWarpgroupSize); ++i) {
      a_scales_[i] = first_scale(
          args_.a.grid,
          max(line_in_memory<A>(args_.a, work.row + thread + i * kWarpgroupSize, work.row_end, args_.rows), 0));
    }
    WL_UNROLL for (int i = 0; B::kScaled && i < divide_up(kBScales, kWarpgroupSize); ++i) {
      const int place = min(thread + i * kWarpgroupSize, kBScales - 1) * Layout::kScaleColumns;
      const ScaleGrid& grid = args_.b[place / Layout::kSideColumns].grid;
      b_scales_[i] = first_scale(grid, min(work.column + place % Layout::kSideColumns, args_.columns - 1));
      b_steps_[i] = grid.scales.column;
    }
  }

  WL_DEVICE void copy_scales(int stage, int depth) {
    const int thread = static_cast<int>(threadIdx.x);
    WL_UNROLL for (int i = 0; A::kScaled && i * kWarpgroupSize < Layout::kRows; ++i) {
      if (thread + i * kWarpgroupSize >= Layout::kRows) break;
      ptx::copy_word(shared_address(&shared_.a_scales[stage][thread + i * kWarpgroupSize]),
                     a_scales_[i] + depth / args_.a.grid.block_depth * args_.a.grid.scales.column, 4);
    }
    WL_UNROLL for (int i = 0; B::kScaled && i * kWarpgroupSize < kBScales; ++i) {
      if (thread + i * kWarpgroupSize >= kBScales) break;
      ptx::copy_word(shared_address(&shared_.b_scales[stage][thread + i * kWarpgroupSize]),
                     b_scales_[i] + depth / args_.b[0].grid.block_depth * b_steps_[i], 4);
    }
  }

  const HopperProductArguments& maps_;
  const ProductArguments& args_;
  typename Layout::Shared& shared_;
  Cursor<Config::kStages> cursor_;
  TileLoader<A, typename Layout::TileA, kWarpgroupSize> a_loader_;
  TileLoader<B, typename Layout::TileB, kWarpgroupSize> b_loader_;
  const float *a_scales_[2], *b_scales_[2];
  i64 b_steps_[2];
};

}  // namespace warploom::device
