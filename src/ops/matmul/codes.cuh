// From the codes of a quantised factor to numbers. A value is (code - zero) x scale.
#pragma once

#include "device/elements.cuh"
#include "ops/matmul/arguments.cuh"

namespace warploom::device {

/// The zero of a factor that gives none.
template <class Format>
inline constexpr int kUsualZero = Format::kPacking == kUnsignedNibbles ? 8 : 0;

/// A scale and a zero as they are stored, so that loading them waits for nothing.
template <class Format>
struct StoredScale {
  typename Format::Scale scale;
  u8 zero;
};

/// The scales and zeros of one row of codes.
template <class Format>
class ScaleRow {
  using Scale = typename Format::Scale;

 public:
  WL_DEVICE void begin(const ScaleGrid& grid, int batch, int head, int row) {
    const int block_row = grid.block_row(batch, head, row);
    scales_ = static_cast<const Scale*>(grid.scales.data) +
              grid.offset<Format::kTiledScales>(grid.scales, batch, head, block_row, 0);
    if constexpr (Format::kHasZeros) zeros_ = address_of<u8>(grid.zeros, batch, head, block_row);
  }

  static WL_DEVICE u32 column_at(const ScaleGrid& grid, int depth) {
    return Format::kSimpleScales ? static_cast<u32>(depth) / Format::kDepthToScale : depth / grid.block_depth;
  }

  WL_DEVICE const Scale* scale_at(const ScaleGrid& grid, u32 column) const {
    if constexpr (Format::kSimpleScales && !Format::kTiledScales) return scales_ + column;
    return scales_ + grid.offset<Format::kTiledScales>(grid.scales, 0, 0, 0, column);
  }
  WL_DEVICE const u8* zero_at(const ScaleGrid& grid, u32 column) const {
    return Format::kSimpleScales ? zeros_ + column : zeros_ + column * grid.zeros.column;
  }

  WL_DEVICE StoredScale<Format> load(const ScaleGrid& grid, int depth) const {
    const u32 column = column_at(grid, depth);
    return {*scale_at(grid, column), Format::kHasZeros ? *zero_at(grid, column) : u8{kUsualZero<Format>}};
  }

 private:
  const Scale* scales_;
  const u8* zeros_;
};

/// Turns a word of integer or floating codes, less their zero, into pairs of the 16-bit type T. All are exact.
/// Bytes stay in order. Pair i of 4-bit codes is codes i and i + 4, which need no moving to be 16 bits apart.
/// With `kShrunk`, 4-bit integers come out divided by `kShrinkage`, which takes a third of the shifts.
template <class Format, class T, bool kShrunk = false>
struct Widening {
  static constexpr bool kAsSubnormals =
      kShrunk && (Format::kPacking == kUnsignedNibbles || Format::kPacking == kSignedNibbles);
  static constexpr float kShrinkage = kAsSubnormals ? 512 : 1;
  using Code = typename Format::Type;
  static constexpr bool kNibbles = Format::kPacking != kWholeElements, kBrain = kSame<T, bf16>;
  static constexpr int kPairs = kNibbles ? 4 : 2;

  /// An integer is read by putting it under an exponent at which the last bit counts one. This is what then has to be
  /// added.
  static WL_DEVICE u32 offset_for(u32 zero) {
    if constexpr (kAsSubnormals) {
      const float offset = static_cast<float>(zero + (Format::kPacking == kSignedNibbles ? 8 : 0)) * (-1 / kShrinkage);
      return pack<T>(offset, offset);
    } else if constexpr (kNibbles) {
      const float offset =
          -static_cast<float>(zero + (kBrain ? 128 : 1024) + (Format::kPacking == kSignedNibbles ? 8 : 0));
      return pack<T>(offset, offset);
    } else {
      return 0xcb000000U + zero + (kSame<Code, i8> ? 128 : 0);
    }
  }

  static WL_DEVICE u32 pair(u32 word, int i, u32 offset) {
    if constexpr (Format::kPacking == kFloatNibbles) {
      // Under T's exponent bias a code is its value over a power of two.
      constexpr int kPlace = kBrain ? 6 : 9;
      const u32 magnitudes = 4 * i <= kPlace ? word << (kPlace - 4 * i) : word >> (4 * i - kPlace);
      const u32 bits = mask_and_set(magnitudes, 0x00070007U << kPlace, word << (12 - 4 * i) & 0x80008000U);
      return multiply_pairs<T>(bits, kBrain ? 0x7e807e80U : 0x74007400U);
    } else if constexpr (kNibbles) {
      if constexpr (Format::kPacking == kSignedNibbles) word ^= 0x88888888U;
      if constexpr (kAsSubnormals) {
        // The low byte of either type counts in steps of its smallest subnormal.
        const u32 factor = (kBrain ? 0x7d807d80U : 0x78007800U) - i % 2 * (kBrain ? 0x02000200U : 0x10001000U);
        return fma_pairs<T>(word >> i / 2 * 8 & 0x000f000fU << i % 2 * 4, factor, offset);
      }
      const u32 bits = mask_and_set(word >> 4 * i, 0x000f000fU, kBrain ? 0x43004300U : 0x64006400U);
      return fma_pairs<T>(bits, kBrain ? 0x3f803f80U : 0x3c003c00U, offset);
    } else if constexpr (kIsFp8<Code>) {
      const u32 halves = fp8_as_halves(word, i);
      return kBrain ? pack<T>(unpack<f16>(halves, 0), unpack<f16>(halves, 1)) : halves;
    } else {
      if constexpr (kSame<Code, i8>) word ^= 0x80808080U;
      const auto value = [&](int byte) {
        return __uint_as_float(__byte_perm(word, 0x4b000000U, 0x7650 + byte)) + __uint_as_float(offset);
      };
      return pack<T>(value(2 * i), value(2 * i + 1));
    }
  }

 private:
  static WL_DEVICE u32 fp8_as_halves(u32 word, int i) {
    if constexpr (kSame<Code, e5m2>) return __byte_perm(word, 0, i == 0 ? 0x1404 : 0x3424);
#if __CUDA_ARCH__ >= 890
    return widen_e4m3(word >> 16 * i);
#else
    return pack<f16>(decode(e4m3{static_cast<u8>(word >> 16 * i)}),
                     decode(e4m3{static_cast<u8>(word >> (16 * i + 8))}));
#endif
  }
};

}  // namespace warploom::device
