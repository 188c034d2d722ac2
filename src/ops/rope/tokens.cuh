// Finds the sequence and the position of each new token. Shared by kernels and CPU references.
#pragma once

#include "device/types.cuh"

namespace warploom::device {

struct TokenBatch {
  IntVector offsets;  ///< Given if sequences are packed into one entry.
  IntVector anchors;  ///< Each sequence's length before these tokens, or after. Zero before, if not given.
  IntVector counts;   ///< If given, a sequence's rows past its count are padding.
  int anchored_at_end;
  int entries, rows;  ///< The first two axes of the tokens' tensors.
  int sequences;
  int capacity;    ///< The longest that a sequence may become.
  int skip_up_to;  ///< Sequences with no more new tokens than this are left to another kernel.
  int* error_flag;
};

struct Token {
  enum State { kReal, kSkipped, kUnowned, kBad };

  State state;
  int sequence, row;     ///< Where it is in the tokens' tensors.
  int start;             ///< The position of its sequence's first new token. May be negative if anchored at the end.
  int position, length;  ///< `length` counts the new tokens.
};

WL_SHARED bool offsets_in_order(const TokenBatch& batch, int sequence) {
  const int begin = batch.offsets[sequence], end = batch.offsets[sequence + 1];
  return begin >= 0 && begin <= end && end <= batch.rows;
}

/// `ordered` says that the offsets of every sequence are in order.
WL_SHARED Token locate_token(const TokenBatch& batch, i64 index, bool ordered) {
  Token token{Token::kBad, static_cast<int>(index / batch.rows), static_cast<int>(index % batch.rows)};
  int first_row = 0, count = batch.rows;
  if (batch.offsets) {
    if (!ordered) return token;
    token.state = Token::kUnowned;
    if (token.row < batch.offsets[0] || token.row >= batch.offsets[batch.sequences]) return token;
    for (int end = batch.sequences; end - token.sequence > 1;) {
      const int middle = (token.sequence + end) / 2;
      const bool later = batch.offsets[middle] <= token.row;
      token.sequence = later ? middle : token.sequence;
      end = later ? end : middle;
    }
    first_row = batch.offsets[token.sequence];
    count = batch.offsets[token.sequence + 1] - first_row;
  }
  if (batch.counts) {
    const int given = batch.counts[token.sequence];
    token.state = given < 0 || given > count ? Token::kBad : Token::kUnowned;
    if (token.state == Token::kBad || token.row - first_row >= given) return token;
    count = given;
  }
  const int anchor = batch.anchors ? batch.anchors[token.sequence] : 0;
  const bool valid = anchor >= 0 && anchor <= batch.capacity - (batch.anchored_at_end != 0 ? 0 : count);
  token.state = !valid ? Token::kBad : count <= batch.skip_up_to ? Token::kSkipped : Token::kReal;
  if (!valid) return token;
  token.start = batch.anchored_at_end != 0 ? anchor - count : anchor;
  token.position = token.start + token.row - first_row;
  token.length = token.start + count;
  return token;
}

}  // namespace warploom::device
