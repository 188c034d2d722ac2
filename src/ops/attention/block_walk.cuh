#pragma once

#include "ops/attention/work.cuh"

namespace warploom::device {

/// One block of keys of a tile.
struct alignas(8) KeyStep {
  int first_key;
  BlockState state;
};

/// Goes through a tile's key blocks from the last down, past those that the block mask leaves empty. A whole warp calls
/// each method. The tile's sizes divide those of the mask's blocks.
template <class Config>
class BlockWalk {
 public:
  WL_DEVICE BlockWalk(const ForwardArguments& args, const Work& work)
      : top_(work.last_key_block), bottom_(work.last_key_block + 1 - work.key_blocks) {
    if constexpr (Config::kHasBlockMask) {
      // The mask may not reach as far as padding does.
      if (work.first_row >= work.sequence.queries || work.sequence.keys == 0) bottom_ = top_ + 1;
      const Strided& blocks = args.block_mask;
      states_ = blocks.data == nullptr
                    ? nullptr
                    : address_of<u8>(blocks, work.sequence.batch, work.head, work.first_row / kMaskBlock);
      stride_ = blocks.column;
    }
  }

  WL_DEVICE int count() const {
    if (!Config::kHasBlockMask) return top_ + 1 - bottom_;
    int total = 0;
    WL_NO_UNROLL for (int top = top_; top >= bottom_; top -= kWarpSize) total +=
        __popc(__ballot_sync(~0U, own_state(top) != kEmpty));
    return total;
  }

  /// Past the end it gives an empty block.
  WL_DEVICE KeyStep next() {
    if (!Config::kHasBlockMask) return {top_-- * Config::kBlockKeys, kPartial};
    while (waiting_ == 0) {
      if (top_ < bottom_) return {0, kEmpty};
      const int state = own_state(top_);
      waiting_ = __ballot_sync(~0U, state != kEmpty);
      full_ = __ballot_sync(~0U, state == kFull);
      top_ -= kWarpSize;
    }
    const int lane = kWarpSize - 1 - __clz(waiting_);
    waiting_ ^= 1U << lane;
    return {(top_ + 1 + lane) * Config::kBlockKeys, (full_ >> lane & 1) != 0 ? kFull : kPartial};
  }

 private:
  /// The last lane has block `top`.
  WL_DEVICE int own_state(int top) const {
    const int block = top - (kWarpSize - 1) + lane_index();
    if (block < bottom_) return kEmpty;
    return states_ == nullptr ? kPartial : states_[block * Config::kBlockKeys / kMaskBlock * stride_];
  }

  int top_, bottom_;
  const u8* states_;
  i64 stride_;
  u32 waiting_ = 0, full_ = 0;
};

}  // namespace warploom::device
