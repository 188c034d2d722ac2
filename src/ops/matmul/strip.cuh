// Where a warp's 16 rows of sums belong.
#pragma once

#include "device/fragment.cuh"
#include "device/math.cuh"
#include "device/ptx/tma.cuh"
#include "ops/matmul/schedule.cuh"

namespace warploom::device {

struct Strip {
  int batch, head, first_row, row_end;
  int rows[2];  ///< The rows of the result that this thread holds; -1 for none.
  bool whole;

  /// The same for any line of the strip. The whole warp calls it.
  template <bool kScattered>
  WL_DEVICE int row_of(int line) const {
    if constexpr (!kScattered) return first_row + line < row_end ? first_row + line : -1;
    const int upper = __shfl_sync(~0U, rows[0], line % 8 * 4), lower = __shfl_sync(~0U, rows[1], line % 8 * 4);
    return line < 8 ? upper : lower;
  }
};

/// A map has size one along the axes on which its tensor repeats.
template <class Place>
WL_DEVICE ptx::BoxOrigin box_origin(const Strided& view, const Place& place, int line, int column) {
  return {column, line, view.head == 0 ? 0 : place.head, view.batch == 0 ? 0 : place.batch};
}

/// Also turns the sums that depend on a bad index to NaN.
template <class Config, class Sums>
WL_DEVICE Strip strip_for(const ProductArguments& args, const Work& work, int first_row, Sums& sums) {
  Strip strip{work.batch, work.head, first_row, work.row_end, {}, first_row + 16 <= work.row_end};
  bool bad[2];
  WL_UNROLL for (int half = 0; half < 2; ++half) {
    const int row = first_row + thread_row(half);
    const bool inside = row < work.row_end;
    const int target = Config::kScattered && inside ? args.scatter[row] : row;
    const bool bad_target = Config::kScattered && inside && !is_under(target, args.rows);
    const bool bad_source =
        Config::kGrouping == kGroupedRows && Config::A::kIndexed && inside && !is_under(args.a.index[row], args.rows);
    if (bad_target || bad_source) *args.error_flag = 1;
    strip.rows[half] = inside && !bad_target ? target : -1;
    bad[half] = work.poisoned || bad_source;
  }
  if constexpr (Config::kGrouping != kUngrouped && kSame<typename Config::Sum, float>) {
    if (__any_sync(~0U, bad[0] || bad[1]))
      sums.for_each([&](float& sum, int half, int) { sum = bad[half] ? not_a_number() : sum; });
  }
  return strip;
}

/// When the depth is split among blocks, each 16 x 16 sums wait here in the order of their registers.
template <class Config>
WL_DEVICE auto* partial_sums_at(const ProductArguments& args, int split, int matrix, int row, int column, int side) {
  const i64 strip =
      (i64{split} * args.matrices + matrix) * divide_up(args.rows, Config::kStripRows) + row / Config::kStripRows;
  const i64 block = (strip * divide_up(args.columns, 16) + column / 16) * Config::kSides + side;
  return static_cast<uint4*>(args.partial_sums) + block * 2 * kWarpSize + lane_index();
}

WL_DEVICE u32 bits_of(float sum) { return __float_as_uint(sum); }
WL_DEVICE u32 bits_of(int sum) { return sum; }

template <class Sum>
WL_DEVICE uint4 four_sums(const Sum* sums) {
  return {bits_of(sums[0]), bits_of(sums[1]), bits_of(sums[2]), bits_of(sums[3])};
}

template <class Sum>
WL_DEVICE void add_four_sums(Sum* sums, const uint4& others) {
  const Packed<Sum, 4> values{{others.x, others.y, others.z, others.w}};
  WL_UNROLL for (int i = 0; i < 4; ++i) sums[i] = math::add(sums[i], values[i]);
}

template <class Config, int kColumns, class Sums>
WL_DEVICE void store_partial_sums(const ProductArguments& args, const Sums& sums, const Work& work, int row,
                                  int first_column) {
  uint4* start =
      partial_sums_at<Config>(args, work.split, work.batch * args.heads.value + work.head, row, first_column, 0);
  WL_UNROLL for (int i = 0; i < Sums::kCount / 4; ++i) {
    const int column = i * 8 % kColumns, side = i * 8 / kColumns;
    if (first_column + column / 16 * 16 < args.columns)
      start[((column / 16 * Config::kSides + side) * 2 + i % 2) * kWarpSize] = four_sums(&sums.values[4 * i]);
  }
}

}  // namespace warploom::device
