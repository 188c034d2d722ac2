// One warp's products over 64 bytes of depth, on mma.sync. Quantised weights become numbers only in registers, and
// scales multiply the sums, so nothing is rounded.
#pragma once

#include "ops/matmul/prologue.cuh"
#include "ops/matmul/warp_layout.cuh"

namespace warploom::device {

template <class Config>
class WarpStep {
  using Layout = WarpProductLayout<Config>;
  using A = typename Config::A;
  using B = typename Config::B;
  using T = typename Layout::T;
  using Weights = typename Layout::Weights;
  using Partial = Choose<kSame<T, i8>, int, float>;
  static constexpr int kStrips = Layout::kStrips, kProductDepth = 32 / sizeof(T),
                       kProducts = Layout::kStepDepth / kProductDepth;
  /// A product mixes the 32 nibbles of a chunk, so shorter runs have their scales applied to the values.
  static constexpr bool kScalesValues = Layout::kWidens && Layout::kPerElement == 2 && Layout::kSpan < 32;
  static constexpr bool kSumsOutside = (A::kScaled || B::kScaled || Config::kPromotes) && !kScalesValues;
  static constexpr int kSpanProducts = kScalesValues ? kProducts : Layout::kSpan / kProductDepth;

 public:
  /// The warp's first row and column in the tile, and the step's first depth in the stage.
  WL_DEVICE WarpStep(typename Layout::Stage& stage, typename Layout::StageScales& scales, int row, int column,
                     int depth)
      : stage_(stage), scales_(scales), row_(row), column_(column), depth_(depth) {}

  WL_DEVICE void add_to(typename Layout::Sums (&sums)[kStrips], const ProductArguments& args, const Work& work,
                        int stage_depth) {
    if constexpr (Config::kFullFloats) {
      add_floats(sums);
    } else {
      WL_UNROLL for (int i = 0; i < kStrips * kProducts; ++i) load_left(i / kProducts, i % kProducts);
      if constexpr (Config::kHasPrologue) {
        WL_UNROLL for (int strip = 0; strip < kStrips; ++strip) {
          Prologue<Config, Layout::kStepDepth> prologue;
          prologue.load(args, work, work.row + row_ + 16 * strip, stage_depth + depth_);
          prologue.apply(left_[strip]);
        }
      }
      WL_UNROLL for (int i = 0; i < Layout::Sums::kCount / 4; ++i) {
        const int side = i * 8 / Layout::kWarpColumns, column = column_ + i * 8 % Layout::kWarpColumns;
        u32 words[4];
        load_right(words, side, column);
        WL_UNROLL for (int first = 0; first < kProducts; first += kSpanProducts)
            add_span(sums, 4 * i, words, first, side, column);
      }
    }
  }

 private:
  /// A tile of fewer than 16 rows repeats them.
  WL_DEVICE u32 row_at(int strip, u32 line) const { return row_ + 16 * strip + line % min(Layout::kRows, 16); }
  WL_DEVICE int span_of(int product) const { return depth_ / Layout::kSpan + product * kProductDepth / Layout::kSpan; }

  /// Any order of the depth will do that both factors agree on. With quantised weights it is that of their codes.
  WL_DEVICE void load_left(int strip, int product) {
    const u32 lane = lane_index(), depth = depth_ + product * kProductDepth;
    u32(&left)[4] = left_[strip][product];
    if constexpr (A::kMajor == kRowMajor) {
      load_transposed_step(left, stage_.a, row_ + 16 * strip, depth);
    } else if constexpr (!Layout::kWidens) {
      ptx::load_matrices(
          left, shared_address(stage_.a.chunk(row_at(strip, lane % 16), depth + lane / 16 * (kProductDepth / 2))));
      WL_UNROLL for (int i = 0; i < 4; ++i) left[i] = rounded(left[i]);
    } else {
      WL_UNROLL for (int half = 0; half < 2; ++half) {
        const u32 row = row_at(strip, thread_row(half));
        if constexpr (Layout::kPerElement == 1) {
          const uint2 four = reinterpret_cast<const uint2*>(stage_.a.chunk(row, depth + lane % 4 / 2 * 8))[lane % 2];
          left[half] = four.x, left[2 + half] = four.y;
        } else {
          const uint4 eight = *stage_.a.chunk(row, depth_ + product / 2 * 32 + lane % 4 * 8);
          const u32 low = product % 2 == 0 ? eight.x : eight.y, high = product % 2 == 0 ? eight.z : eight.w;
          left[half] = __byte_perm(low, high, 0x5410), left[2 + half] = __byte_perm(low, high, 0x7632);
        }
      }
    }
  }

  /// Four chunks along the depth, for 8 columns.
  WL_DEVICE void load_right(u32 (&words)[4], int side, int column) {
    const u32 lane = lane_index();
    typename Layout::TileB& tile = stage_.b[side];
    if constexpr (B::kMajor == kRowMajor) {
      ptx::load_matrices_transposed(words, shared_address(tile.chunk(depth_ + lane, column)));
    } else {
      ptx::load_matrices(words, shared_address(tile.chunk(
                                    column + lane % 8, depth_ / Layout::kPerElement + lane / 8 * tile.kChunkColumns)));
    }
  }

