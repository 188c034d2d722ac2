// Shares decode out among blocks, with no planning on the host.
//
// A unit is up to 32 rows of one key head of one sequence, against all its keys. Units are laid end to end, and each
// block takes an equal run of their tiles. decode_merge_kernel.cuh puts together a unit that several blocks share.
#pragma once

#include "device/block_scan.cuh"
#include "ops/attention/decode_arguments.cuh"
#include "ops/attention/sequences.cuh"

namespace warploom::device {

/// The whole `Group` constructs this. Each warp then walks the block's segments at its own pace.
/// With `kEarly`, lengths may be changing, and the segments are a guess.
template <class Config, class Group, bool kEarly = false>
class DecodeSchedule {
  using Scan = BlockScan<u32, Group>;

 public:
  struct Shared {
    typename Scan::Shared scan;
    struct {
      u32 start;
      int entry;
    } anchors[2];  ///< At or before the block's first step, and its last.
  };

  /// `only_last` leaves just the block's last step.
  WL_DEVICE DecodeSchedule(const DecodeArguments& args, Shared& shared, int block, bool only_last = false)
      : args_(args), entries_(args.lengths), worker_(Config::kBatchInvariant ? block % args.team : block) {
    // Under batch invariance each entry has blocks of its own, so that where it is cut depends on nothing else.
    const int first_entry = Config::kBatchInvariant ? block / args.team : 0;
    const int end_entry = Config::kBatchInvariant ? min(first_entry + 1, entries_.count()) : entries_.count();
    const int each = divide_up(end_entry - first_entry, Group::kThreads);
    const int own_begin = first_entry + each * Group::thread(), own_end = min(own_begin + each, end_entry);
    u32 own_cost = 0;
    WL_NO_UNROLL for (int entry = own_begin; entry < own_end; ++entry) {
      const Units units = units_of(entry);
      if (!kEarly && units.sequence.broken != 0) *args.forward.cache.error_flag = 1;
      own_cost += units.cost();
    }
    Scan scan(shared.scan);
    const u32 start = scan.add(own_cost), total = scan.total();
    const u32 workers = Config::kBatchInvariant
                            ? min(total / kLeastInvariantShare + 1, static_cast<u32>(args.team.value))
                            : args.team.value;
    share_ = total / workers;
    longer_shares_ = total - share_ * workers;
    place_ = start_of(worker_);
    end_ = min(start_of(worker_ + 1), total);
    if (place_ - start < own_cost) shared.anchors[0] = {start, own_begin};
    if (end_ - 1 - start < own_cost) shared.anchors[1] = {start, own_begin};
    Group::sync();
    if (place_ >= end_) return;
    if (only_last) place_ = end_ - 1;
    entry_ = shared.anchors[only_last ? 1 : 0].entry;
    entry_start_ = shared.anchors[only_last ? 1 : 0].start;
  }

  /// The block's next segment, or one with no tiles.
  WL_DEVICE Segment next() {
    while (place_ < end_ && (!kEarly || entry_ < entries_.count())) {
      const Units units = units_of(entry_);
      if (place_ - entry_start_ >= units.cost()) {
        entry_start_ += units.cost();
        ++entry_;
        continue;
      }
      const u32 unit = (place_ - entry_start_) / units.unit_cost, start = entry_start_ + unit * units.unit_cost;
      const u32 first = place_ - start, end = min(end_ - start, units.steps);
      place_ = start + units.unit_cost;
      if (first >= end) continue;
      const u32 key_head = units.passes == 1 ? unit : unit / units.passes;
      const int first_row = static_cast<int>(unit - key_head * units.passes) * args_.pass_rows.value;
      const auto key_at = [&](u32 step) {
        return ((units.range.begin >> args_.step_shift) + static_cast<int>(step)) << args_.step_shift;
      };
      const int first_worker = owner_of(start);
      return {.sequence = units.sequence,
              .range = units.range,
              .key_head = static_cast<int>(key_head),
              .first_row = first_row,
              .rows = min(units.sequence.rows * args_.group.value - first_row, args_.pass_rows.value),
              .first_key = key_at(first),
              .tiles = max(divide_up(min(key_at(end), units.range.end) - key_at(first), Config::kBlockKeys), 1),
              .part = worker_ - first_worker,
              .parts = owner_of(start + units.steps - 1) - first_worker + 1};
    }
    return {};
  }

 private:
  /// The units of one entry, which all have the same keys.
  struct Units {
    Sequence sequence;
    KeyRange range;
    u32 steps, passes, count;
    u32 unit_cost;  ///< Its steps, and then empty ones for the cost of starting and ending.

    WL_DEVICE u32 cost() const { return count * unit_cost; }
  };

  WL_DEVICE Units units_of(int entry) const {
    const ForwardArguments& forward = args_.forward;
    const Sequence sequence = entries_.for_decode(entry);
    KeyRange range{Config::kHasLeftWindow ? visible_keys(forward, sequence, 0).begin : 0,
                   Config::kAppends ? sequence.keys : visible_keys(forward, sequence, sequence.queries - 1).end};
    if (sequence.queries == 0 || range.end <= range.begin) range = {0, 0};
    const u32 passes = sequence.rows == 0 ? 0 : (sequence.rows * args_.group.value - 1) / args_.pass_rows + 1;
    const u32 steps = (max(range.end - 1, 0) >> args_.step_shift) - (range.begin >> args_.step_shift) + 1;
    return {sequence, range, steps, passes, passes * args_.key_heads, steps + args_.unit_steps};
  }

  WL_DEVICE u32 start_of(u32 worker) const { return worker * share_ + min(worker, longer_shares_); }

  WL_DEVICE int owner_of(u32 place) const {
    const bool longer = place < start_of(longer_shares_);
    return static_cast<int>((longer ? place : place - longer_shares_) / (longer ? share_ + 1 : share_));
  }

  const DecodeArguments& args_;
  BatchEntries<Config, Group, kEarly> entries_;
  int worker_;
  u32 share_, longer_shares_, place_, end_, entry_start_ = 0;
  int entry_ = 0;
};

}  // namespace warploom::device
