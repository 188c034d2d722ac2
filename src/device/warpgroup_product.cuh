#pragma once

#include "device/ptx/wgmma.cuh"
#include "device/tile.cuh"

// Asynchronous products on wgmma. A warpgroup works on 64 rows, 16 a warp. Each `start_` call commits one group, and
// its registers and tiles must be left alone until `finish_products`.
namespace warploom::device {

/// How wgmma finds a swizzled tile.
template <class Tile>
class TileDescriptor {
 public:
  // In units of 16 bytes: the address, and at bit 16 the distance between panels.
  explicit WL_DEVICE TileDescriptor(const Tile& tile)
      : low_((shared_address(&tile) & 0x3ffff) >> 4 | Tile::kPanelBytes >> 4 << 16) {}

  /// `row` is a multiple of 8, and `column` starts a chunk.
  WL_DEVICE u64 at(int row, int column) const {
    // The distance between groups of 8 rows, and the swizzle.
    constexpr u64 kSwizzle = Tile::kRowChunks == 8 ? 1 : Tile::kRowChunks == 4 ? 2 : 3;
    constexpr u64 kHigh = 8 * Tile::kRowChunks | kSwizzle << 30;
    const int chunks = column / Tile::kPanelColumns * (Tile::kPanelBytes / 16) + row * Tile::kRowChunks +
                       column % Tile::kPanelColumns / Tile::kChunkColumns;
    return kHigh << 32 | (low_ + chunks);
  }

 private:
  u32 low_;
};

template <int N, class Value>
WL_DEVICE void pin(Accumulator<N, Value>& accumulator) {
  WL_UNROLL for (int i = 0; i < N / 2; ++i) ptx::pin(accumulator.values[i]);
}

template <class T, int K>
WL_DEVICE void pin(Operand<T, K>& operand) {
  WL_UNROLL for (int i = 0; i < 4 * operand.kSteps; ++i) ptx::pin(operand.steps[i / 4][i % 4]);
}

/// d = a b^T, plus d if `kAccumulate`, with `a` 64 rows of a tile or an operand in registers.
/// 8-bit tiles need ptx/wgmma_bytes.cuh.
template <bool kAccumulate = false, int N, class Sum, class Left, class Tile>
WL_DEVICE void start_multiply_transposed(Accumulator<N, Sum>& d, Left& a, const Tile& b, int first_row = 0) {
  using T = typename Tile::Element;
  const TileDescriptor right(b);
  if constexpr (kAccumulate) pin(d);
  ptx::fence_products();
  WL_UNROLL for (int k = 0; k < Tile::kColumns; k += 2 * Tile::kChunkColumns) {
    if constexpr (sizeof(T) == 1) {
      ptx::SharedWgmma<N, Sum>::template issue<typename Left::Element, T, false, false>(
          d.values, TileDescriptor(a).at(first_row, k), right.at(0, k), kAccumulate || k > 0);
    } else if constexpr (kSame<Left, Operand<T, Tile::kColumns>>) {
      ptx::Wgmma<N>::template issue<T, false>(d.values, a.steps[k / 16], right.at(0, k), kAccumulate || k > 0);
    } else {
      ptx::Wgmma<N>::template issue<T, false>(d.values, TileDescriptor(a).at(first_row, k), right.at(0, k),
                                              kAccumulate || k > 0);
    }
  }
  ptx::commit_products();
}

/// d = a b, plus d if `accumulate`.
template <int N, class T, int K, class Tile>
WL_DEVICE void start_multiply(Accumulator<N>& d, Operand<T, K>& a, const Tile& b, bool accumulate) {
  const TileDescriptor right(b);
  pin(d);
  pin(a);
  ptx::fence_products();
  WL_UNROLL for (int k = 0; k < K; k += 16) {
    ptx::Wgmma<N>::template issue<T, true>(d.values, a.steps[k / 16], right.at(k, 0), accumulate || k > 0);
  }
  ptx::commit_products();
}

/// d = a b^T for 8-bit codes, with the rows of `b` from `first_row` on.
template <int N, class Sum, class T, int K, class Tile>
WL_DEVICE void start_multiply_codes(Accumulator<N, Sum>& d, Operand<T, K>& a, const Tile& b, int first_row) {
  const TileDescriptor right(b);
  pin(a);
  ptx::fence_products();
  WL_UNROLL for (int k = 0; k < K; k += 32) {
    ptx::ByteWgmma<N, Sum>::template issue<typename Tile::Element>(d.values, a.steps[k / 32], right.at(first_row, k),
                                                                   k > 0);
  }
  ptx::commit_products();
}

/// Waits for all but the latest `kPending` products. `registers` are those that the finished ones used.
template <int kPending, class... Registers>
WL_DEVICE void finish_products(Registers&... registers) {
  ptx::wait_for_products<kPending>();
  (pin(registers), ...);
}

}  // namespace warploom::device
