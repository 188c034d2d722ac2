// Transformer Engine's quantisation formulas. Each step rounds to float32, so that the CPU gives the GPU's codes.
#include <array>
#include <cfloat>
#include <cmath>
#include <utility>

#include "core/fail.hpp"
#include "expr/option_fields.hpp"
#include "expr/origin.hpp"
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
    const bool nvfp4 = format == QuantizedFormat::nvfp4;
    tensor_scale_per_row = nvfp4 && granularity == Granularity::row;
    const bool blocked = granularity >= Granularity::block || tensor_scale_per_row;
    if (!floats && !blocked) reject("MXFP8 is scaled by block or by square, and NVFP4 also by row; not by tensor");
    if (!nvfp4 && (four_over_six != FourOverSix::off || largest_scale != 0))
      reject("four_over_six or largest_scale is given, but the format is not NVFP4");
    if (four_over_six != FourOverSix::off && round_scales_up)
      reject("four_over_six and round_scales_up both choose the scales; expected one of them");
    if (largest_scale < 0 || largest_scale > 448) reject("largest_scale is {}; expected 0 to 448", largest_scale);
    if (largest_scale == 0) largest_scale = four_over_six == FourOverSix::off ? 448 : 256;
    if (!(min_amax >= 0 && min_amax <= FLT_MAX))
      reject("min_amax is {}; expected a finite number, zero or more", min_amax);
    columns = !blocked ? 0 : floats ? 128 : nvfp4 ? 16 : 32;
    rows = granularity == Granularity::tensor ? 0 : granularity == Granularity::square ? columns : 1;
    power_of_two = power_of_two.value_or(blocked && format != QuantizedFormat::int8);
  }

  /// The scales that are stored, spread over the matrix. One of 8 bits is stored for each row of a square.
  Expr spread(const Expr& scales, const Indices& shape) const {
    return columns == 0 ? scales : expand_blocks(scales, {floats ? rows : 1, columns}, shape);
  }

  bool floats, tensor_scale_per_row = false;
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

Expr nearest_e2m1(const Expr& x) {
  const Expr size = minimum(x, 6), binade = maximum(power_of_two_below(size), 1);
  return fma(binade, -0x1p22, single_precision(fma(binade, 0x1p22, size)));
}

