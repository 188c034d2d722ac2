// How kernels and the CPU reference find a token in a cache.
#pragma once

#include "ops/kv_cache/format.cuh"
#include "ops/rope/angles.cuh"

namespace warploom::device {

/// Keys `begin` up to `end`.
struct KeyRange {
  int begin, end;
};

/// The keys or the values of a cache. In both views `batch` is the stride of a page and `row` that of a slot.
struct Pool {
  Strided rows, parameters;
  const int* table;
  i64 table_batch, table_column;
  int pages;

  template <class Index>
  WL_SHARED bool has_page(Index page) const {
    return page >= 0 && page < pages;
  }
  WL_SHARED const int* table_entry(int sequence, int index) const {
    return table + sequence * table_batch + index * table_column;
  }
};

struct CacheArguments {
  Pool keys, values;
  int* error_flag;
};

/// What a call adds to a cache.
struct NewTokens {
  TokenRows keys, values;
  RopeArguments rope;
  IntVector read_only_lengths;
  Indices slots;  ///< If given, these place the tokens and the page tables are not used.
};

/// Where a new token goes.
struct Destination {
  enum State { kWrite, kSkip, kBad };

  State state;
  int key_page, value_page, slot;
};

WL_SHARED Destination destination_of(const CacheArguments& cache, const NewTokens& tokens, int page_size,
                                     const Token& token) {
  i64 key_page = 0, value_page = 0;
  u32 slot = static_cast<u32>(token.position) % page_size;
  if (tokens.slots) {
    const i64 place = tokens.slots.at(token.sequence, 0, token.row);
    if (place < 0) return {place == -1 ? Destination::kSkip : Destination::kBad};
    key_page = value_page = place / page_size;
    slot = static_cast<u32>(place % page_size);
  } else {
    if (token.start < 0) return {token.length == 0 ? Destination::kSkip : Destination::kBad};
    if (tokens.read_only_lengths && token.position < tokens.read_only_lengths[token.sequence])
      return {Destination::kSkip};
    key_page = *cache.keys.table_entry(token.sequence, token.position / page_size);
    value_page = *cache.values.table_entry(token.sequence, token.position / page_size);
  }
  if (!cache.keys.has_page(key_page) || !cache.values.has_page(value_page)) return {Destination::kBad};
  return {Destination::kWrite, static_cast<int>(key_page), static_cast<int>(value_page), static_cast<int>(slot)};
}

struct AppendArguments {
  TokenBatch batch;
  CacheArguments cache;
  NewTokens tokens;
};

struct GatherArguments {
  CacheArguments cache;
  Strided keys, values;
  IntVector lengths;
  int sequences, positions, heads;
  int capacity;  ///< What both the page table and the results can hold.
};

struct CopyArguments {
  CacheArguments cache;
  Indices from, to;
  int copies, heads;
};

}  // namespace warploom::device
