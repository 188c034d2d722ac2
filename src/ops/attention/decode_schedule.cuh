// Shares decode out among blocks, with no planning on the host.
//
// A unit is up to 32 rows of one key head of one sequence, against all its tiles of keys. Units are laid end to end,
// and each block takes an equal run of tiles. A unit that several blocks share is put together by
// decode_merge_kernel.cuh.
#pragma once

#include "device/block_scan.cuh"
#include "ops/attention/decode_arguments.cuh"
#include "ops/attention/sequences.cuh"

namespace warploom::device {

/// Every thread of the block holds a copy, and makes every call.
template <class Config>
class DecodeSchedule {
  using Scan = BlockScan<i64, kDecodeThreads>;

 public:
  struct Shared {
    Scan::Shared scan;
    i64 entry_start;
    int entry;
  };

  WL_DEVICE DecodeSchedule(const DecodeArguments& args, Shared& shared) : args_(args), entries_(args.lengths) {
    // Under batch invariance each entry has blocks of its own, so that where it is cut depends on nothing else.
    const int team = static_cast<int>(blockIdx.x / args.team_blocks),
              worker = static_cast<int>(blockIdx.x % args.team_blocks);
    const int end_entry = Config::kBatchInvariant ? min(team + 1, entries_.count()) : entries_.count();
    const int each = divide_up(end_entry - team, kDecodeThreads);
    const int own_begin = team + each * static_cast<int>(threadIdx.x), own_end = min(own_begin + each, end_entry);
    i64 own_cost = 0;
    WL_NO_UNROLL for (int entry = own_begin; entry < own_end; ++entry) {
      const Units units = units_of(entry);
      if (units.sequence.broken != 0) *args.forward.cache.error_flag = 1;
      own_cost += units.cost();
    }
    Scan scan(shared.scan);
    i64 start = scan.add(own_cost);
    const i64 total = scan.total();
    const i64 workers =
        Config::kBatchInvariant ? min(total / kLeastInvariantShare + 1, i64{args.team_blocks}) : args.team_blocks;
    share_ = total / workers;
    longer_shares_ = static_cast<int>(total - share_ * workers);
    place_ = start_of(worker);
    end_ = min(start_of(worker + 1), total);

    if (start <= place_ && place_ < start + own_cost) {
      int entry = own_begin;
      for (; entry + 1 < own_end && place_ >= start + units_of(entry).cost(); ++entry) start += units_of(entry).cost();
      shared.entry = entry;
      shared.entry_start = start;
    }
    __syncthreads();
    if (place_ >= end_) return;
    entry_ = shared.entry;
    entry_start_ = shared.entry_start;
  }

  /// The block's next segment, or one with no tiles.
  WL_DEVICE Segment next() {
    while (place_ < end_) {
      const Units units = units_of(entry_);
      if (place_ >= entry_start_ + units.cost()) {
        entry_start_ += units.cost();
        ++entry_;
        continue;
      }
      const int unit = static_cast<int>((place_ - entry_start_) / units.unit_cost());
      const i64 start = entry_start_ + i64{unit} * units.unit_cost();
      const int first = static_cast<int>(place_ - start), end = static_cast<int>(min(end_ - start, i64{units.tiles}));
      place_ = start + units.unit_cost();
      if (first >= end) continue;
      const int first_row = unit % units.passes * args_.pass_rows,
                worker = static_cast<int>(blockIdx.x % args_.team_blocks);
      const int first_worker = first == 0 ? worker : owner_of(start);
      const int last_worker = end == units.tiles ? worker : owner_of(start + units.tiles - 1);
      return {.sequence = units.sequence,
              .range = units.range,
              .key_head = unit / units.passes,
              .first_row = first_row,
              .rows = min(units.sequence.rows * args_.forward.key_group - first_row, args_.pass_rows),
              .first_key = (units.range.begin / kKeys + first) * kKeys,
              .tiles = end - first,
              .part = worker - first_worker,
              .parts = last_worker - first_worker + 1};
    }
    return {};
  }

 private:
  static constexpr int kKeys = Config::kBlockKeys;

  /// The units of one entry, which all have the same tiles.
  struct Units {
    Sequence sequence;
    KeyRange range;
    int tiles, passes, count;

    /// Starting and ending a unit counts as tiles that lie after the real ones.
    WL_DEVICE int unit_cost() const { return tiles + Config::kUnitTiles; }
    WL_DEVICE i64 cost() const { return i64{count} * unit_cost(); }
  };

  WL_DEVICE Units units_of(int entry) const {
    const ForwardArguments& forward = args_.forward;
    const Sequence sequence = entries_.for_decode(entry);
    KeyRange range{visible_keys(forward, sequence, 0).begin,
                   Config::kAppends ? sequence.keys : visible_keys(forward, sequence, sequence.queries - 1).end};
    if (sequence.queries == 0 || range.end <= range.begin) range = {0, 0};
    const int passes = sequence.rows == 0 ? 0 : (sequence.rows * forward.key_group - 1) / args_.pass_rows + 1;
    return {sequence, range, max(divide_up(range.end, kKeys) - range.begin / kKeys, 1), passes,
            passes * args_.key_heads};
  }

  WL_DEVICE i64 start_of(int worker) const { return worker * share_ + min(worker, longer_shares_); }

  WL_DEVICE int owner_of(i64 place) const {
    const bool longer = place < start_of(longer_shares_);
    return static_cast<int>((longer ? place : place - longer_shares_) / (longer ? share_ + 1 : share_));
  }

  const DecodeArguments& args_;
  BatchEntries entries_;
  i64 share_, place_, end_, entry_start_ = 0;
  int longer_shares_, entry_ = 0;
};

}  // namespace warploom::device
