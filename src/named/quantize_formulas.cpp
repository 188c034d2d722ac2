// Transformer Engine's quantisation formulas. Each step rounds to float32, so that the CPU gives the GPU's codes.
#include <array>
#include <cfloat>
#include <cmath>
#include <utility>

#include "core/fail.hpp"
#include "named/recipes.hpp"

namespace warploom {
namespace {

Expr single_precision(const Expr& x) { return cast(x, f32); }
Expr inverse_of(const Expr& x) { return single_precision(1 / x); }
Expr power_of_two_below(const Expr& x) { return float_from_bits(float_bits(x) & 0x7f800000); }
bool has_float_scales(QuantizedFormat format) { return format <= QuantizedFormat::int8; }

DType code_type(QuantizedFormat format) {
  constexpr std::array kTypes{e4m3, e5m2, i8, e4m3, e5m2, u8};
  return kTypes.at(static_cast<std::size_t>(format));
}

float largest_code(QuantizedFormat format) {
  constexpr std::array kLargest{448.0F, 57344.0F, 127.0F, 448.0F, 57344.0F, 6.0F};
  return kLargest.at(static_cast<std::size_t>(format));
}

/// A quantisation with its defaults settled.
struct Scheme : Quantization {
  explicit Scheme(const Quantization& how) : Quantization(how), floats(has_float_scales(format)) {
    if (granularity == Granularity::usual) granularity = floats ? Granularity::tensor : Granularity::block;
    const bool blocked = granularity >= Granularity::block;
    if (!floats && !blocked) reject("MXFP8 and NVFP4 are scaled by block or by square, not by tensor or row");
    if (!(min_amax >= 0 && min_amax <= FLT_MAX))
      reject("min_amax is {}; expected a finite number, zero or more", min_amax);
    columns = !blocked ? 0 : floats ? 128 : format == QuantizedFormat::nvfp4 ? 16 : 32;
    rows = granularity == Granularity::tensor ? 0 : granularity == Granularity::square ? columns : 1;
    power_of_two = power_of_two.value_or(blocked && format != QuantizedFormat::int8);
  }

  /// The scales that are stored, spread over the matrix. One of 8 bits is stored for each row of a square.
  Expr spread(const Expr& scales, const Indices& shape) const {
    return columns == 0 ? scales : expand_blocks(scales, {floats ? rows : 1, columns}, shape);
  }

