#include "ops/attention/coded.hpp"

#include <bit>

#include "core/arithmetic.hpp"
#include "core/elements.hpp"
#include "runtime/kernel_views.hpp"

namespace warploom::attention_ops {
namespace {

/// At most one power of two cuts `size` into several `blocks`.
int block_shift(std::int64_t size, std::int64_t blocks) {
  return blocks <= 1 || size == 0 ? 31 : static_cast<int>(std::bit_width<std::uint64_t>(divide_up(size, blocks) - 1));
}

}  // namespace

bool Coded::is_scaled_by_head() const {
  const auto is_whole = [&](int axis) { return scales->size(axis) == 1 || scales->size(axis) == codes.size(axis); };
  return !scales || (!tiled && scales->dtype() != e8m0 && scales->size(1) == 1 && scales->size(3) == 1 && is_whole(0) &&
                     is_whole(2));
}

device::CodedView Coded::view() const {
  device::CodedView view{.codes = by_position(codes),
                         .shifts = {31, 31, 31, 31},
                         .positions = static_cast<int>(codes.size(1)),
                         .heads = static_cast<int>(codes.size(2)),
                         .channels = static_cast<int>(codes.size(3)),
                         .interleaved = interleaved ? 1 : 0};
  if (!scales) return view;
  view.tiled = tiled ? 1 : 0;
  view.scales_are_powers = scales->dtype() == e8m0 ? 1 : 0;
  view.scales = tiled ? device::Strided{scales->data()} : by_position(*scales);
  for (int axis = 0; axis < 4 && !tiled; ++axis) view.shifts[axis] = block_shift(codes.size(axis), scales->size(axis));
  return view;
}

std::optional<Tensor> check_scales(const Checker& check, const char* name, const std::optional<Tensor>& scales,
                                   const Tensor& codes, bool tiled) {
  if (!scales) return std::nullopt;
  if (!is_code(codes.dtype())) check.refuse("{} is given for {}; expected int8 or FP8 codes", name, to_string(codes));
  if (tiled) {
    check.input(name, *scales, {e8m0, u8});
    const std::int64_t count =
        round_up(codes.element_count() / codes.size(-1), 128) * round_up(divide_up(codes.size(-1), 32), 4);
    if (scales->element_count() != count ||
        (count != 0 && scales->strides() != Tensor(nullptr, e8m0, scales->shape()).strides()))
      check.expected(name, *scales, "{} contiguous scales, in tiles of 128 x 4", count);
    return Tensor(scales->data(), e8m0, scales->shape(), scales->device());
  }
  check.input(name, *scales, {e8m0, f32, scales->device().is_gpu() ? f32 : f64});
  if (scales->rank() > codes.rank()) check.expected(name, *scales, "at most {} axes", codes.rank());
  const Tensor whole = with_rank(*scales, 4), like = with_rank(codes, 4);
  Dims strides = whole.strides();
  for (int axis = 0; axis < 4; ++axis) {
    const std::int64_t size = like.size(axis), blocks = whole.size(axis);
    if (blocks != 1 && blocks != divide_up(size, std::int64_t{1} << block_shift(size, blocks))) {
      check.expected(name, *scales, "along each axis of {} one scale, or one for each block of a power of two",
                     to_string(codes.shape()));
    }
    if (blocks == 1) strides[axis] = 0;
  }
  return Tensor(whole.data(), whole.dtype(), whole.shape(), strides, whole.device());
}

void check_result_type(const Checker& check, const char* name, const Tensor& result, DType inputs) {
  if (!is_code(inputs)) return check.input(name, result, {inputs, i8, e4m3, e5m2});
  check.input(name, result, {i8, e4m3, e5m2, f16, bf16, f32, result.device().is_gpu() ? f32 : f64});
}

std::optional<Tensor> check_floats(const Checker& check, const char* name, const std::optional<Tensor>& floats,
                                   int count) {
  if (!floats) return std::nullopt;
  check.input(name, *floats, {f32, floats->device().is_gpu() ? f32 : f64});
  if (count == 1 && floats->element_count() == 1) return Tensor(floats->data(), floats->dtype(), {1}, floats->device());
  if (floats->shape() != Dims{count}) check.expected(name, *floats, "shape [{}]", count);
  return floats;
}

device::Encoding encoding_of(const std::optional<Tensor>& scales, const std::optional<Tensor>& amax, int place) {
  return {scales ? static_cast<const float*>(element_address(*scales, place)) : nullptr,
          amax ? static_cast<device::u32*>(element_address(*amax, place)) : nullptr};
}

}  // namespace warploom::attention_ops
