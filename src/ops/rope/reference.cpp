// Rotary embedding on the CPU, in double.
#include <atomic>

#include "core/elements.hpp"
#include "core/hadamard.hpp"
#include "core/threads.hpp"
#include "ops/rope/new_tokens.hpp"

namespace warploom::rope_ops {
namespace {

using device::Token;

Tensor row_of(const device::Strided& view, DType type, int channels, int batch, int head, int row) {
  const std::int64_t offset = batch * view.batch + head * view.head + row * view.row;
  return {static_cast<std::byte*>(view.data) + offset * size_of(type), type, {channels}, Dims{view.column}};
}

}  // namespace

void for_each_token(const device::TokenBatch& tokens, const std::function<void(const Token&)>& run) {
  bool ordered = true;
  for (int sequence = 0; tokens.offsets && sequence < tokens.sequences; ++sequence)
    ordered &= offsets_in_order(tokens, sequence);
  const std::int64_t count = std::int64_t{tokens.entries} * tokens.rows;
#pragma omp parallel for num_threads(loop_threads()) if (count > 64)
  for (std::int64_t index = 0; index < count; ++index) {
    const Token token = locate_token(tokens, index, ordered);
    if (token.state == Token::kBad) std::atomic_ref(*tokens.error_flag) = 1;
    if (token.state != Token::kSkipped) run(token);
  }
}

std::vector<double> transformed_row(DType type, int channels, const device::TokenRows& source,
                                    device::TokenTraits shape, const device::RopeArguments& rope, const Token& token,
                                    int head) {
  const Tensor values = row_of(source.rows, type, channels, token.sequence, head, token.row);
  const Tensor bias = row_of(source.bias, type, channels, 0, head, 0);
  const auto biased = [&](int channel) {
    return get(values, channel) + (source.bias.data != nullptr ? get(bias, channel) : 0);
  };
  std::vector<double> row(channels);
  for (int channel = 0; channel < channels; ++channel) {
    row[channel] = biased(channel);
    if (const device::RopePair pair = pair_of(shape, channel); pair.rotated) {
      const double angle = angle_of(
          rope, shape, frequency_of(rope, shape, log2_base_for(rope, shape, token), pair.index), token, pair.index);
      row[channel] =
          rope.magnitude * (row[channel] * std::cos(angle) + biased(pair.partner) * pair.sign * std::sin(angle));
    }
  }
  return row;
}

void rotate_reference(DType type, int channels, device::TokenTraits shape, bool spread,
                      const device::RotateArguments& arguments) {
  const int logn_length = arguments.rope.logn_length;
  for_each_token(arguments.tokens, [&](const Token& token) {
    const double factor =
        logn_length != 0 && token.position > logn_length ? std::log(token.position) / std::log(logn_length) : 1;
    for (int head = 0; head < arguments.source.heads; ++head) {
      std::vector<double> row =
          token.state == Token::kReal
              ? transformed_row(type, channels, arguments.source, shape, arguments.rope, token, head)
              : std::vector<double>(channels, token.state == Token::kBad ? NAN : 0);
      if (spread) spread_outliers(row);
      const Tensor out = row_of(arguments.out, type, channels, token.sequence, head, token.row);
      for (int channel = 0; channel < channels; ++channel) put(factor * row[channel], out, channel);
    }
  });
}

}  // namespace warploom::rope_ops
