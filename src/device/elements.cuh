// Between stored elements and the types that arithmetic is done in. Rounds as `store_element` does on the CPU.
#pragma once

#include "device/ptx/convert.cuh"

namespace warploom::device {

template <class T>
inline constexpr bool kIsFp8 = kSame<T, e4m3> || kSame<T, e5m2>;

#if __CUDA_ARCH__ < 890
template <class T>
WL_DEVICE u16 pack_fp8(float low, float high) {
  const auto code = [](float x) {
    constexpr bool kFine = kSame<T, e4m3>;
    constexpr int kDropped = kFine ? 20 : 21;
    const float magnitude = fminf(fabsf(x), kFine ? 448 : 57344), subnormal_unit = kFine ? 0x1p14F : 0x1p7F;
    const u32 bits = __float_as_uint(magnitude) - ((kFine ? 120 : 112) << 23);
    // Adding a float whose last bit is the smallest subnormal rounds to a whole number of those.
    const u32 rounded = magnitude < (kFine ? 0x1p-6F : 0x1p-14F)
                            ? __float_as_uint(magnitude + subnormal_unit) & 0xff
                            : (bits + (1 << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
    return fabsf(x) >= 0 ? (__float_as_uint(x) >> 24 & 0x80) | rounded : 0x7f;
  };
  return code(low) | code(high) << 8;
}
#endif

/// What `pack_codes` takes as one step of a u8: the smallest f16.
inline constexpr float kByteStep = 0x1p-24F;

/// Four values rounded to the nearest codes of an 8-bit type. A u8 is never out of range, and an int8 only if it
/// `kSaturates`.
template <class T, bool kSaturates = true>
WL_DEVICE u32 pack_codes(float a, float b, float c, float d) {
  if constexpr (kSame<T, u8>) {
    return __byte_perm(pack<f16>(a, b), pack<f16>(c, d), 0x6420);
  } else if constexpr (kSame<T, i8>) {
    // The conversion instruction takes longer than all of this.
    const auto code = [](float x) {
      return __float_as_uint((kSaturates ? fminf(fmaxf(x, -128), 127) : x) + 0x1.8p23F);
    };
    return __byte_perm(__byte_perm(code(a), code(b), 0x40), __byte_perm(code(c), code(d), 0x40), 0x5410);
  } else {
    return pack_fp8<T>(a, b) | u32{pack_fp8<T>(c, d)} << 16;
  }
}

WL_DEVICE bool decode(boolean x) { return x.bits != 0; }
WL_DEVICE int decode(int x) { return x; }
WL_DEVICE int decode(i64 x) { return static_cast<int>(x); }
WL_DEVICE int decode(u8 x) { return x; }
WL_DEVICE int decode(i8 x) { return x; }
WL_DEVICE float decode(float x) { return x; }
WL_DEVICE float decode(f16 x) { return to_float(x); }
WL_DEVICE float decode(bf16 x) { return to_float(x); }
WL_DEVICE float decode(e5m2 x) { return to_float(f16{static_cast<u16>(x.bits << 8)}); }
WL_DEVICE float decode(e8m0 x) { return __uint_as_float(x.bits << 23 | (x.bits == 0 || x.bits == 255 ? 1 << 22 : 0)); }

WL_DEVICE float decode(e4m3 x) {
  // Under float's exponent the code is its value / 2^120.
  const float value = __uint_as_float(static_cast<u32>(static_cast<i8>(x.bits)) << 20 & 0x87f00000) * 0x1p120F;
  return fabsf(value) > 448 ? __uint_as_float(0x7fffffff) : value;
}

/// `Value` is bool, int or float.
template <class T, class Value>
WL_DEVICE T encode(Value x) {
  if constexpr (kSame<T, boolean>) {
    return {x != 0};
  } else if constexpr (kSame<T, int> || kSame<T, u8> || kSame<T, i8>) {
    const int whole = kSame<Value, float> ? to_int(x) : static_cast<int>(x);
    return kSame<T, int> ? whole : kSame<T, u8> ? clamp(whole, 0, 255) : clamp(whole, -128, 127);
  } else if constexpr (kIsFp8<T>) {
    return {static_cast<u8>(pack_fp8<T>(x, 0))};
  } else if constexpr (kSame<T, e8m0>) {
    const u32 bits = __float_as_uint(fabsf(x));
    return {static_cast<u8>(bits > 0x7f800000 ? 255 : bits <= 1 << 22 ? 0 : min((bits + 0x7fffff) >> 23, 254U))};
  } else {
    return from_float<T>(x);
  }
}

/// Neighbouring elements that one or two instructions move, kept as they are stored.
template <class T, int kCount>
struct Packed {
  static constexpr int kSize = sizeof(T), kBytes = kCount * kSize, kWords = divide_up(kBytes, 4), kInWord = 4 / kSize;
  using Bits = Choose<kSize == 1, u8, Choose<kSize == 2, u16, u32>>;
  using Narrow = Choose<kBytes == 1, u8, Choose<kBytes == 2, u16, u32>>;

  u32 words[kWords];

  WL_DEVICE void clear() { WL_UNROLL for (int i = 0; i < kWords; ++i) words[i] = 0; }

  WL_DEVICE void load(const T* source) {
    if constexpr (kBytes <= 4) {
      words[0] = *reinterpret_cast<const Narrow*>(source);
    } else if constexpr (kBytes == 8) {
      const uint2 pair = *reinterpret_cast<const uint2*>(source);
      words[0] = pair.x, words[1] = pair.y;
    } else {
      WL_UNROLL for (int i = 0; i < kWords; i += 4) {
        const uint4 chunk = reinterpret_cast<const uint4*>(source)[i / 4];
        words[i] = chunk.x, words[i + 1] = chunk.y, words[i + 2] = chunk.z, words[i + 3] = chunk.w;
      }
    }
  }

  WL_DEVICE void store(T* target) const {
    if constexpr (kBytes <= 4) {
      *reinterpret_cast<Narrow*>(target) = words[0];
    } else if constexpr (kBytes == 8) {
      *reinterpret_cast<uint2*>(target) = {words[0], words[1]};
    } else {
      WL_UNROLL for (int i = 0; i < kWords; i += 4) reinterpret_cast<uint4*>(target)[i / 4] = {
          words[i], words[i + 1], words[i + 2], words[i + 3]};
    }
  }

  /// Element `i` alone. It must be clear before the load.
  WL_DEVICE void load_one(int i, const T* source) {
    words[i / kInWord] |= u32{reinterpret_cast<const Bits*>(source)[i]} << i % kInWord * 8 * kSize;
  }
  WL_DEVICE void store_one(int i, T* target) const {
    reinterpret_cast<Bits*>(target)[i] = words[i / kInWord] >> i % kInWord * 8 * kSize;
  }

  WL_DEVICE auto operator[](int i) const {
    const u32 word = words[i / kInWord], shift = i % kInWord * 8 * kSize;
    if constexpr (kSize == 2) {
      return unpack<T>(word, i % 2);
    } else if constexpr (kSame<T, float>) {
      return __uint_as_float(word);
    } else if constexpr (kSame<T, boolean>) {
      return (word & 0xffU << shift) != 0;
    } else {
      return decode(from_bits(word >> shift));
    }
  }

  /// Rounds every `step`-th of `values`. With `kCopies` they are of type T already, and an infinity stays one.
  template <bool kCopies = false, class Value>
  WL_DEVICE void set(const Value* values, int step) {
    clear();
    constexpr bool kPairs = kCount > 1 && (kSize == 2 || kIsFp8<T>);
    WL_UNROLL for (int i = 0; i < kCount; i += kPairs ? 2 : 1) {
      u32 bits = 0;
      if constexpr (kCopies && kSame<T, e5m2>) {
        bits = __byte_perm(pack<f16>(values[i * step], kPairs ? values[(i + 1) * step] : 0), 0, 0x4431);
      } else if constexpr (!kPairs) {
        bits = to_bits(encode<T>(values[i * step]));
      } else if constexpr (kSize == 2) {
        bits = pack<T>(values[i * step], values[(i + 1) * step]);
      } else {
        bits = pack_fp8<T>(values[i * step], values[(i + 1) * step]);
      }
      words[i / kInWord] |= bits << i % kInWord * 8 * kSize;
    }
  }

 private:
  static constexpr bool kInteger = kSame<T, int> || kSame<T, u8> || kSame<T, i8>;

  static WL_DEVICE T from_bits(u32 bits) { return T{static_cast<Choose<kInteger, T, Bits>>(bits)}; }

  static WL_DEVICE Bits to_bits(T x) {
    if constexpr (kSame<T, float>) {
      return __float_as_uint(x);
    } else if constexpr (kInteger) {
      return x;
    } else {
      return x.bits;
    }
  }
};

}  // namespace warploom::device
