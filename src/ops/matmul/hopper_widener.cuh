// Turns quantised weights into the 16-bit tiles that wgmma reads. Each thread copies its own chunks of codes, with
// their scales, some stages ahead, so no barrier stands between loading and widening.
#pragma once

#include "ops/matmul/codes.cuh"
#include "ops/matmul/hopper_layout.cuh"

namespace warploom::device {

template <class Config>
class Widener {
  using Layout = HopperProductLayout<Config>;
  using B = typename Config::B;
  using T = typename Config::A::Type;
  using Scale = typename B::Scale;
  using Codes = Widening<B, T>;
  static constexpr int kThreads = Layout::kLoadingWarps * kWarpSize, kPasses = Layout::kCodePasses,
                       kAhead = Config::kCodeStages;
  static constexpr int kChunkDepth = Layout::kChunkDepth, kRowThreads = Layout::kDepth / kChunkDepth,
                       kScales = Layout::kChunkScales;
  /// Otherwise the scale would be rounded first.
  static constexpr bool kScaleFits = kSame<Scale, T> || kSame<Scale, e4m3> || (kSame<Scale, e8m0> && kSame<T, bf16>);

 public:
  WL_DEVICE Widener(const ProductArguments& args, typename Layout::Shared& shared) : args_(args), ring_(shared.codes) {}

  WL_DEVICE void begin(const Work& work) {
    WL_UNROLL for (int pass = 0; pass < kPasses; ++pass) {
      const Factor& factor = args_.b[side_of(pass)];
      const int row = min(work.column + line_of(pass) % Layout::kSideColumns, args_.columns - 1);
      codes_[pass] = address_of<u8>(factor.view, work.batch, work.head, row) + threadIdx.x % kRowThreads * 16;
      if constexpr (B::kScaled) rows_[pass].begin(factor.grid, work.batch, work.head, row);
    }
    slot_ = 0;
    WL_NO_UNROLL for (int slot = 0; slot < kAhead; ++slot)
        start(slot, work.depth + slot * Layout::kDepth, work.depth_end);
  }

  WL_DEVICE void fill(typename Layout::TileB (&tiles)[Config::kSides], int depth, int depth_end) {
    ptx::wait_for_copies<kAhead - 1>();
    const auto& slot = ring_[slot_];
    uint4 chunks[kPasses];
    float scales[kPasses][kScales] = {};
    u8 zeros[kPasses];
    WL_UNROLL for (int pass = 0; pass < kPasses; ++pass) {
      chunks[pass] = slot.chunks[pass][threadIdx.x];
      zeros[pass] = B::kHasZeros ? field_at(slot.zeros[pass][threadIdx.x],
                                            rows_[pass].zero_at(grid(pass), scale_column(depth, 0)))
                                 : kUsualZero<B>;
      WL_UNROLL for (int i = 0; B::kScaled && i < kScales; ++i) {
        const int column = scale_column(depth, i);
        Packed<Scale, 1> scale{
            {field_at(slot.scales[pass * kScales + i][threadIdx.x], rows_[pass].scale_at(grid(pass), column))}};
        scales[pass][i] = scale[0];
      }
    }
    WL_UNROLL for (int pass = 0; pass < kPasses; ++pass) {
      if ((pass + 1) * kThreads > Layout::kColumns * kRowThreads &&
          threadIdx.x / kRowThreads + pass * (kThreads / kRowThreads) >= Layout::kColumns)
        break;
      const u32 words[4] = {chunks[pass].x, chunks[pass].y, chunks[pass].z, chunks[pass].w};
      const u32 offset = Codes::offset_for(zeros[pass]);
      WL_UNROLL for (int first = 0; first < kChunkDepth; first += 8) {
        *tiles[0].chunk(line_of(pass), own_depth() + first) =
            eight(words, first, offset, scales[pass][first * kScales / kChunkDepth]);
      }
    }
    start(slot_, depth + kAhead * Layout::kDepth, depth_end);
    slot_ = slot_ + 1 == kAhead ? 0 : slot_ + 1;
  }

