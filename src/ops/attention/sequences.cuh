// Turns lengths and offsets on the device into sequences whose every index can be trusted.
#pragma once

#include "device/thread_group.cuh"
#include "ops/attention/arguments.cuh"

namespace warploom::device {

/// The entries of a batch: its sequences and, if queries are packed, the rows before the first and after the last.
/// With `kEarly` they may be read while the previous kernel runs.
template <class Config, class Group, bool kEarly = false>
class BatchEntries {
 public:
  /// The whole group calls this.
  explicit WL_DEVICE BatchEntries(const BatchLengths& lengths) : lengths_(lengths) {
    if (!packed()) return;
    // Once packed offsets are out of order, no row can be said to belong to any sequence.
    disordered_ = is_disordered(lengths.queries);
  }

  /// The whole group calls this too.
  WL_DEVICE bool is_disordered(const LengthSource& side) const {
    bool found = false;
    WL_NO_UNROLL for (int batch = Group::thread(); batch < lengths_.batch; batch += Group::kThreads) found |=
        !reserved_span(side, batch).valid;
    return Group::any(found);
  }

  WL_DEVICE int count() const { return disordered_ ? 1 : lengths_.batch + (packed() ? 2 : 0); }

  /// The rows of an entry that the forward kernels write.
  WL_DEVICE Sequence for_forward(int entry) const {
    const Sequence whole = at(entry);
    if (whole.queries > lengths_.decode_up_to || whole.broken != 0) return whole;
    return {.batch = whole.batch, .query_start = whole.query_start + whole.queries, .rows = whole.rows - whole.queries};
  }

  /// Those that the decode kernel writes.
  WL_DEVICE Sequence for_decode(int entry) const {
    Sequence sequence = at(entry);
    if (lengths_.decode_up_to != 0) sequence.rows = sequence.queries <= lengths_.decode_up_to ? sequence.queries : 0;
    return sequence;
  }

 private:
  struct Span {
    int start, length;
    bool valid;
  };

  WL_DEVICE bool packed() const { return Config::kRaggedQueries && lengths_.queries.packed != 0; }

  static WL_DEVICE int read(const IntVector& vector, int index) {
    return kEarly ? ptx::load_early(vector.data + index * vector.stride) : vector[index];
  }

  /// What the offsets give sequence `batch`, or else the whole axis.
  static WL_DEVICE Span reserved_span(const LengthSource& side, int batch) {
    if (!side.offsets) return {0, side.capacity, true};
    const int begin = read(side.offsets, batch), end = read(side.offsets, batch + 1);
    const bool valid = begin >= 0 && begin <= end && (side.packed ? end : end - begin) <= side.capacity;
    return valid ? Span{side.packed ? begin : 0, end - begin, true} : Span{0, 0, false};
  }

  template <bool kMayHaveOffsets, bool kMayHaveLengths>
  static WL_DEVICE Span used_span(const LengthSource& side, int batch) {
    const Span reserved = kMayHaveOffsets ? reserved_span(side, batch) : Span{0, side.capacity, true};
    const int length = kMayHaveLengths && side.lengths ? read(side.lengths, batch) : reserved.length;
    const bool valid = reserved.valid && length >= 0 && length <= reserved.length && length <= side.longest;
    return {reserved.start, length, valid};
  }

  WL_DEVICE Sequence at(int entry) const {
    const LengthSource& side = lengths_.queries;
    if (disordered_) return {.rows = side.capacity, .broken = 1};
    if (Config::kRaggedQueries && entry >= lengths_.batch) {
      const int end = read(side.offsets, lengths_.batch);
      return entry == lengths_.batch ? Sequence{.rows = read(side.offsets, 0)}
                                     : Sequence{.query_start = end, .rows = side.capacity - end};
    }
    const Span queries = used_span<Config::kRaggedQueries, Config::kRaggedQueries>(side, entry);
    const Span keys = used_span < Config::kPageSize == 0 && Config::kRagged, Config::kRagged > (lengths_.keys, entry);
    const int rows = packed() ? reserved_span(side, entry).length : side.capacity;
    const bool skipped = Config::kPageSize != 0 && keys.length == 0;
    const bool broken = !queries.valid || !keys.valid || (Config::kAppends && !skipped && keys.length < queries.length);
    if (broken || skipped)
      return {.batch = entry, .query_start = queries.start, .rows = rows, .broken = broken ? 1 : 0};
    return {entry, queries.start, rows, queries.length, keys.start, keys.length};
  }

  const BatchLengths& lengths_;
  bool disordered_ = false;
};

}  // namespace warploom::device
