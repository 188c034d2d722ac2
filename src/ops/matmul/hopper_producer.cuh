// Fills the Hopper kernel's ring. The copy engine takes what it can. Threads widen quantised weights, and copy scales,
// gathered rows, and the last block of a group's depth, which must not run into the next group.
#pragma once

#include "ops/matmul/hopper_widener.cuh"
#include "ops/matmul/loader.cuh"

namespace warploom::device {

/// Copies the float32 scales that the sums of each stage are multiplied by. One warp takes those of each factor.
template <class Config, bool kRight>
class SumScales {
  using Layout = HopperProductLayout<Config>;
  using Format = Choose<kRight, typename Config::B, typename Config::A>;
  static constexpr int kCount = !Layout::kScalesSums || !Format::kScaled ? 0
                                : kRight                                 ? Layout::kColumns / Layout::kScaleColumns
                                                                         : Layout::kRows;

 public:
  static WL_DEVICE bool belongs_to(int warp) { return kCount > 0 && warp == (kRight ? 2 : 1); }

  /// Rows and columns outside the result borrow the scales of one inside.
  static WL_DEVICE void begin(const float* (&rows)[8], const ProductArguments& args, const Work& work) {
    WL_UNROLL for (int i = 0; i < kCount; i += kWarpSize) {
      const int line =
          kRight ? min(work.column + column(i) % Layout::kSideColumns, args.columns - 1)
                 : max(line_in_memory<Format>(args.a, work.row + i + lane_index(), work.row_end, args.rows), 0);
      const ScaleGrid& own = grid(args, i);
      rows[i / kWarpSize] = ptx::computed_now(
          address_of<float>(own.scales, work.batch, work.head, own.block_row(work.batch, work.head, line)));
    }
  }

  static WL_DEVICE void copy(const float* (&rows)[8], const ProductArguments& args, float* target, int depth) {
    const int block = depth / (kRight ? args.b[0] : args.a).grid.block_depth;
    WL_UNROLL for (int i = 0; i < kCount; i += kWarpSize) {
      if (kCount % kWarpSize == 0 || i + lane_index() < kCount)
        ptx::copy_word(shared_address(target + i + lane_index()),
                       rows[i / kWarpSize] + block * grid(args, i).scales.column, 4);
    }
  }

 private:
  static WL_DEVICE int column(int i) { return min(i + lane_index(), kCount - 1) * Layout::kScaleColumns; }
  static WL_DEVICE const ScaleGrid& grid(const ProductArguments& args, int i) {
    return kRight ? args.b[Config::kSides == 1 ? 0 : column(i) / Layout::kSideColumns].grid : args.a.grid;
  }
};

template <class Config>
class ProductProducer {
  using Layout = HopperProductLayout<Config>;
  using A = typename Config::A;
  using B = typename Config::B;
  using LeftScales = SumScales<Config, false>;
  using RightScales = SumScales<Config, true>;
  static constexpr bool kRagged = Config::kGrouping == kGroupedDepth;
  static constexpr int kThreads = Layout::kLoadingWarps * kWarpSize;

 public:
  WL_DEVICE ProductProducer(const HopperProductArguments& args, typename Layout::Shared& shared)
      : maps_(args), args_(args.product), shared_(shared), widener_(args.product, shared) {}

  WL_DEVICE void run(int warp) {
    Layout::for_each_tile(args_, [&](const Work& work) {
      if (work.depth == work.depth_end) return true;
      if constexpr (A::kIndexed || kRagged) a_loader_.begin(args_, args_.a, work, work.row, work.row_end);
      if constexpr (kRagged) b_loader_.begin(args_, args_.b[0], work, work.column, args_.columns);
      if constexpr (Layout::kWidens) widener_.begin(work);
      if (LeftScales::belongs_to(warp)) LeftScales::begin(scale_rows_, args_, work);
      if (RightScales::belongs_to(warp)) RightScales::begin(scale_rows_, args_, work);
      WL_NO_UNROLL for (int depth = work.depth; depth < work.depth_end; depth += Layout::kDepth)
          fill_stage(work, depth, warp);
      return true;
    });
  }