 private:
  static WL_DEVICE int line_of(int pass) {
    const u32 line = threadIdx.x % kThreads / kRowThreads + pass * (kThreads / kRowThreads);
    return (pass + 1) * kThreads > Layout::kColumns * kRowThreads ? min(line, Layout::kColumns - 1U) : line;
  }
  static WL_DEVICE int side_of(int pass) { return Config::kSides == 1 ? 0 : line_of(pass) / Layout::kSideColumns; }
  static WL_DEVICE int own_depth() { return static_cast<int>(threadIdx.x % kRowThreads * kChunkDepth); }
  WL_DEVICE const ScaleGrid& grid(int pass) const { return args_.b[side_of(pass)].grid; }
  WL_DEVICE int scale_column(int depth, int i) const {
    return ScaleRow<B>::column_at(args_.b[0].grid, depth + own_depth() + 16 * i);
  }

  /// cp.async moves whole words, so a shorter value comes with its neighbours. It must not pass the tensor's end.
  template <class Value>
  static WL_DEVICE void copy_field(u32& target, const Value* source, u32 ragged_word, bool wanted) {
    const u64 address = reinterpret_cast<u64>(source), before = sizeof(Value) == 4 ? 0 : address % 4;
    if (sizeof(Value) == 4 || static_cast<u32>(address - before) != ragged_word) {
      ptx::copy_word(shared_address(&target), reinterpret_cast<const void*>(address - before), wanted ? 4 : 0);
    } else {
      Packed<Value, 1> value{};
      if (wanted) value.load(source);
      target = value.words[0] << 8 * before;
    }
  }
  template <class Value>
  static WL_DEVICE u32 field_at(u32 word, const Value* source) {
    return sizeof(Value) == 4 ? word : word >> static_cast<u32>(reinterpret_cast<u64>(source)) % 4 * 8;
  }

  WL_DEVICE void start(int number, int depth, int depth_end) {
    auto& slot = ring_[number];
    const int left = depth_end - depth - own_depth(), bytes = clamp(left, 0, kChunkDepth) / (kChunkDepth / 16U);
    WL_UNROLL for (int pass = 0; pass < kPasses; ++pass) {
      if (depth >= depth_end) break;
      ptx::copy_chunk(shared_address(&slot.chunks[pass][threadIdx.x]), codes_[pass] + depth / (kChunkDepth / 16U),
                      bytes);
      WL_UNROLL for (int i = 0; B::kScaled && i < kScales; ++i)
          copy_field(slot.scales[pass * kScales + i][threadIdx.x],
                     rows_[pass].scale_at(grid(pass), scale_column(depth, i)), grid(pass).ragged_scales, left > 16 * i);
      if constexpr (B::kHasZeros)
        copy_field(slot.zeros[pass][threadIdx.x], rows_[pass].zero_at(grid(pass), scale_column(depth, 0)),
                   grid(pass).ragged_zeros, left > 0);
    }
    ptx::commit_copies();
  }

  /// The values from `first` on, in order.
  static WL_DEVICE uint4 eight(const u32 (&words)[4], int first, u32 offset, float scale) {
    u32 pairs[4];
    WL_UNROLL for (int i = 0; i < 4; ++i) {
      const u32 pair = Codes::pair(words[(first / 2 + i) / Codes::kPairs], i % Codes::kPairs, offset);
      pairs[i] = !B::kScaled  ? pair
                 : kScaleFits ? multiply_pairs<T>(pair, pack<T>(scale, scale))
                              : pack<T>(unpack<T>(pair, 0) * scale, unpack<T>(pair, 1) * scale);
    }
    if constexpr (!Codes::kNibbles) return {pairs[0], pairs[1], pairs[2], pairs[3]};
    return {__byte_perm(pairs[0], pairs[1], 0x5410), __byte_perm(pairs[2], pairs[3], 0x5410),
            __byte_perm(pairs[0], pairs[1], 0x7632), __byte_perm(pairs[2], pairs[3], 0x7632)};
  }

  const ProductArguments& args_;
  typename Layout::CodeSlot* ring_;
  const u8* codes_[kPasses];
  ScaleRow<B> rows_[kPasses];
  int slot_;
};

}  // namespace warploom::device
