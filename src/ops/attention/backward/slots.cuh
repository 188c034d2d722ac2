#pragma once

#include "device/fragment.cuh"
#include "ops/attention/backward/arguments.cuh"

namespace warploom::device {

template <class Config>
struct Slots {
  static constexpr int kKinds = Config::kShiftsScores ? 3 : 2, kPanels = divide_up(Config::kKeyChannels, 64);

  /// `first` points at a group's statistics, and `slot` counts from there. The four columns that a thread holds of
  /// an accumulator are adjacent.
  template <class Float>
  static WL_DEVICE Float* statistic(Float* first, Statistic kind, u32 slot) {
    return first + (slot / 16 * kKinds + kind) * 16 + slot % 8 / 2 * 4 + slot / 8 % 2 * 2 + slot % 2;
  }

  static WL_DEVICE float* statistics(const QuerySlots& slots, i64 slot) { return slots.statistics + slot * kKinds; }

  /// Lane i's part of a piece is every 32nd vector from the i-th.
  static WL_DEVICE float4* piece(const QuerySlots& slots, i64 slot, int panel) {
    return reinterpret_cast<float4*>(slots.sums + (slot * kPanels + 16 * panel) * 64);
  }
};

/// For kernels in which a block takes 128 queries of one head, and each of its warps 16.
template <class Config>
struct QueryStrip {
  static constexpr int kThreads = kSlotBlock / 16 * kWarpSize;

  Sequence sequence{};  ///< It has no rows if the block is spare.
  int head, first_row = 0;
  i64 slot = 0;
  bool has_slots = false;

  WL_DEVICE QueryStrip(const ForwardArguments& args, const QuerySlots& slots, u32 number) : head(number % args.heads) {
    int block = number / args.heads;
    if constexpr (Config::kRagged) {
      if (block >= args.queue->blocks) return;
      sequence = reinterpret_cast<const Sequence*>(args.queue + 1)[block];
      block -= sequence.first_block;
    } else {
      const int blocks = divide_up(args.queries, kSlotBlock);
      sequence = {.batch = block / blocks, .rows = args.queries, .queries = args.queries};
      block %= blocks;
    }
    has_slots = block * kSlotBlock < sequence.queries;
    first_row = block * kSlotBlock + 16 * warp_index();
    slot = slots.first(sequence.batch, head, sequence.query_start) + first_row;
  }
};

}  // namespace warploom::device
