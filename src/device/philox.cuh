#pragma once

#include "device/types.cuh"

namespace warploom::device {

/// 128 random bits, from Philox4x32 with seven rounds, the fewest that pass BigCrush (Salmon et al., 2011).
struct Philox {
  u32 words[4];  // NOLINT(modernize-avoid-c-arrays)

  WL_SHARED Philox(u64 seed, u32 a, u32 b, u32 c, u32 d) {
    auto low_key = static_cast<u32>(seed), high_key = static_cast<u32>(seed >> 32);
    for (int round = 0; round < 7; ++round) {
      const u64 first = u64{0xd2511f53} * a, second = u64{0xcd9e8d57} * c;
      a = static_cast<u32>(second >> 32) ^ b ^ low_key;
      c = static_cast<u32>(first >> 32) ^ d ^ high_key;
      b = static_cast<u32>(second);
      d = static_cast<u32>(first);
      low_key += 0x9e3779b9;
      high_key += 0xbb67ae85;
    }
    words[0] = a, words[1] = b, words[2] = c, words[3] = d;
  }
};

}  // namespace warploom::device