/// For a small whole `divisor`, one correction makes a product round as the division would.
Expr quotient(const Expr& x, int divisor) {
  const double inverse = 1.0F / static_cast<float>(divisor);
  const Expr guess = single_precision(x * inverse);
  return single_precision(fma(single_precision(fma(guess, -1.0 * divisor, x)), inverse, guess));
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

/// NVFP4's scale for the tensor or for each row, and the magnitude that it takes to the top of the range.
struct OuterScale {
  Expr scale, amax;

  Expr factors(const Expr& scales) const {
    return minimum(inverse_of(single_precision(scales * inverse_of(scale))), double{FLT_MAX});
  }
};

/// The error under `scales` of each block, whose magnitudes are `sizes`. Near ties occur, so it adds in Transformer
/// Engine's order.
Expr block_errors(std::span<const Expr> sizes, const Expr& scales, const OuterScale& outer, const Scheme& scheme) {
  const Index rows = shape_of(scales)[0], blocks = shape_of(scales)[1], squares = blocks_in(rows, 16);
  const Expr factors = outer.factors(scales);
  Expr sum = 0.0;
  for (const Expr& size : sizes) {
    const Expr coded = single_precision(nearest_e2m1(single_precision(size * factors)) * scales * outer.amax);
    const Expr error = single_precision(quotient(coded, 6 * scheme.largest_scale) - size);
    sum = single_precision(
        sum + (scheme.four_over_six == FourOverSix::squared_error ? single_precision(error * error) : abs(error)));
  }
  if (scheme.rows == 1) return sum;
  sum = reshape_to(pad_with_zeros(kept_in_memory(sum), 0, 0, squares * 16 - rows), {squares, 16, blocks});
  for (int half = 8; half > 0; half /= 2) sum = single_precision(narrow(sum, 1, 0, half) + narrow(sum, 1, half, half));
  return expand_blocks(reshape_to(kept_in_memory(sum), {squares, blocks}), {16, 1}, {rows, blocks});
}

Expr nvfp4_scales(const Expr& matrix, const OuterScale& outer, const Scheme& scheme) {
  const Expr amax = amax_of(matrix, scheme);
  if (scheme.round_scales_up) return e4m3_above(single_precision(single_precision(amax * outer.scale) / 6));
  if (scheme.four_over_six == FourOverSix::off)
    return cast(single_precision(amax * single_precision(outer.scale * double{1.0F / 6})), e4m3);
  const Expr exact = kept_in_memory(single_precision(single_precision(amax / 6) * outer.scale));
  const Expr six = cast(exact, e4m3), four = cast(single_precision(exact * 1.5), e4m3);
  const Index blocks = shape_of(exact)[1];
  const Expr padded = pad_with_zeros(matrix, 1, 0, blocks * 16 - shape_of(matrix)[1]);
  std::vector<Expr> sizes;
  sizes.reserve(16);
  for (int i = 0; i < 16; ++i) sizes.push_back(abs(narrow(padded, 1, i, blocks, 16)));
  const Expr is_closer = block_errors(sizes, four, outer, scheme) < block_errors(sizes, six, outer, scheme);
  return kept_in_memory(cast(where(is_closer, four, six), e4m3));
}

struct Coded {
  Expr data, scales;
  std::optional<Expr> tensor_scale{};
};

/// `whole_amax` is that of the tensor.
Coded encode(const Expr& matrix, const Scheme& scheme, const Expr& whole_amax, const std::optional<Expr>& given_scale,
             DType source, const std::optional<Expr>& seed) {
  const float largest = largest_code(scheme.format);
  const auto scaled = [&](const Expr& factors) {
    return single_precision(matrix * scheme.spread(factors, shape_of(matrix)));
  };
  const auto stored = [&](const Expr& scales) { return scheme.tiled_scales ? to_tiles(scales) : scales; };
  if (scheme.format == QuantizedFormat::nvfp4) {
    const double top = 6.0 * scheme.largest_scale;
    const Expr amax = scheme.tensor_scale_per_row ? fold(abs(matrix), Fold::max_number, {1, 0}) : whole_amax;
    const OuterScale outer = given_scale ? OuterScale{*given_scale, single_precision(top / *given_scale)}
                                         : OuterScale{scale_for(amax, top, FLT_MAX), amax};
    const Expr scales = nvfp4_scales(matrix, outer, scheme), values = scaled(outer.factors(scales));
    return {pack_fields(e2m1_code(in_pairs(seed ? e2m1_at_random(values, *seed) : values)), 4), stored(scales),
            inverse_of(outer.scale)};
  }
  const Expr amax = amax_of(matrix, scheme);
  if (!scheme.floats) {
    const Expr scales = cast(single_precision(amax * double{1 / largest}), e8m0);
    return {cast(scaled(inverse_of(scales)), code_type(scheme.format)), stored(scales)};
  }
  const double on_overflow = scheme.columns != 0 && source == bf16 ? 0x1.fep127 : FLT_MAX;
  Expr scale = scale_for(maximum(amax, double{scheme.min_amax}), largest, on_overflow);
  scale = given_scale.value_or(*scheme.power_of_two ? power_of_two_below(scale) : scale);
  if (scheme.format != QuantizedFormat::int8) return {cast(scaled(scale), code_type(scheme.format)), inverse_of(scale)};
  return {cast(round(maximum(scaled(scale), -127)), i8), where(amax < HUGE_VAL, inverse_of(scale), double{NAN})};
}

}  // namespace

