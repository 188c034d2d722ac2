// Matmul on TMA and wgmma. Blocks are persistent: one warpgroup loads, and the others multiply and write. The loads of
// the next tile, and the stores of the last, run under the products.
#pragma once

#include "device/ptx/wgmma_shared.cuh"
#include "device/warpgroup_product.cuh"
#include "ops/matmul/hopper_producer.cuh"
#include "ops/matmul/prologue.cuh"

namespace warploom::device {

template <class Config>
class ProductConsumer {
  using Layout = HopperProductLayout<Config>;
  using A = typename Config::A;
  using B = typename Config::B;
  static constexpr int kColumns = Layout::kColumns, kStrips = Layout::kStrips;
  static constexpr bool kScalesEachColumn = B::kScaled && Layout::kScaleColumns == 1;
  /// What tensor cores add in.
  using Partial = Choose<kSame<typename A::Type, i8>, int, float>;

 public:
  WL_DEVICE ProductConsumer(const HopperProductArguments& args, typename Layout::Shared& shared, int warp)
      : args_(args.product),
        shared_(shared),
        writer_(args.product, shared.slots[warp], args.output_maps),
        group_row_(warp / 4 * kStrips * 64),
        warp_row_(group_row_ + warp % 4 * 16) {}

  WL_DEVICE void run() {
    Layout::for_each_tile(args_, [&](const Work& work) {
      const int blocks = divide_up(work.depth_end - work.depth, Layout::kDepth);
      // Rows past the end are multiplied too. Blocks that keep in step find each other's loads in L2.
      WL_UNROLL for (int strip = 0; strip < kStrips; ++strip) writer_.prefetch(work, work.row + warp_row_ + 64 * strip);
      Accumulator<kColumns, typename Config::Sum> sums[kStrips];
      if constexpr (Config::kPromotes && kStrips == 1 && kColumns <= 128 && !kScalesEachColumn) {
        sum_outside_in_turns(sums[0], blocks);
      } else if constexpr (Config::kPromotes) {
        sum_outside(sums, blocks);
      } else if constexpr (Config::kHasPrologue) {
        sum_with_prologue(sums, work);
      } else {
        sum_inside(sums, blocks);
      }
      WL_UNROLL for (int strip = 0; strip < kStrips; ++strip)
          writer_.run(sums[strip], work, work.row + warp_row_ + 64 * strip, work.column);
      return true;
    });
    writer_.finish();
  }

 private:
  WL_DEVICE void wait_for_stage() {
    cursor_.wait_until_full(shared_.pipeline);
    if constexpr (Layout::kThreadsWriteTiles) ptx::fence_for_async_readers();
  }

  WL_DEVICE void release(Cursor<Config::kStages>& cursor) {
    if constexpr (Layout::kBlocks == 1) {
      cursor.release(shared_.pipeline);
    } else {
      cursor.release(shared_.pipeline, Layout::kBlocks);
    }
  }

  /// Starts the products of one stage, for `N` columns from `column` on.
  template <int N>
  WL_DEVICE void multiply(Accumulator<N, Partial>& d, int strip, int column, bool accumulate) {
    constexpr bool kTransposeA = A::kMajor == kRowMajor, kTransposeB = B::kMajor == kRowMajor;
    const TileDescriptor a(shared_.a[cursor_.stage()]);
    const TileDescriptor b(shared_.b[cursor_.stage()][0]);
    const int row = group_row_ + 64 * strip;
    WL_UNROLL for (int k = 0; k < Layout::kDepth; k += Layout::kDepth / 4) {
      ptx::SharedWgmma<N, Partial>::template issue<typename A::Type, typename Layout::Right, kTransposeA, kTransposeB>(
          d.values, kTransposeA ? a.at(k, row) : a.at(row, k), kTransposeB ? b.at(k, column) : b.at(column, k),
          accumulate || k > 0);
    }
  }

  /// The whole sum stays in the tensor cores. One stage's products are always under way.
  template <class Sums>
  WL_DEVICE void sum_inside(Sums (&sums)[kStrips], int blocks) {
    WL_UNROLL for (int strip = 0; strip < kStrips; ++strip) {
      sums[strip].clear();
      pin(sums[strip]);
    }
    Cursor<Config::kStages> in_use = cursor_;
    WL_NO_UNROLL for (int block = 0; block < blocks; ++block) {
      wait_for_stage();
      ptx::fence_products();
      WL_UNROLL for (int strip = 0; strip < kStrips; ++strip) multiply(sums[strip], strip, 0, true);
      ptx::commit_products();
      cursor_.advance();
      ptx::wait_for_products<1>();
      if (block > 0) release(in_use);
    }
    ptx::wait_for_products<0>();
    WL_UNROLL for (int strip = 0; strip < kStrips; ++strip) pin(sums[strip]);
    if (blocks > 0) release(in_use);
  }

