#pragma once

#include "device/fragment.cuh"
#include "ops/attention/backward/arguments.cuh"
#include "ops/attention/work.cuh"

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
    const Sequence even{.rows = args.queries, .queries = args.queries};
    first_row = find_rows<Config::kRagged>(args.queue, even, number / args.heads, kSlotBlock, sequence);
    has_slots = first_row < sequence.queries;
    first_row += 16 * warp_index();
    slot = slots.first(sequence.batch, head, sequence.query_start) + first_row;
  }
};

}  // namespace warploom::device