  bool floats;
  int rows = 0, columns = 0;  ///< What shares a scale; zero is all.
};

Indices matrix_shape(const Indices& shape) {
  if (shape.empty()) reject("a quantised tensor needs at least one axis");
  return {product(std::span(shape).first(shape.size() - 1)), shape.back()};
}

/// In a tile, row r and column c are at byte 16 (r % 32) + 4 (r / 32) + c.
const std::vector<int> kTileOrder{0, 3, 2, 1, 4};

Expr to_tiles(Expr scales) {
  const Index down = blocks_in(shape_of(scales)[0], 128), across = blocks_in(shape_of(scales)[1], 4);
  scales = pad_with_zeros(scales, 1, 0, across * 4 - shape_of(scales)[1]);
  scales = pad_with_zeros(scales, 0, 0, down * 128 - shape_of(scales)[0]);
  scales = reshape_to(reshape_to(scales, {down, 4, 32, shape_of(scales)[1]}), {down, 4, 32, across, 4});
  return reshape_to(permute(scales, kTileOrder), {down * 128, across * 4});
}

Expr from_tiles(const Expr& tiles, const Index& rows, const Index& columns) {
  const Index down = blocks_in(rows, 128), across = blocks_in(columns, 4);
  const Expr ordered =
      permute(reshape_to(broadcast_to(tiles, {down * 128, across * 4}), {down, across, 32, 4, 4}), kTileOrder);
  const Expr padded = reshape_to(reshape_to(ordered, {down, 4, 32, across * 4}), {down * 128, across * 4});
  return narrow(narrow(padded, 0, 0, rows), 1, 0, columns);
}

/// The magnitudes are 0, 0.5, 1, 1.5, 2, 3, 4 and 6. Added to 2^23, a float rounds to a whole number in its low bits.
Expr e2m1_code(const Expr& x) {
  const Expr size = minimum(abs(x), 6);
  const Expr rounded =
      where(size < 2, fma(size, 2, 0x1p23), where(size < 4, size + (0x1p23 + 2), fma(size, 0.5, 0x1p23 + 4)));
  // NOLINTNEXTLINE(misc-redundant-expression): false for a NaN.
  return where(size == size, (float_bits(rounded) & 7) | (float_bits(x) >> 28 & 8), 7);
}

/// The bytes could not show that a row's last value is padding.
Expr in_pairs(const Expr& matrix) {
  const auto checked = named::in_whole_groups(stop_gradient(matrix), 2, "row of NVFP4, whose length must be even");
  if (checked) return *checked;
  reject("a row of NVFP4 has {} values; expected an even number", shape_of(matrix)[1].number());
}

/// Each bit of the result depends on every bit of `x`. The multipliers are MurmurHash3's.
Expr scrambled(Expr x) {
  x = (x ^ (x >> 16 & 0xffff)) * static_cast<int>(0x85ebca6b);
  x = (x ^ (x >> 13 & 0x7ffff)) * static_cast<int>(0xc2b2ae35);
  return x ^ (x >> 16 & 0xffff);
}

/// One of the two nearest E2M1 values, each as likely as it is near. Only the seed and the position decide the draw.
Expr e2m1_at_random(const Expr& matrix, const Expr& seed) {
  const Expr bits = scrambled(scrambled(scrambled(seed) + index(matrix, 0)) ^ index(matrix, 1) * 0x2545f491);
  const Expr size = minimum(abs(matrix), 6), steps = size * where(size < 2, 2, where(size < 4, 1, 0.5));
  const Expr below = floor(steps), chosen = where((bits & 0xffffff) * 0x1p-24 < steps - below, below + 1, below);
  const Expr rounded = chosen * where(size < 2, 0.5, where(size < 4, 1, 2));
  return where(float_bits(matrix) < 0, -rounded, rounded);
}

Expr e2m1_value(const Expr& code) {
  const Expr step = code & 7, size = where(step < 4, 0.5 * step, where(step < 6, step - 2, 2 * step - 8));
  return where(code < 8, size, -size);
}

Expr e4m3_above(const Expr& x) {
  const Expr nearest = widen(cast(x, e4m3));
  return cast(where(nearest < x, nearest + maximum(power_of_two_below(nearest) * 0.125, 0x1p-9), nearest), e4m3);
}

/// FP8 keeps a NaN in its code, so there the scale passes over it. The other formats keep it in the scale.
Expr amax_of(const Expr& matrix, const Scheme& scheme) {
  const bool fp8 = scheme.floats && scheme.format != QuantizedFormat::int8;
  const Fold mode = fp8 ? Fold::max_number : Fold::max;
  if (scheme.rows == 0) return reshape_to(fold(abs(matrix), mode, {0, 0}), {});
  Expr amax = fold(abs(matrix), mode, {scheme.rows, scheme.columns});
  if (scheme.floats || scheme.rows == 1) return amax;
  // The maximum changes nothing, but shows the fuser that both reductions run over the same elements.
  return fold(maximum(abs(matrix), expand_blocks(amax, {scheme.rows, scheme.columns}, shape_of(matrix))), mode,
              {1, scheme.columns});
}

Expr scale_for(const Expr& amax, double largest, double on_overflow) {
  const Expr scale = single_precision(largest / amax);
  return where(amax > 0 && amax < HUGE_VAL, where(scale < HUGE_VAL, scale, on_overflow), 1);
}

struct Coded {
  Expr data, scales;
};

/// `whole_scale` is the given scale, or NVFP4's for the tensor.
Coded encode(const Expr& matrix, const Scheme& scheme, const std::optional<Expr>& whole_scale, DType source,
             const std::optional<Expr>& seed) {
  const float largest = largest_code(scheme.format);
  const auto scaled = [&](const Expr& factors) {
    return single_precision(matrix * scheme.spread(factors, shape_of(matrix)));
  };
  const auto stored = [&](const Expr& scales) { return scheme.tiled_scales ? to_tiles(scales) : scales; };
  const Expr amax = amax_of(matrix, scheme);
  if (scheme.format == QuantizedFormat::nvfp4) {
    const Expr scales = scheme.round_scales_up
                            ? e4m3_above(single_precision(single_precision(amax * *whole_scale) / 6))
                            : cast(single_precision(amax * single_precision(*whole_scale * double{1 / largest})), e4m3);
    const Expr factors = minimum(inverse_of(single_precision(scales * inverse_of(*whole_scale))), double{FLT_MAX});
    const Expr values = seed ? e2m1_at_random(scaled(factors), *seed) : scaled(factors);
    return {pack_fields(e2m1_code(in_pairs(values)), 4), stored(scales)};
  }
  if (!scheme.floats) {
    const Expr scales = cast(single_precision(amax * double{1 / largest}), e8m0);
    return {cast(scaled(inverse_of(scales)), code_type(scheme.format)), stored(scales)};
  }
  const double on_overflow = scheme.columns != 0 && source == bf16 ? 0x1.fep127 : FLT_MAX;
  Expr scale = scale_for(maximum(amax, double{scheme.min_amax}), largest, on_overflow);
  scale = whole_scale.value_or(*scheme.power_of_two ? power_of_two_below(scale) : scale);
  if (scheme.format != QuantizedFormat::int8) return {cast(scaled(scale), code_type(scheme.format)), inverse_of(scale)};
  return {cast(round(maximum(scaled(scale), -127)), i8), where(amax < HUGE_VAL, inverse_of(scale), double{NAN})};
}

}  // namespace

Quantized<Expr> quantize(const Expr& x, const Quantization& how, const std::optional<Expr>& given_scale,
                         const std::optional<Expr>& seed) {
  const Scheme scheme(how);
  const bool nvfp4 = how.format == QuantizedFormat::nvfp4;
  if (given_scale && scheme.rows != 0 && !nvfp4)
    reject("a scale is given for the whole tensor, but rows or blocks are to have their own");
  if (seed && !nvfp4) reject("a seed is given, but only NVFP4 rounds at random");
  if (seed && seed->dtype() != i32) reject("seed is {}; expected int32", name_of(seed->dtype()));
  // The two copies must not make the same errors.
  const auto seed_of_copy = [&](int copy) -> std::optional<Expr> {
    if (!seed) return std::nullopt;
    return scrambled(named::only_element(*seed)) + copy;
  };
  const Expr matrix = reshape_to(single_precision(stop_gradient(x)), matrix_shape(shape_of(x)));
  const Expr amax = scheme.rows == 0 ? maximum(amax_of(matrix, scheme), 0) : amax_of(matrix, Scheme({}));
  std::optional<Expr> whole_scale;
  if (nvfp4) whole_scale = scale_for(amax, 448 * 6, FLT_MAX);
  if (given_scale) whole_scale = stop_gradient(named::single(*given_scale));

  const Coded coded = encode(matrix, scheme, whole_scale, x.dtype(), seed_of_copy(0));
  Indices shape = shape_of(x);
  shape.back() = shape_of(coded.data).back();
  Quantized<Expr> parts{.how = how,
                        .data = reshape_to(coded.data, shape),
                        .scales = coded.scales,
                        .amax = amax,
                        .given_scale = given_scale,
                        .seed = seed};
  if (nvfp4) parts.tensor_scale = inverse_of(*whole_scale);
  if (nvfp4 && shape_of(matrix)[0].constant().value_or(0) % 2 != 0) return parts;
  const Coded turned = scheme.rows == 0 ? Coded{transpose(coded.data), coded.scales}
                                        : encode(transpose(matrix), scheme, whole_scale, x.dtype(), seed_of_copy(1));
  parts.transposed_data = turned.data;
  parts.transposed_scales = turned.scales;
  return parts;
}

Expr dequantize(const Quantized<Expr>& x) {
  const Scheme scheme(x.how);
  const bool nvfp4 = x.how.format == QuantizedFormat::nvfp4;
  const DType scale_type = scheme.floats ? f32 : nvfp4 ? e4m3 : e8m0;
  if (x.data.dtype() != code_type(x.how.format) || x.scales.dtype() != scale_type) {
    reject("data is {} and scales is {}; expected {} and {}", name_of(x.data.dtype()), name_of(x.scales.dtype()),
           name_of(code_type(x.how.format)), name_of(scale_type));
  }
  if (nvfp4 && !x.tensor_scale) reject("NVFP4 needs its tensor_scale");
  return values_of(x);
}

FactorFormat factor_format(const Quantization& how) {
  const Scheme scheme(how);
  return {how.format == QuantizedFormat::nvfp4 ? Packing::e2m1 : Packing::none, scheme.floats ? scheme.rows : 1,
          scheme.columns, !scheme.floats && scheme.tiled_scales};
}

Expr values_of(const Factor<Expr>& x) {
  const FactorFormat& format = x.format;
  Expr codes =
      format.packing == Packing::none ? x.data : unpack_fields(x.data, 4, matrix_shape(shape_of(x.data))[1] * 2);
  if (format.packing == Packing::e2m1) codes = e2m1_value(codes);
  if (format.packing == Packing::int4) codes = (codes ^ 8) - 8;
  if (format.packing == Packing::uint4 && !x.zeros) codes = codes - 8;
  const bool per_matrix = x.scales && x.scales->rank() > 2;
  const Indices shape = per_matrix ? shape_of(codes) : matrix_shape(shape_of(codes));
  const auto spread = [&](Expr blocks) {
    if (format.block_rows == 0 && format.block_columns == 0 && !per_matrix) return named::only_element(blocks);
    Indices lines = shape;
    if (format.block_rows == 0) lines.end()[-2] = 1;
    if (format.block_columns == 0) lines.back() = 1;
    const int rows = std::max(format.block_rows, 1), columns = std::max(format.block_columns, 1);
    if (format.tiled_scales) blocks = from_tiles(blocks, blocks_in(lines[0], rows), blocks_in(lines[1], columns));
    return rows == 1 && columns == 1 ? broadcast_to(blocks, lines)
                                     : expand_blocks(blocks, last_blocks(blocks, rows, columns), lines);
  };
  Expr values = widen(reshape_to(codes, shape));
  if (x.zeros) values = values - spread(*x.zeros);
  if (x.scales) values = values * stop_gradient(spread(*x.scales));
  return reshape_to(x.tensor_scale ? values * stop_gradient(named::single(*x.tensor_scale)) : values, shape_of(codes));
}

named::Values named::dequantize_recipe(const Given& given) {
  return {{"out", dequantize({given.request.quantization.value_or(Quantization{}), given["data"], given["scales"],
                              given.optional("tensor_scale")})}};
}

named::Values named::update_scaling_recipe(const Given& given) {
  const Expr history = given["history"];
  for (const char* name : {"history", "scale", "amax"}) {
    if (given[name].dtype() != f32) reject("{} is {}; expected float32", name, name_of(given[name].dtype()));
  }
  const auto format = static_cast<QuantizedFormat>(given.request.variant);
  if (!has_float_scales(format)) reject("the format is MXFP8 or NVFP4; expected e4m3, e5m2 or int8");
  const int last = checked_axis("the history", history, -1);
  Indices column = shape_of(history);
  const Indices shape(column.begin(), column.end() - 1);
  const Index length = std::exchange(column[last], 1);
  const Expr newest = reshape_to(broadcast_to(given["amax"], shape), column);
  const Expr updated = narrow(concatenate({newest, history}, last), last, 0, length);
  const Expr amax = reshape_to(given.request.flag ? newest : fold_rows(updated, Fold::max_number), shape);
  const Expr scale =
      minimum(single_precision(double{largest_code(format)} * given["margin_factor"] / amax), double{FLT_MAX});
  return {{"new_history", updated},
          {"new_scale", where(amax > 0 && amax < HUGE_VAL, scale, broadcast_to(given["scale"], shape))}};
}

}  // namespace warploom