Quantized<Expr> quantize(const Expr& x, const Quantization& how, const std::optional<Expr>& given_scale,
                         const std::optional<Expr>& seed) {
  const Scheme scheme(how);
  const bool nvfp4 = how.format == QuantizedFormat::nvfp4;
  if (given_scale && (nvfp4 ? scheme.tensor_scale_per_row : scheme.rows != 0))
    reject("a scale is given for the whole tensor, but rows or blocks are to have their own");
  if (seed && !nvfp4) reject("a seed is given, but only NVFP4 rounds at random");
  if (seed && how.four_over_six != FourOverSix::off) reject("a seed is given, but four_over_six rounds to nearest");
  if (seed && seed->dtype() != i32) reject("seed is {}; expected int32", name_of(seed->dtype()));
  // The two copies must not make the same errors.
  const auto seed_of_copy = [&](int copy) -> std::optional<Expr> {
    if (!seed) return std::nullopt;
    return scrambled(named::only_element(*seed)) + copy;
  };
  const Expr matrix = reshape_to(single_precision(stop_gradient(x)), matrix_shape(shape_of(x)));
  const Expr amax = scheme.rows == 0 ? maximum(amax_of(matrix, scheme), 0) : amax_of(matrix, Scheme({}));
  std::optional<Expr> whole_scale;
  if (given_scale) whole_scale = stop_gradient(named::single(*given_scale));

  const Coded coded = encode(matrix, scheme, amax, whole_scale, x.dtype(), seed_of_copy(0));
  Indices shape = shape_of(x);
  shape.back() = shape_of(coded.data).back();
  Quantized<Expr> parts{.how = how,
                        .data = reshape_to(coded.data, shape),
                        .scales = coded.scales,
                        .tensor_scale = coded.tensor_scale,
                        .amax = amax,
                        .given_scale = given_scale,
                        .seed = seed};
  if (!nvfp4 || shape_of(matrix)[0].constant().value_or(0) % 2 == 0) {
    const Coded turned = scheme.rows == 0
                             ? Coded{transpose(coded.data), coded.scales}
                             : encode(transpose(matrix), scheme, amax, whole_scale, x.dtype(), seed_of_copy(1));
    parts.transposed_data = turned.data;
    parts.transposed_scales = turned.scales;
    parts.transposed_tensor_scale = turned.tensor_scale;
  }
  const Operands all = Origin("quantize", {x, given_scale, seed}).with("", how).gives_all(named::results_of(parts));
  return {how, *all[0], *all[1], all[2], all[3], all[4], all[5], all[6], given_scale, seed};
}

std::vector<std::optional<Expr>> named::results_of(const Quantized<Expr>& x) {
  return {x.data, x.scales, x.tensor_scale, x.transposed_data, x.transposed_scales, x.transposed_tensor_scale, x.amax};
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
          scheme.columns, !scheme.floats && scheme.tiled_scales, scheme.tensor_scale_per_row};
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
  if (x.tensor_scale && format.tensor_scale_per_row) {
    values = reshape_to(values, matrix_shape(shape)) *
             stop_gradient(broadcast_to(*x.tensor_scale, {matrix_shape(shape)[0], 1}));
  } else if (x.tensor_scale) {
    values = values * stop_gradient(named::single(*x.tensor_scale));
  }
  return Origin("values_of", {}).with("x", x).gives(reshape_to(values, shape_of(codes)));
}

Factor<Expr> named::with_one_level_of_scales(Factor<Expr> x) {
  const Indices shape = matrix_shape(shape_of(x.data));
  const Index blocks = blocks_in(shape[1] * 2, x.format.block_columns);
  if (x.format.tiled_scales) x.scales = from_tiles(*x.scales, shape[0], blocks);
  x.scales = single_precision(*x.scales * broadcast_to(*x.tensor_scale, {shape[0], 1}));
  x.tensor_scale.reset();
  x.format.tiled_scales = x.format.tensor_scale_per_row = false;
  return x;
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
