// Makes weights with a scale for each group, from values or from a checkpoint, and prunes weights to 2:4.
#include "warploom/weights.hpp"

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "expr/origin.hpp"
#include "named/recipes.hpp"

namespace warploom {
namespace {

int bits_of(const FactorFormat& format) {
  if (format.packing > Packing::uint4 || format.block_rows != 1 || format.block_columns < 0 || format.tiled_scales)
    reject("the format is not one of unsigned codes in groups along a row; take it from weight_layout");
  return format.packing == Packing::none ? 8 : 4;
}

Expr packed(const Expr& codes, int bits) {
  if (bits == 8) return cast(codes, u8);
  const auto pairs = named::in_whole_groups(codes + 0, 2, "row of 4-bit codes, whose length must be even");
  if (!pairs) reject("a row has {} values; expected an even number", shape_of(codes).back().number());
  return pack_fields(*pairs, 4);
}

/// The fields of each int32 along the last axis. AWQ puts field i at place 0, 4, 1, 5, 2, 6, 3, 7.
Expr fields_of(const Expr& words, int bits, bool interleaved) {
  const int count = 32 / bits;
  Indices shape = shape_of(words);
  shape.back() = shape.back() * count;
  const Expr spread = expand_blocks(words, last_blocks(words, 1, count), shape),
             field = index(spread, -1) & (count - 1);
  return spread >> (interleaved ? (field & 1) << 2 | field >> 1 : field) * bits & ((1 << bits) - 1);
}

named::Call& with_parts(named::Call& call, const Factor<Tensor>& out) {
  if (!out.scales || !out.zeros)
    reject("the weight to write has no scales or no zeros; take its parts from weight_layout");
  return call.out("data", out.data).out("group_scales", out.scales).out("zeros", out.zeros);
}

}  // namespace

named::Values named::quantize_weight_recipe(const Given& given) {
  const FactorFormat& format = given.request.product->weight;
  const int bits = bits_of(format), top = (1 << bits) - 1;
  const Expr weight = stop_gradient(given.floating("matrix"));
  const DType scale_type = given.request.product->options.dtype.value_or(weight.dtype());
  const int group = format.block_columns;
  if (weight.rank() < 2 || (group != 0 && (group < 8 || group > 128 || (group & (group - 1)) != 0)))
    reject("the weight is {} and a group is {}; expected a matrix, and 8, 16, 32, 64, 128, or 0 for a whole row",
           to_string(shape_of(weight)), group);
  const std::vector<int> blocks = last_blocks(weight, 1, group);
  const auto spread = [&](const Expr& x) { return group == 0 ? x : expand_blocks(x, blocks, shape_of(weight)); };
  // The range holds zero, so that the zero is a code.
  const Expr low = minimum(fold(widen(weight), Fold::min, blocks), 0),
             high = maximum(fold(widen(weight), Fold::max, blocks), 0);
  const Expr exact = cast(cast(high - low, f32) / top, f32);
  const Expr scales = cast(where(exact == 0, 1, maximum(exact, scale_type == f16 ? 0x1p-24 : 0x1p-126)), scale_type);
  const auto steps = [&](const Expr& x, const Expr& step) { return round(cast(widen(x) / widen(step), f32)); };
  const Expr zeros = cast(clamp(steps(-low, scales), 0, top), u8);
  return {{"data", packed(cast(clamp(steps(weight, spread(scales)) + spread(zeros), 0, top), i32), bits)},
          {"group_scales", scales},
          {"zeros", zeros}};
}

named::Values named::import_weight_recipe(const Given& given) {
  const FactorFormat& format = given.request.product->weight;
  const int bits = bits_of(format);
  const auto kind = static_cast<Checkpoint>(given.request.variant);
  for (const char* name : {"qweight", "qzeros", "scales"}) {
    if (given[name].rank() != 2 || (name[0] == 'q' && given[name].dtype() != i32))
      reject("{} is {} {}; expected a matrix{}", name, name_of(given[name].dtype()), to_string(shape_of(given[name])),
             name[0] == 'q' ? " of int32" : "");
  }
  const bool awq = kind == Checkpoint::awq;
  if (awq && bits != 4) reject("an AWQ checkpoint has 4 bits, not {}", bits);
  const Expr codes =
      awq ? transpose(fields_of(given["qweight"], bits, true)) : fields_of(transpose(given["qweight"]), bits, false);
  const Indices shape{shape_of(codes)[0],
                      format.block_columns == 0 ? 1 : blocks_in(shape_of(codes)[1], format.block_columns)};
  const Expr zeros =
      (transpose(fields_of(given["qzeros"], bits, awq)) + (kind == Checkpoint::gptq ? 1 : 0)) & ((1 << bits) - 1);
  return {{"data", packed(codes, bits)},
          {"group_scales", broadcast_to(transpose(given.floating("scales")), shape)},
          {"zeros", cast(broadcast_to(zeros, shape), u8)}};
}

Factor<Tensor> weight_layout(const Dims& shape, DType dtype, WeightFormat format) {
  if (shape.size() < 2 || (format.bits != 4 && format.bits != 8) || format.group < 0 ||
      shape.end()[-1] * format.bits % 8 != 0) {
    reject(
        "weight_layout: the shape is {}, with {} bits in groups of {}; expected a matrix of whole bytes, 4 or 8 bits, "
        "and no negative group",
        to_string(shape), format.bits, format.group);
  }
  const int last = shape.size() - 1;
  Dims codes = shape, groups = shape;
  codes[last] = shape[last] * format.bits / 8;
  groups[last] = format.group == 0 ? 1 : divide_up(shape[last], format.group);
  return {Tensor(nullptr, u8, codes),
          {format.bits == 4 ? Packing::uint4 : Packing::none, 1, format.group},
          Tensor(nullptr, dtype, groups),
          Tensor(nullptr, u8, groups)};
}

void quantize_weight(const Factor<Tensor>& out, const Tensor& weight, Stream stream) {
  named::Call call({.operation = "quantize_weight",
                    .product = named::ProductRequest{.weight = out.format,
                                                     .options = {.dtype = out.scales.value_or(weight).dtype()}}});
  with_parts(call.in("matrix", weight), out).run(stream);
}

void import_weight(const Factor<Tensor>& out, Checkpoint kind, const Tensor& qweight, const Tensor& qzeros,
                   const Tensor& scales, Stream stream) {
  named::Call call({.operation = "import_weight",
                    .variant = static_cast<int>(kind),
                    .product = named::ProductRequest{.weight = out.format}});
  with_parts(call.in("qweight", qweight).in("qzeros", qzeros).in("scales", scales), out).run(stream);
}

Expr prune(const Expr& weight) {
  const int last = checked_axis("prune", weight, -1);
  const auto whole =
      named::in_whole_groups(stop_gradient(weight), 4, "pruned row, whose length must be a multiple of 4");
  if (!whole) reject("prune: a row has {} values; expected a multiple of 4", shape_of(weight)[last].number());
  // A NaN counts as the largest, so that it is not lost. Of equals, the earlier stay.
  const Expr sizes = where(abs(*whole) >= 0, abs(*whole), HUGE_VAL), place = index(weight, last) & 3;
  Expr larger = 0;
  for (int other = 0; other < 4; ++other) {
    const Expr column = narrow(sizes, last, other, blocks_in(shape_of(weight)[last], 4), 4);
    const Expr rival = expand_blocks(column, last_blocks(weight, 1, 4), shape_of(weight));
    larger = larger + (rival > sizes || (rival == sizes && place > other));
  }
  return Origin("prune", {weight}).gives(cast(where(larger < 2, weight, 0), weight.dtype()));
}

void prune(const Tensor& out, const Tensor& weight, Stream stream) {
  named::Call({.operation = "prune"}).in("matrix", weight).out("out", out).run(stream);
}

}  // namespace warploom
