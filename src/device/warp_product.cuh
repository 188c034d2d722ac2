#pragma once

#include "device/tile.cuh"

// Products on mma.sync, for every GPU. A warp works on `kStrips` strips of 16 rows.
namespace warploom::device {

/// Floats as the sum of two TF32 values each. Three products of the parts keep float32's precision.
template <int kCount>
struct SplitFloats {
  u32 high[kCount], low[kCount];

  WL_DEVICE void set(int i, float value) {
    high[i] = __float_as_uint(value) & 0xffffe000U;
    low[i] = __float_as_uint(value - __uint_as_float(high[i])) + 0x1000U;  // The product drops 13 bits: round for it.
  }
};

/// Tensor cores truncate when they add, so a long sum is kept outside them.
WL_DEVICE void add_split_product(float* d, const SplitFloats<4>& a, float b0, float b1) {
  SplitFloats<2> b;
  b.set(0, b0);
  b.set(1, b1);
  float part[4] = {};
  ptx::mma<float>(part, a.low, b.high[0], b.high[1]);
  ptx::mma<float>(part, a.high, b.low[0], b.low[1]);
  ptx::mma<float>(part, a.high, b.high[0], b.high[1]);
  WL_UNROLL for (int i = 0; i < 4; ++i) d[i] += part[i];
}

/// d += a b^T, for the rows of `a` from `first_row` on.
template <int kStrips, int N, class Sum, class TileA, class TileB>
WL_DEVICE void multiply_transposed(Accumulator<N, Sum> (&d)[kStrips], TileA& a, int first_row, TileB& b) {
  using T = typename TileB::Element;
  constexpr int kStepColumns = 2 * TileB::kChunkColumns;
  const int lane = lane_index();
  _Pragma("unroll (kSame<T, float> ? 1 : 16)") for (int column = 0; column < TileB::kColumns; column += kStepColumns) {
    u32 left[kStrips][4];
    WL_UNROLL for (int strip = 0; strip < kStrips; ++strip)
        load_operand_step(left[strip], a, first_row + 16 * strip, column);
    WL_UNROLL for (int n = 0; n < N; n += 16) {
      u32 right[4];
      ptx::load_matrices(
          right, shared_address(b.chunk(n + lane % 8 + lane / 16 * 8, column + lane / 8 % 2 * TileB::kChunkColumns)));
      WL_UNROLL for (int i = 0; i < 2 * kStrips; ++i) {
        const int strip = i / 2, side = i % 2;
        Sum* out = &d[strip].values[n / 2 + 4 * side];
        if constexpr (kSame<T, float>) {
          SplitFloats<4> parts;
          WL_UNROLL for (int j = 0; j < 4; ++j) parts.set(j, __uint_as_float(left[strip][j]));
          add_split_product(out, parts, __uint_as_float(right[2 * side]), __uint_as_float(right[2 * side + 1]));
        } else {
          ptx::mma<T>(out, left[strip], right[2 * side], right[2 * side + 1]);
        }
      }
    }
  }
}

/// d += a b, with `a` rounded to the type of `b`, for the columns of `b` from `first_column` on.
template <int kStrips, int N, int K, class Tile>
WL_DEVICE void multiply(Accumulator<N> (&d)[kStrips], const Accumulator<K> (&a)[kStrips], Tile& b,
                        int first_column = 0) {
  using T = typename Tile::Element;
  const int lane = lane_index();
  if constexpr (kSame<T, float>) {
    WL_UNROLL for (int i = 0; i < kStrips * K / 8; ++i) {
      const int strip = i % kStrips, k = i / kStrips * 8;
      // The product wants columns t and t + 4 where a thread has 2t and 2t + 1; b's rows are reordered to match.
      SplitFloats<4> parts;
      WL_UNROLL for (int j = 0; j < 4; ++j) parts.set(j, a[strip].values[k / 2 + j % 2 * 2 + j / 2]);
      WL_UNROLL for (int n = 0; n < N; n += 8) {
        add_split_product(&d[strip].values[n / 2], parts, b.elements[k + thread_column()][first_column + n + lane / 4],
                          b.elements[k + thread_column() + 1][first_column + n + lane / 4]);
      }
    }
  } else {
    Operand<T, K> left[kStrips];
    WL_UNROLL for (int strip = 0; strip < kStrips; ++strip) left[strip].round_from(a[strip]);
    WL_UNROLL for (int i = 0; i < K / 16 * (N / 16); ++i) {
      const int step = i / (N / 16), n = i % (N / 16) * 16;
      u32 right[4];
      ptx::load_matrices_transposed(right,
                                    shared_address(b.chunk(16 * step + lane % 16, first_column + n + lane / 16 * 8)));
      WL_UNROLL for (int strip = 0; strip < kStrips; ++strip) {
        ptx::mma<T>(&d[strip].values[n / 2], left[strip].steps[step], right[0], right[1]);
        ptx::mma<T>(&d[strip].values[n / 2 + 4], left[strip].steps[step], right[2], right[3]);
      }
    }
  }
}

/// d += a b for 8-bit codes, with each row of the product times its factor. Of each 16 columns a thread gets four
/// adjacent ones, until `restore_columns`.
template <int N, class Weight, int K, class Tile>
WL_DEVICE void multiply_codes(Accumulator<N>& d, const Operand<Weight, K>& a, Tile& b, const float (&factors)[2]) {
  using T = typename Tile::Element;
  WL_UNROLL for (int n = 0; n < N; n += 16) {
    Choose<kSame<T, i8>, int, float> even[4] = {}, odd[4] = {};
    WL_UNROLL for (int step = 0; step < K / 32; ++step) {
      // A thread gets two rows of two columns from each matrix.
      u32 in[4];
      ptx::load_matrices_transposed(in, shared_address(b.chunk(32 * step + lane_index(), n)));
      ptx::mma<Weight, T>(even, a.steps[step], __byte_perm(in[0], in[1], 0x6420), __byte_perm(in[2], in[3], 0x6420));
      ptx::mma<Weight, T>(odd, a.steps[step], __byte_perm(in[0], in[1], 0x7531), __byte_perm(in[2], in[3], 0x7531));
    }
    WL_UNROLL for (int i = 0; i < 8; ++i) {
      const int half = d.half_of(i), place = 2 * half + i / 4;
      const auto sum = static_cast<float>((i % 2 == 0 ? even : odd)[place]);
      d.values[n / 2 + i] = fmaf(sum, factors[half], d.values[n / 2 + i]);
    }
  }
}

template <int N>
WL_DEVICE void restore_columns(Accumulator<N>& d) {
  const int lane = lane_index(), source = lane / 4 * 4 + lane % 4 / 2;
  WL_UNROLL for (int i = 0; i < N / 4; ++i) {
    float* pair = &d.values[i / 4 * 8 + i % 4];
    const float first = pair[0], second = pair[4];
    WL_UNROLL for (int side = 0; side < 2; ++side) {
      const float low = __shfl_sync(~0U, first, source + 2 * side), high = __shfl_sync(~0U, second, source + 2 * side);
      pair[4 * side] = lane % 2 == 0 ? low : high;
    }
  }
}

}  // namespace warploom::device
