// Turns lengths and offsets on the device into sequences whose every index can be trusted.
#pragma once

#include "device/base.cuh"
#include "ops/attention/arguments.cuh"

namespace warploom::device {

/// The entries of a batch: its sequences and, if queries are packed, the rows before the first and after the last.
class BatchEntries {
 public:
  /// The whole block calls this.
  explicit WL_DEVICE BatchEntries(const BatchLengths& lengths) : lengths_(lengths) {
    if (lengths.queries.packed == 0) return;
    // Once packed offsets are out of order, no row can be said to belong to any sequence.
    for (int batch = static_cast<int>(threadIdx.x); batch < lengths.batch; batch += static_cast<int>(blockDim.x)) {
      disordered_ |= !reserved_span(lengths.queries, batch).valid;
    }
    disordered_ = __syncthreads_or(disordered_) != 0;
  }

  WL_DEVICE int count() const { return disordered_ ? 1 : lengths_.batch + (lengths_.queries.packed != 0 ? 2 : 0); }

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

  /// What the offsets give sequence `batch`, or else the whole axis.
  static WL_DEVICE Span reserved_span(const LengthSource& side, int batch) {
    if (!side.offsets) return {0, side.capacity, true};
    const int begin = side.offsets[batch], end = side.offsets[batch + 1];
    const bool valid = begin >= 0 && begin <= end && (side.packed ? end : end - begin) <= side.capacity;
    return valid ? Span{side.packed ? begin : 0, end - begin, true} : Span{0, 0, false};
  }

  static WL_DEVICE Span used_span(const LengthSource& side, int batch) {
    const Span reserved = reserved_span(side, batch);
    const int length = side.lengths ? side.lengths[batch] : reserved.length;
    const bool valid = reserved.valid && length >= 0 && length <= reserved.length && length <= side.longest;
    return {reserved.start, length, valid};
  }

  WL_DEVICE Sequence at(int entry) const {
    const LengthSource& side = lengths_.queries;
    if (disordered_) return {.rows = side.capacity, .broken = 1};
    if (entry >= lengths_.batch) {
      const int end = side.offsets[lengths_.batch];
      return entry == lengths_.batch ? Sequence{.rows = side.offsets[0]}
                                     : Sequence{.query_start = end, .rows = side.capacity - end};
    }
    const Span queries = used_span(side, entry), keys = used_span(lengths_.keys, entry);
    const int rows = side.packed ? reserved_span(side, entry).length : side.capacity;
    const bool skipped = lengths_.paged != 0 && keys.length == 0;
    const bool broken =
        !queries.valid || !keys.valid || (lengths_.appends != 0 && !skipped && keys.length < queries.length);
    if (broken || skipped)
      return {.batch = entry, .query_start = queries.start, .rows = rows, .broken = broken ? 1 : 0};
    return {entry, queries.start, rows, queries.length, keys.start, keys.length};
  }

  const BatchLengths& lengths_;
  bool disordered_ = false;
};

}  // namespace warploom::device
