// Turns codes into 16-bit values and back, with no conversion instruction. See format.cuh.
#pragma once

#include "device/hadamard.cuh"
#include "device/math.cuh"
#include "ops/kv_cache/format.cuh"

namespace warploom::device {

template <class T, int kFormat>
struct Codec {
  static constexpr int kBits = code_bits(kFormat);
  static constexpr int kPairs = 16 / kBits;  ///< Of values in a word; also how many channels an element holds.
  static constexpr bool kQuantised = kFormat != kPlain, kBf16 = kSame<T, bf16>;

  /// Decoding gives values times this. With that much room, a bfloat16 code needs no step to bring it into range:
  /// read as a subnormal, it goes straight into the product with its scale.
  static constexpr float kUnit = kQuantised && kBf16 ? 0x1p-64F : 1;

  /// The parameters of the low and the high half of a word, ready for `scaled_pair`.
  struct Scales {
    u32 scale, high_nibble_scale, zero;
  };

  static WL_DEVICE Scales scales(u32 low_parameters, u32 high_parameters) {
    const u32 scale = __byte_perm(low_parameters, high_parameters, 0x5410),
              zero = __byte_perm(low_parameters, high_parameters, 0x7632);
    if constexpr (!kBf16) return {scale, scale, zero};
    // A bfloat16 whose upper byte is zero equals its lower byte times 2^-133.
    return {times_two_to(scale, kFormat == kFp8 ? 112 - 64 : 133 - 64), times_two_to(scale, 129 - 64),
            times_two_to(zero, -64)};
  }

  /// Two values times `kUnit`.
  static WL_DEVICE u32 scaled_pair(u32 word, int index, Scales scales) {
    if constexpr (kFormat == kPlain) {
      return word;
    } else if constexpr (kFormat == kFp8) {
      // An E4M3 code, moved under a wider exponent, is its value / 2^8 in float16 and / 2^120 in bfloat16.
      const u32 top = index == 0 ? word << 8 : word;
      return multiply_pairs<T>(mask_and_set(top, 0x80008000, (top & 0x7f007f00) >> (kBf16 ? 4 : 1)), scales.scale);
    } else {
      const bool high_nibble = kFormat == kInt4 && index % 2 == 1;
      const u32 bytes = index >= kPairs / 2 ? word >> 8 : word;
      const u32 mask = kFormat == kInt8 ? 0x00ff00ff : high_nibble ? 0x00f000f0 : 0x000f000f;
      // In float16, the last bit of 1024 is worth 1, and that of 64 a sixteenth.
      const u32 offset = high_nibble ? 0x54005400 : 0x64006400;
      const u32 codes =
          kBf16 ? bytes & mask : fma_pairs<T>(mask_and_set(bytes, mask, offset), 0x3c003c00, offset | 0x80008000);
      return fma_pairs<T>(codes, high_nibble ? scales.high_nibble_scale : scales.scale, scales.zero);
    }
  }

  static WL_DEVICE u32 pair(u32 word, int index, Scales scales) {
    return kUnit == 1 ? scaled_pair(word, index, scales) : times_two_to(scaled_pair(word, index, scales), 64);
  }

  /// A warp stores one row.
  template <bool kAligned, int kChannels>
  static WL_DEVICE void store(WarpRow<kChannels> row, T* codes, i64 stride, u32* parameters) {
    if constexpr (!kQuantised) {
      row.template store<kAligned>(codes, stride);
    } else {
      if constexpr (kFormat == kInt4) spread_outliers(row);
      const RowScale fit = fit_row(
          kFormat, row, [](float x) { return to_float(from_float<T>(x)); }, kBf16);
      const auto code = [&](float x) {
        return kFormat == kFp8 ? encode<e4m3>(x * fit.inverse * 256).bits
                               : static_cast<u32>(fit.integer_code(kFormat, x));
      };
      const int lane = lane_index();
      WL_UNROLL for (int block = 0; block < row.kBlocks; ++block) {
        u32 word = (code(row.values[2 * block]) | code(row.values[2 * block + 1]) << 16) << lane % kPairs * kBits;
        WL_UNROLL for (int distance = 1; distance < kPairs; distance *= 2) word |= __shfl_xor_sync(~0U, word, distance);
        if (lane % kPairs == 0) reinterpret_cast<u32*>(codes)[(32 * block + lane) / kPairs] = word;
      }
      if (lane == 0) *parameters = pack<T>(fit.scale, fit.zero);
    }
  }

  /// A warp reads one row back.
  template <int kChannels>
  static WL_DEVICE WarpRow<kChannels> load(const T* codes, i64 stride, const u32* parameters) {
    WarpRow<kChannels> row;
    if constexpr (!kQuantised) {
      row.fill([&](int channel) { return to_float(codes[channel * stride]); });
    } else {
      const Scales both = scales(*parameters, *parameters);
      WL_UNROLL for (int i = 0; i < row.kCount; ++i) {
        const u32 word = reinterpret_cast<const u32*>(codes)[row.channel_of(i) / (2 * kPairs)];
        row.values[i] = unpack<T>(pair(word >> lane_index() % kPairs * kBits, 0, both), i % 2);
      }
      if constexpr (kFormat == kInt4) spread_outliers(row);
    }
    return row;
  }

 private:
  static WL_DEVICE u32 times_two_to(u32 bfloat_pair, int exponent) {
    return multiply_pairs<T>(bfloat_pair, (127 + exponent) * 0x00800080U);
  }
};

}  // namespace warploom::device