  /// The left factor passes through registers. One warpgroup prepares its own while the other multiplies.
  WL_DEVICE void sum_with_prologue(Accumulator<kColumns> (&sums)[kStrips], const Work& work) {
    using T = typename A::Type;
    Prologue<Config, Layout::kDepth> prologues[kStrips];
    WL_UNROLL for (int strip = 0; strip < kStrips; ++strip) {
      sums[strip].clear();
      prologues[strip].load(args_, work, work.row + warp_row_ + 64 * strip, work.depth);
    }
    WL_NO_UNROLL for (int depth = work.depth; depth < work.depth_end; depth += Layout::kDepth) {
      wait_for_stage();
      const TileDescriptor b(shared_.b[cursor_.stage()][0]);
      Operand<T, Layout::kDepth> left[kStrips];
      WL_UNROLL for (int strip = 0; strip < kStrips; ++strip) {
        const int row = warp_row_ + 64 * strip;
        WL_UNROLL for (int k = 0; k < Layout::kDepth; k += 16) {
          if constexpr (A::kMajor == kRowMajor) {
            load_transposed_step(left[strip].steps[k / 16], shared_.a[cursor_.stage()], row, k);
          } else {
            load_operand_step(left[strip].steps[k / 16], shared_.a[cursor_.stage()], row, k);
          }
        }
        prologues[strip].apply(left[strip].steps);
        prologues[strip].load(args_, work, work.row + row, depth + Layout::kDepth);
        pin(left[strip]);
        pin(sums[strip]);
      }
      ptx::fence_products();
      WL_UNROLL for (int i = 0; i < 4 * kStrips; ++i) {
        const int k = i % 4 * 16;
        ptx::Wgmma<kColumns>::template issue<T, B::kMajor == kRowMajor>(
            sums[i / 4].values, left[i / 4].steps[i % 4], B::kMajor == kRowMajor ? b.at(k, 0) : b.at(0, k), true);
      }
      ptx::commit_products();
      WL_UNROLL for (int strip = 0; strip < kStrips; ++strip) finish_products<0>(sums[strip], left[strip]);
      release(cursor_);
    }
  }

  /// The scales of one stage's sum, for each of a thread's rows. Those of single columns stay in shared memory.
  struct Factors {
    static constexpr int kCount = kScalesEachColumn ? 1 : kColumns / Layout::kScaleColumns;
    float values[2][kCount];
  };

  template <int N>
  WL_DEVICE void start_part(Accumulator<N, Partial>& part, Factors& factors, int strip, int column) {
    pin(part);
    ptx::fence_products();
    multiply(part, strip, column, false);
    ptx::commit_products();
    WL_UNROLL for (int half = 0; half < 2; ++half) {
      const float own = A::kScaled ? shared_.a_scales[cursor_.stage()][warp_row_ + 64 * strip + thread_row(half)] : 1;
      WL_UNROLL for (int i = 0; i < Factors::kCount; ++i) factors.values[half][i] =
          B::kScaled && !kScalesEachColumn ? own * shared_.b_scales[cursor_.stage()][i] : own;
    }
  }

  template <int N>
  WL_DEVICE void add_part(Accumulator<kColumns>& sums, const Accumulator<N, Partial>& part, const Factors& factors,
                          int first) const {
    WL_UNROLL for (int i = 0; i < N / 2; ++i) {
      const int half = part.half_of(i), column = first + part.column_of(i);
      const float factor = kScalesEachColumn
                               ? factors.values[half][0] * shared_.b_scales[cursor_.stage()][column + thread_column()]
                               : factors.values[half][column / Layout::kScaleColumns];
      sums.values[first / 2 + i] += part.values[i] * factor;
    }
  }

