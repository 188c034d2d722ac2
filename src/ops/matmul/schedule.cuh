// Which tile of the result a block makes next.
#pragma once

#include "device/block_scan.cuh"
#include "ops/matmul/arguments.cuh"

namespace warploom::device {

struct Work {
  int batch, head, split;
  int row, row_end, column;
  int depth, depth_end;
  bool poisoned;  ///< It depends on a bad offset or index.
};

WL_DEVICE bool is_under(int value, int limit) { return static_cast<u32>(value) < static_cast<u32>(limit); }

/// Numbers tiles of `kRows` by `kColumns`. A whole warp calls `find`, with rising numbers.
template <Grouping kGrouping, int kRows, int kColumns>
class Schedule {
 public:
  explicit WL_DEVICE Schedule(const ProductArguments& args) : args_(args), across_(divide_up(args.columns, kColumns)) {
    if constexpr (kGrouping != kUngrouped) {
      const int limit = kGrouping == kGroupedRows ? args.rows : args.depth;
      bool bad = false;
      for (int group = lane_index(); group < args.matrices; group += kWarpSize)
        bad |= args.ends[group] < start_of(group) || args.ends[group] > limit;
      bad_ends_ = __any_sync(~0U, bad);
      if (bad_ends_) *args.error_flag = 1;
    }
    if constexpr (kGrouping == kGroupedRows) read_groups(0);
  }

  WL_DEVICE bool find(int number, Work& work) {
    work = {.row_end = args_.rows, .depth_end = args_.depth, .poisoned = bad_ends_};
    if constexpr (kGrouping == kGroupedRows) {
      if (!find_group(number, work)) return false;
    } else {
      const int in_matrix = divide_up(args_.rows, kRows) * across_;
      int matrix = number / in_matrix;
      number -= matrix * in_matrix;
      if (matrix >= args_.matrices * args_.splits) return false;
      if (args_.splits > 1) {
        work.split = matrix / args_.matrices;
        matrix -= work.split * args_.matrices;
        work.depth = work.split * args_.split_depth;
        work.depth_end = work.depth + min(args_.split_depth, args_.depth - work.depth);
      }
      work.batch = matrix / args_.heads;
      work.head = matrix % args_.heads;
      if constexpr (kGrouping == kGroupedDepth) limit_depth(work);
    }
    const int down = divide_up(work.row_end - work.row, kRows),
              tallest = kGrouping == kGroupedRows ? divide_up(down, divide_up(down, args_.band)) : args_.band;
    const int band = number / (tallest * across_);
    const int height = min(tallest, down - band * tallest), in_band = number - band * tallest * across_;
    const int column = in_band / height;
    work.row += (band * tallest + in_band - column * height) * kRows;
    // Every other band runs backward, to begin with what the last left in L2.
    work.column = (band % 2 == 0 ? column : across_ - 1 - column) * kColumns;
    return true;
  }

 private:
  WL_DEVICE int start_of(int group) const { return group == 0 ? 0 : args_.ends[group - 1]; }

  /// Each lane takes a group. The rows after the last one, or all if the offsets are bad, form one more, with no depth.
  WL_DEVICE void read_groups(int tiles_before) {
    const int group = first_group_ + lane_index(), groups = args_.matrices;
    start_ = group > groups || (bad_ends_ && group < groups) ? args_.rows : bad_ends_ ? 0 : start_of(group);
    end_ = group >= groups || bad_ends_ ? args_.rows : args_.ends[group];
    tiles_through_ = tiles_before + warp_inclusive_sum(divide_up(end_ - start_, kRows) * across_);
  }

  /// Makes `number` count within the group.
  WL_DEVICE bool find_group(int& number, Work& work) {
    for (int known = __shfl_sync(~0U, tiles_through_, 31); number >= known;
         known = __shfl_sync(~0U, tiles_through_, 31)) {
      if (first_group_ + kWarpSize > args_.matrices) return false;
      first_group_ += kWarpSize;
      read_groups(known);
    }
    const int lane = __popc(__ballot_sync(~0U, tiles_through_ <= number));
    work.head = first_group_ + lane;
    work.row = __shfl_sync(~0U, start_, lane);
    work.row_end = __shfl_sync(~0U, end_, lane);
    if (work.head == args_.matrices) work.depth_end = 0;
    number -= __shfl_sync(~0U, tiles_through_, lane) - divide_up(work.row_end - work.row, kRows) * across_;
    return true;
  }

  WL_DEVICE void limit_depth(Work& work) const {
    work.depth = warp_uniform(bad_ends_ ? 0 : start_of(work.head));
    work.depth_end = warp_uniform(bad_ends_ ? 0 : args_.ends[work.head]);
    const IntVector &left = args_.a.index, &right = args_.b[0].index;
    if (!left && !right) return;
    bool bad = false;
    for (int i = work.depth + lane_index(); i < work.depth_end; i += kWarpSize)
      bad |= (left && !is_under(left[i], args_.depth)) || (right && !is_under(right[i], args_.depth));
    if (bad) *args_.error_flag = 1;
    work.poisoned |= __any_sync(~0U, bad);
  }

  const ProductArguments& args_;
  int across_;
  bool bad_ends_ = false;
  int first_group_ = 0, start_ = 0, end_ = 0, tiles_through_ = 0;
};

}  // namespace warploom::device
