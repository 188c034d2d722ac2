#pragma once

#include <cstdint>
#include <optional>

#include "plan/operation.hpp"
#include "warploom/attention.hpp"

namespace warploom::attention_ops {

/// The most positions in a sequence, or tokens in a packed batch.
inline constexpr std::int64_t kMaxLength = (1 << 29) - 1024;
inline constexpr int kMaxChannels = 512;

/// What selects and specialises a kernel.
struct Traits {
  std::uint16_t key_channels = 0, value_channels = 0;
  DType element{}, bias_type{}, slope_type{}, sink_type{};
  bool has_bias = false, has_mask = false, has_softcap = false, has_alibi = false, has_sinks = false;
  bool has_statistics = false, has_left_window = false, has_right_window = false;
  bool positive_scale = false;
  bool ragged = false;           ///< Some length lives on the device.
  bool aligned_inputs = false;   ///< Rows of q, k and v are contiguous and start at multiples of 16 bytes.
  bool mappable_inputs = false;  ///< The copy engine can read them too.
  bool chunked_output = false;   ///< Rows of the output are whole, aligned 16-byte chunks of a 16-bit type.
  bool unused = false;
};

/// The queries' or the keys' lengths.
struct Lengths {
  std::optional<Tensor> lengths, offsets;
  bool packed = false;
  int capacity = 0;  ///< Positions in the tensor: per sequence, or in all if it is packed.
  int longest = 0;   ///< What bias and mask cover.
};

/// A checked attention call. Packed tensors gain a batch axis of size one and stride zero, and optional inputs are
/// broadcast in full, so that what follows has one layout to handle.
class Problem final : public Operation {
 public:
  Problem(const Tensor& out, const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options,
          bool planning = false);

  const Family& family() const override;
  Device device() const override { return q.device(); }
  Signature signature() const override { return Signature(traits); }
  std::string describe() const override;
  bool empty() const override { return out.element_count() == 0; }
  void run_reference() const override;

  Tensor out, q, k, v;                          ///< [batch, position, head, channel]
  std::optional<Tensor> bias, mask;             ///< [batch, head, query, key]
  std::optional<Tensor> alibi_slopes, sinks;    ///< [batch, head]
  std::optional<Tensor> lse, row_max, row_sum;  ///< [batch, head, query]
  Lengths queries, keys;
  int batch = 0, heads = 0;
  int window_left = 0, window_right = 0;
  bool top_left = false;
  double scale = 0, softcap = 0;
  Traits traits;
};

}  // namespace warploom::attention_ops