  /// Tensor cores truncate as they add, and keep only 14 bits of a sum of FP8. So each stage's sum is added, and
  /// scaled, outside them, while the other warpgroup multiplies.
  WL_DEVICE void sum_outside(Accumulator<kColumns> (&sums)[kStrips], int blocks) {
    constexpr int kPieces = kColumns > 128 ? 2 : 1, kWidth = kColumns / kPieces;
    WL_UNROLL for (int strip = 0; strip < kStrips; ++strip) sums[strip].clear();
    Accumulator<kWidth, Partial> part;
    WL_NO_UNROLL for (int block = 0; block < blocks; ++block) {
      wait_for_stage();
      WL_UNROLL for (int piece = 0; piece < kStrips * kPieces; ++piece) {
        const int strip = piece / kPieces, first = piece % kPieces * kWidth;
        const bool last = piece + 1 == kStrips * kPieces;
        Factors factors;
        start_part(part, factors, strip, first);
        finish_products<0>(part);
        if (last && !kScalesEachColumn) release_after_reads(cursor_);
        add_part(sums[strip], part, factors, first);
        if (last && kScalesEachColumn) release_after_reads(cursor_);
      }
    }
  }

  /// The other warpgroup alone cannot cover that in a small tile, which has registers for a second part under way.
  WL_DEVICE void sum_outside_in_turns(Accumulator<kColumns>& sums, int blocks) {
    sums.clear();
    Accumulator<kColumns, Partial> parts[2];
    Factors factors[2];
    Cursor<Config::kStages> in_use = cursor_;
    const auto start = [&](int which) {
      wait_for_stage();
      start_part(parts[which], factors[which], 0, 0);
      cursor_.advance();
    };
    const auto add = [&](int which) {
      pin(parts[which]);
      release_after_reads(in_use);
      add_part(sums, parts[which], factors[which], 0);
    };
    // The assembler cannot follow a part from one round of a loop into the next, so rounds are runs of stages.
    WL_UNROLL for (int level = 0; level < 3; ++level) {
      const int run = level == 0 ? 16 : level == 1 ? 4 : 1;
      WL_NO_UNROLL for (; blocks >= run; blocks -= run) {
        start(0);
        WL_UNROLL for (int i = 1; i < run; ++i) {
          start(i % 2);
          ptx::wait_for_products<1>();
          add(1 - i % 2);
        }
        ptx::wait_for_products<0>();
        add(1 - run % 2);
      }
    }
  }

  WL_DEVICE void release_after_reads(Cursor<Config::kStages>& cursor) {
    if constexpr (A::kScaled || B::kScaled) __syncwarp();
    release(cursor);
  }

  const ProductArguments& args_;
  typename Layout::Shared& shared_;
  typename Layout::Writer writer_;
  int group_row_, warp_row_;
  Cursor<Config::kStages> cursor_;
};

extern "C" __global__ void __launch_bounds__(HopperProductLayout<Config>::kThreads, 1)
    WL_KERNEL_NAME(const __grid_constant__ HopperProductArguments args) {
  using Layout = HopperProductLayout<Config>;
  auto& shared = shared_memory<Layout::Shared>();
  const int warp = warp_index();
  if (threadIdx.x == kWarpSize) {
    shared.pipeline.init(4 * Layout::kWarpgroups * Layout::kBlocks,
                         Layout::kLoadingWarps == 1 ? 1 : 1 + Layout::kLoadingWarps);
    ptx::Barrier::fence_init();
  }
  if (threadIdx.x == 0) {
    ptx::prefetch_map(args.a_map);
    WL_UNROLL for (int side = 0; side < Config::kSides; ++side) ptx::prefetch_map(args.b_maps[side]);
  }
  if constexpr (Layout::kBlocks > 1) {
    ptx::cluster_sync();
  } else {
    __syncthreads();
  }
  ptx::wait_for_previous_kernel();

  if (warp < Layout::kProducerWarps) {
    if constexpr (Layout::kThreads > 256) ptx::shrink_registers<Config::kProducerRegisters>();
    if (warp < Layout::kLoadingWarps) ProductProducer<Config>(args, shared).run(warp);
  } else {
    if constexpr (Layout::kThreads > 256) ptx::grow_registers<Config::kConsumerRegisters>();
    ProductConsumer<Config>(args, shared, warp - Layout::kProducerWarps).run();
  }
  // A block's barriers must outlive its partner's last release.
  if constexpr (Layout::kBlocks > 1) {
    ptx::cluster_arrive_relaxed();
    ptx::cluster_wait();
  }
}

}  // namespace warploom::device