 private:
  template <class Format>
  static WL_DEVICE ptx::BoxOrigin origin(const Factor& factor, const Work& work, int first, int depth) {
    return Format::kMajor == kDepthMajor ? box_origin(factor.view, work, first, depth)
                                         : box_origin(factor.view, work, depth, first);
  }

  WL_DEVICE void fill_stage(const Work& work, int depth, int warp) {
    ptx::Barrier& full = cursor_.wait_until_empty(shared_.pipeline);
    const int stage = cursor_.stage();
    const bool partial = kRagged && depth + Layout::kDepth > work.depth_end;
    const bool a_by_threads = A::kIndexed || partial, b_by_threads = B::kIndexed || partial;
    if (warp == 0 && ptx::elect_one()) start_boxes(work, depth, full, !a_by_threads, !b_by_threads && !Layout::kWidens);
    if constexpr (Layout::kLoadingWarps > 1) {
      const bool copies_scales = LeftScales::belongs_to(warp) || RightScales::belongs_to(warp);
      if constexpr (A::kIndexed || kRagged) {
        if (a_by_threads) a_loader_.start(args_, args_.a, shared_.a[stage], depth, work.depth_end);
      }
      if constexpr (kRagged) {
        if (b_by_threads) b_loader_.start(args_, args_.b[0], shared_.b[stage][0], depth, work.depth_end);
      }
      if (LeftScales::belongs_to(warp)) LeftScales::copy(scale_rows_, args_, shared_.a_scales[stage], depth);
      if (RightScales::belongs_to(warp)) RightScales::copy(scale_rows_, args_, shared_.b_scales[stage], depth);
      if (copies_scales || a_by_threads || b_by_threads) full.include_own_copies();
      if constexpr (Layout::kWidens) widener_.fill(shared_.b[stage], depth, work.depth_end);
      __syncwarp();
      if (lane_index() == 0) full.arrive();
    }
    cursor_.advance();
  }

  WL_DEVICE void start_boxes(const Work& work, int depth, ptx::Barrier& full, bool loads_a, bool loads_b) {
    const int stage = cursor_.stage();
    const int rows =
        lines_to_load < A::kMajor == kDepthMajor && !Config::kHasPrologue > (args_.rows - work.row, Layout::kRows);
    const int columns = lines_to_load<B::kMajor == kDepthMajor>(args_.columns - work.column, Layout::kSideColumns);
    full.arrive_expecting(128 * ((loads_a ? rows : 0) + (loads_b ? columns * Config::kSides : 0)));
    const auto load = [&](auto& tile, int lines, const TensorMap& whole, const TensorMap& last, ptx::BoxOrigin at,
                          int sharers) {
      if (128 * lines == sizeof tile) {
        load_boxes(tile, whole, at, full, sharers);
      } else if (lines > 0) {
        ptx::load_box(shared_address(&tile), last, at, full);
      }
    };
    if (loads_a)
      load(shared_.a[stage], rows, maps_.a_map, maps_.last_rows_map, origin<A>(args_.a, work, work.row, depth),
           Layout::kBlocksAcross);
    WL_UNROLL for (int side = 0; side < Config::kSides && loads_b; ++side) {
      load(shared_.b[stage][side], columns, maps_.b_maps[side], maps_.last_columns_maps[side],
           origin<B>(args_.b[side], work, work.column, depth), Layout::kBlocksDown);
    }
  }

  /// The copy engine is slow to make lines that are not there, so a last tile has a shorter box where it can.
  template <bool kCanShorten>
  static WL_DEVICE int lines_to_load(int left, int whole) {
    return kCanShorten && Config::kGrouping == kUngrouped ? clamp(left, 0, whole) : whole;
  }

  const HopperProductArguments& maps_;
  const ProductArguments& args_;
  typename Layout::Shared& shared_;
  Cursor<Config::kStages> cursor_;
  TileLoader<A, typename Layout::TileA, kThreads> a_loader_;
  TileLoader<B, typename Layout::TileB, kThreads> b_loader_;
  const float* scale_rows_[8];
  Widener<Config> widener_;
};

}  // namespace warploom::device
