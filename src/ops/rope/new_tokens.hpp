// The host's side of kernels that walk a call's new tokens.
#pragma once

#include <functional>
#include <vector>

#include "core/checker.hpp"
#include "ops/rope/angles.cuh"
#include "runtime/kernel.hpp"
#include "runtime/kernel_source.hpp"
#include "warploom/rope.hpp"

namespace warploom::rope_ops {

/// The most positions in a sequence, or tokens in a packed batch.
inline constexpr int kMaxLength = (1 << 29) - 1024;
inline constexpr int kMaxChannels = 576;
inline constexpr int kRopeTableBytes = 4 * kMaxChannels + 8;

/// Checks the type of the tensor that sets a call's type. Only the CPU has float64.
void check_activation_type(const Checker& check, const char* name, const Tensor& tensor);
/// Checks the rank and the limits of [batch, position, head, channel], or [token, head, channel] if it `may_be_packed`.
void check_token_shape(const Checker& check, const char* name, const Tensor& tensor, bool may_be_packed,
                       const char* offsets_name);
/// How many sequences the tensor holds.
int count_sequences(const Checker& check, const Tensor& tokens, const char* offsets_name,
                    const std::optional<Tensor>& offsets);

/// `anchors` and `offsets` must have been checked. The error flag is set only at launch.
device::TokenBatch token_batch(const Tensor& tokens, int sequences, const std::optional<Tensor>& offsets,
                               const std::optional<Tensor>& anchors);
/// Checks an int32 or int64 tensor with an entry for each token, after `leading` axes of three.
device::Indices per_token_indices(const Checker& check, const char* name, const Tensor& indices, const Tensor& tokens,
                                  int leading = 0);

/// Rotary embedding, checked against the tensor that it turns.
struct CheckedRope {
  CheckedRope() = default;
  CheckedRope(const Checker& check, const Rope& rope, const Tensor& tokens, int sequences);

  device::TokenTraits shape{};
  device::RopeArguments arguments{};
};

/// Adds what kernels must know of one tensor of tokens.
void note_rows(device::TokenTraits& traits, const device::TokenRows& rows);
KernelSource& add_rope_config(KernelSource& source, device::TokenTraits shape);

/// `spread` adds the rotation that a 4-bit cache needs of its queries.
KernelSource rotate_source(DType type, int channels, device::TokenTraits shape, bool spread);
void launch_rotate(const Kernel& kernel, const device::RotateArguments& arguments, Device device, cuda::Stream stream);

/// The CPU's `for_each_token`.
void for_each_token(const device::TokenBatch& tokens, const std::function<void(const device::Token&)>& run);
/// One head of a token, after its bias and the rotation. `shape` may have no channels.
std::vector<double> transformed_row(DType type, int channels, const device::TokenRows& source,
                                    device::TokenTraits shape, const device::RopeArguments& rope,
                                    const device::Token& token, int head);
void rotate_reference(DType type, int channels, device::TokenTraits shape, bool spread,
                      const device::RotateArguments& arguments);

}  // namespace warploom::rope_ops