  /// A TF32 product would truncate.
  static WL_DEVICE u32 rounded(u32 word) {
    return kSame<T, float> && fabsf(__uint_as_float(word)) < 0x1.ffcp127F ? word + 0x1000 : word;
  }

  WL_DEVICE u32 right_register(const u32 (&words)[4], int product, int which, int side, int column) const {
    const int number = 2 * product + which, own = column + lane_index() / 4;
    if constexpr (!Layout::kWidens) {
      return rounded(words[number]);
    } else {
      const int span = kScalesValues ? span_of(product / 2 * 2) + lane_index() % 4 / 2 : span_of(product);
      const u32 offset = B::kHasZeros ? scales_.b[side].offsets[span][own] : Weights::offset_for(kUsualZero<B>);
      const u32 pair = Weights::pair(words[number / Weights::kPairs], number % Weights::kPairs, offset);
      if constexpr (!kScalesValues) return pair;
      const float scale = scales_.b[side].scales[span][own];
      return multiply_pairs<T>(pair, pack<T>(scale, scale));
    }
  }

  static WL_DEVICE void multiply(Partial* sums, const u32 (&left)[4], u32 low, u32 high) {
    if constexpr (kIsFp8<T> && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ < 1204) {
      // These compilers have no mma.sync for FP8.
      WL_UNROLL for (int i = 0; i < 2; ++i) {
        u32 halves[4];
        WL_UNROLL for (int j = 0; j < 4; ++j) halves[j] = Widening<A, f16>::pair(left[j], i, 0);
        ptx::mma<f16>(sums, halves, Widening<B, f16>::pair(low, i, 0), Widening<B, f16>::pair(high, i, 0));
      }
    } else {
      ptx::mma<T, Choose<Layout::kWidens, T, typename B::Type>>(sums, left, low, high);
    }
  }

  template <class Sums>
  WL_DEVICE void add_span(Sums (&sums)[kStrips], int at, const u32 (&words)[4], int first, int side, int column) {
    Partial parts[kStrips][4];
    WL_UNROLL for (int i = 0; i < 4 * kStrips; ++i) parts[i / 4][i % 4] =
        kSumsOutside ? 0 : sums[i / 4].values[at + i % 4];
    WL_UNROLL for (int product = first; product < first + kSpanProducts; ++product) {
      const u32 low = right_register(words, product, 0, side, column),
                high = right_register(words, product, 1, side, column);
      WL_UNROLL for (int strip = 0; strip < kStrips; ++strip) multiply(parts[strip], left_[strip][product], low, high);
    }
    WL_UNROLL for (int i = 0; i < 4 * kStrips; ++i) {
      auto& sum = sums[i / 4].values[at + i % 4];
      if constexpr (kSumsOutside) {
        float factor = B::kScaled ? scales_.b[side].scales[span_of(first)][column + thread_column() + i % 2] : 1;
        if constexpr (A::kScaled) factor *= scales_.a.scales[span_of(first)][row_at(i / 4, thread_row(i / 2 % 2))];
        sum = fmaf(parts[i / 4][i % 4], factor, sum);
      } else {
        sum = parts[i / 4][i % 4];
      }
    }
  }

  template <class Format, class Tile>
  static WL_DEVICE Packed<float, 4> four_floats(Tile& tile, u32 line, u32 depth) {
    Packed<float, 4> four;
    if constexpr (Format::kMajor == kDepthMajor) {
      four.load(reinterpret_cast<const float*>(tile.chunk(line, depth)));
    } else {
      WL_UNROLL for (int i = 0; i < 4; ++i) four.words[i] =
          reinterpret_cast<const u32*>(tile.chunk(depth + i, line / 4 * 4))[line % 4];
    }
    return four;
  }

  /// float32 needs no tensor cores when memory is the limit.
  WL_DEVICE void add_floats(typename Layout::Sums (&sums)[kStrips]) {
    constexpr int kHalves = Layout::kRows > 8 ? 2 : 1;
    _Pragma("unroll 2") for (int depth = depth_; depth < depth_ + Layout::kStepDepth; depth += 4) {
      Packed<float, 4> left[kStrips * kHalves];
      WL_UNROLL for (int i = 0; i < kStrips * kHalves; ++i) left[i] =
          four_floats<A>(stage_.a, row_at(i / kHalves, thread_row(i % kHalves)), depth);
      WL_UNROLL for (int j = 0; j < Layout::Sums::kCount / 2; ++j) {
        const int place = j / 2 * 8 + j % 2;
        const auto right = four_floats<B>(stage_.b[place / Layout::kWarpColumns],
                                          column_ + place % Layout::kWarpColumns + thread_column(), depth);
        WL_UNROLL for (int i = 0; i < kStrips * kHalves; ++i) {
          float& sum = sums[i / kHalves].values[j / 2 * 4 + i % kHalves * 2 + j % 2];
          WL_UNROLL for (int k = 0; k < 4; ++k) sum = fmaf(left[i][k], right[k], sum);
        }
      }
    }
  }

  typename Layout::Stage& stage_;
  typename Layout::StageScales& scales_;
  int row_, column_, depth_;
  u32 left_[kStrips][kProducts][4];
};

}  // namespace warploom::device
