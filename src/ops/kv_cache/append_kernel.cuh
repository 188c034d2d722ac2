#pragma once

#include "ops/kv_cache/writer.cuh"

namespace warploom::device {

extern "C" __global__ void WL_KERNEL_NAME(const __grid_constant__ AppendArguments args) {
  auto& rope = shared_memory<RopeTable<Config>>();
  rope.fill(args.tokens.rope, static_cast<int>(blockDim.x));
  // A warp for each head: there are few of them, and quantising one is a long chain of steps.
  for_each_token(args.batch, args.tokens.keys.heads, 1, [&](const Token& token, int head, int /*end_head*/) {
    if (token.state == Token::kReal) store_token<Config>(args.cache, args.tokens, rope, token, head);
  });
}

}  // namespace warploom::device
