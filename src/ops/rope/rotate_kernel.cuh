// Bias, rotary embedding and log-n scaling, from one tensor into another.
#pragma once

#include "device/hadamard.cuh"
#include "ops/rope/rotary.cuh"

namespace warploom::device {

extern "C" __global__ void WL_KERNEL_NAME(const __grid_constant__ RotateArguments args) {
  using T = Config::Element;
  using Row = Rotary<Config>::Row;
  auto& table = shared_memory<RopeTable<Config>>();
  table.fill(args.rope, static_cast<int>(blockDim.x));
  for_each_token(args.tokens, args.source.heads, kHeadsPerTask, [&](const Token& token, int first_head, int end_head) {
    const auto store = [&](const Row& row, int head) {
      row.store<!Config::kStridedTokens && Config::kKeyChannels % 2 == 0>(
          address_of<T>(args.out, token.sequence, head, token.row), args.out.column);
    };
    if (token.state != Token::kReal) {
      Row filler;
      filler.fill([&](int) { return token.state == Token::kBad ? not_a_number() : 0; });
      WL_NO_UNROLL for (int head = first_head; head < end_head; ++head) store(filler, head);
      return;
    }
    const Rotary<Config> rotary(args.rope, table, token);
    const float factor = logn_factor(args.rope, token);
    // Several heads are read before any is written, to keep enough loads in flight.
    constexpr int kTogether = Row::kBlocks <= 2 ? 4 : Row::kBlocks <= 4 ? 2 : 1;
    WL_NO_UNROLL for (int head = first_head; head < end_head; head += kTogether) {
      Row rows[kTogether];
      WL_UNROLL for (int i = 0; i < kTogether; ++i) {
        const TokenRow<Config> source(args.source, token, min(head + i, end_head - 1));
        rows[i].fill(source);
        rotary.apply(rows[i], source);
      }
      WL_UNROLL for (int i = 0; i < kTogether; ++i) {
        rows[i].scale(factor);
        if constexpr (Config::kSpreadOutliers) spread_outliers(rows[i]);
        if (head + i < end_head) store(rows[i], head + i);
      }
    }
  });
}

}  // namespace warploom::device
