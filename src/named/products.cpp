// Products as expressions: their checks, shapes, types and gradients.
#include <algorithm>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "expr/option_fields.hpp"
#include "expr/origin.hpp"
#include "graph/product_node.hpp"
#include "named/recipes.hpp"

namespace warploom {
namespace {

using graph::ProductNode;
using Gradients = std::vector<std::optional<Expr>>;
using Routes = std::optional<Routing<Expr>>;

/// What errors call the operation and its two factors.
struct Names {
  const char *operation, *a, *b;
};

bool is_plain(const Factor<Expr>& x) { return !x.scales && !x.tensor_scale && is_floating(x.data.dtype()); }
DType common_type(DType a, DType b) {
  return is_floating(a) && is_floating(b) && a != b ? std::max({a, b, f32}) : std::max(a, b);
}
Index depth_of(const Factor<Expr>& x) { return shape_of(x.data).back() * (x.format.packing == Packing::none ? 1 : 2); }
Index leading_rows(const Expr& x) { return product(std::span(shape_of(x)).first(x.rank() - 1)); }
Expr as_matrix(const Expr& x) { return reshape_to(x, {leading_rows(x), shape_of(x).back()}); }

/// Rounded beneath any views, so that all products can read one copy.
Expr stored(const Expr& x, DType dtype) {
  if (x.node().kind != NodeKind::view) return cast(x, dtype);
  if (x.node().exact && x.dtype() == dtype) return x;
  Expr::Node node = x.node();
  node.operands = {stored(node.operands[0], dtype)};
  node.dtype = dtype;
  node.type = type_for(dtype);
  return make_expr(std::move(node));
}

class ProductBuilder {
 public:
  ProductBuilder(Names names, device::Grouping grouping, const Routes& routes, const ProductOptions& options)
      : names_(names), routes_(routes), form_{.grouping = grouping, .options = options} {
    node_.name = names.operation;
  }

  Expr build(Factor<Expr> a, Factor<Expr> b) {
    check(a, names_.a);
    check(b, names_.b);
    if (a.format.tensor_scale_per_row && !can_scale_result_by_row(false)) a = named::with_one_level_of_scales(a);
    if (b.format.tensor_scale_per_row && !can_scale_result_by_row(true)) b = named::with_one_level_of_scales(b);
    const int copies = form_.grouping == device::kGroupedDepth ? routes_->top_k : 1;
    require_equal(depth_of(a), depth_of(b) * copies, "the length of the sum", a.data, b.data);
    const DType dtype = choose_types(a, b);
    Indices shape = routes_ ? grouped_shape(a, b) : batched_shape(a, b);
    std::vector<Expr> multipliers;
    take_outer_scales(a, false, multipliers);
    take_outer_scales(b, true, multipliers);
    const bool counts = a.data.dtype() == i8 && b.data.dtype() == i8 && !a.scales && !b.scales &&
                        form_.grouping != device::kGroupedDepth;
    node_.dtype = counts ? i32 : multipliers.empty() && is_floating(dtype) ? dtype : std::max(f32, dtype);
    node_.type = type_for(*node_.dtype);
    node_.shape = shape;
    if (!routes_ && b.data.rank() == 2) merge_rows(a);
    if (node_.shape.size() > 4) merge_batches(a, b);
    add_operands(a, b);
    Expr result = reshape_to(make_expr(node_), shape);
    for (const Expr& multiplier : multipliers) result = result * stop_gradient(multiplier);
    return retype(result, dtype);
  }

 private:
  void require_equal(const Index& first, const Index& second, const char* what, const Expr& a, const Expr& b) {
    if (!equate(node_, first, second))
      reject("{}: the shapes {} and {} differ in {}", names_.operation, to_string(shape_of(a)), to_string(shape_of(b)),
             what);
  }

  void check(const Factor<Expr>& x, const char* name) {
    const DType type = x.data.dtype();
    const FactorFormat& format = x.format;
    const auto refuse = [&](std::string_view what) { reject("{}: {} {}", names_.operation, name, what); };
    if (x.data.rank() < 2) refuse(fmt::format("is {}; expected a matrix", to_string(shape_of(x.data))));
    if (format.packing != Packing::none ? type != u8 : type == boolean || type == i32 || type == e8m0) {
      refuse(fmt::format(
          "is {}; expected {}", name_of(type),
          format.packing != Packing::none ? "uint8, which holds two codes" : "a floating type, FP8, int8 or uint8"));
    }
    if (x.zeros && (!x.scales || x.zeros->dtype() != u8 || (type != u8 && type != i8) ||
                    format.packing > Packing::uint4 || format.tiled_scales))
      refuse("has zeros; expected them in uint8, with unsigned or 8-bit integer codes and plain scales");
    if (x.scales && format.tiled_scales && x.scales->rank() != 2)
      refuse("has tiled scales; expected them as one matrix");
    if (format.tensor_scale_per_row &&
        (format.packing != Packing::e2m1 || format.block_rows != 1 || format.block_columns == 0 || !x.scales ||
         x.scales->rank() != 2 || !x.tensor_scale || x.tensor_scale->dtype() != f32 || x.tensor_scale->rank() != 2))
      refuse("has a tensor scale for each row; expected NVFP4, and those scales as float32 [rows, 1]");
    if (x.scales) check_scales(x, name);
  }

  void check_scales(const Factor<Expr>& x, const char* name) {
    const FactorFormat& format = x.format;
    if (x.scales->type() != Expr::Type::real || x.scales->dtype() == f64)
      reject("{}: the scales of {} are {}; expected a floating type of up to 32 bits", names_.operation, name,
             name_of(x.scales->dtype()));
    if (std::min(format.block_rows, format.block_columns) < 0 ||
        std::max(format.block_rows, format.block_columns) > 1 << 30)
      reject("{}: the blocks of {} are {} x {}; expected 0 to 2^30", names_.operation, name, format.block_rows,
             format.block_columns);
    if (format.block_rows == 0 && format.block_columns == 0 && x.scales->rank() < 2 && !x.zeros) return;
    const auto count = [](const Index& size, int block) { return block == 0 ? Index(1) : blocks_in(size, block); };
    Indices shape = x.scales->rank() == x.data.rank() ? shape_of(x.data) : Indices{leading_rows(x.data), 0};
    shape.end()[-2] = count(shape.end()[-2], format.block_rows);
    shape.back() = count(depth_of(x), format.block_columns);
    if (format.tiled_scales)
      shape.end()[-2] = blocks_in(shape.end()[-2], 128) * 128, shape.back() = blocks_in(shape.back(), 4) * 4;
    for (const auto& [part, values] : {std::pair{"scales", x.scales}, {"zeros", x.zeros}}) {
      bool fits = !values || values->rank() == std::ssize(shape);
      for (std::size_t axis = 0; values && fits && axis < shape.size(); ++axis)
        fits = equate(node_, shape_of(*values)[axis], shape[axis]).has_value();
      if (!fits)
        reject("{}: the {} of {} are {}; expected {}", names_.operation, part, name, to_string(shape_of(*values)),
               to_string(shape));
    }
  }

  /// Gives that of the result.
  DType choose_types(const Factor<Expr>& a, const Factor<Expr>& b) {
    const DType left = a.data.dtype(), right = b.data.dtype();
    const std::optional<DType> asked = form_.options.dtype;
    const bool floats = is_floating(left) || is_floating(right), integers = left == i8 && right == i8;
    const bool unscaled = !a.scales && !b.scales && !a.tensor_scale && !b.tensor_scale;
    if (asked && !is_floating(*asked) && (*asked != i32 || !integers || !unscaled))
      reject("{}: the result is to be {}; expected a floating type, or int32 for unscaled int8", names_.operation,
             name_of(*asked));
    form_.wide = floats ? common_type(left, right) : bf16;
    const DType dtype = asked.value_or(integers && unscaled ? i32 : form_.wide);
    // A code times such a scale does not fit 16 bits.
    const auto rounds = [](const Factor<Expr>& x) {
      return x.scales && is_floating(x.scales->dtype()) && x.format.block_columns != 0;
    };
    if (dtype >= f32 && (rounds(a) || rounds(b))) form_.wide = std::max(form_.wide, f32);
    if (dtype == f16 && !floats && (rounds(a) || rounds(b))) form_.wide = f16;
    form_.options.dtype.reset();
    return dtype;
  }

  Indices batched_shape(const Factor<Expr>& a, const Factor<Expr>& b) {
    const Indices &left = shape_of(a.data), &right = shape_of(b.data);
    Indices shape(std::max(left.size(), right.size()), 1);
    for (std::size_t back = 3; back <= shape.size(); ++back) {
      const Index mine = back > left.size() ? 1 : left.end()[-back],
                  theirs = back > right.size() ? 1 : right.end()[-back];
      if (mine.constant() != 1 && theirs.constant() != 1) require_equal(mine, theirs, "a batch axis", a.data, b.data);
      shape.end()[-back] = mine.constant() == 1 ? theirs : mine;
    }
    shape.end()[-2] = left.end()[-2];
    shape.back() = right.end()[-2];
    return shape;
  }

  Indices grouped_shape(const Factor<Expr>& a, const Factor<Expr>& b) {
    const bool over_depth = form_.grouping == device::kGroupedDepth;
    if (a.data.rank() != 2 || b.data.rank() != (over_depth ? 2 : 3)) {
      reject("{}: the shapes are {} and {}; expected [rows, K] and [experts, N, K]", names_.operation,
             to_string(shape_of(a.data)), to_string(shape_of(b.data)));
    }
    const Index rows = over_depth ? shape_of(a.data)[1] : shape_of(a.data)[0] * routes_->top_k;
    for (const auto& [name, list] : {std::pair{"ends", std::optional(routes_->ends)},
                                     {"gather", routes_->gather},
                                     {"scatter", routes_->scatter}}) {
      if (list && (list->dtype() != i32 || list->rank() != 1))
        reject("{}: {} is {} {}; expected a vector of int32", names_.operation, name, name_of(list->dtype()),
               to_string(shape_of(*list)));
      if (list && name != std::string_view("ends"))
        require_equal(shape_of(*list)[0], rows, "the number of rows", *list, a.data);
    }
    if (over_depth) return {shape_of(routes_->ends)[0], shape_of(a.data)[0], shape_of(b.data)[0]};
    require_equal(shape_of(routes_->ends)[0], shape_of(b.data)[0], "the number of experts", routes_->ends, b.data);
    return {rows, shape_of(b.data)[1]};
  }

  bool can_scale_result_by_row(bool is_right) const {
    return !routes_ || (!is_right && !routes_->gather && !routes_->scatter);
  }

  /// A scale that is the same along the whole sum multiplies the result, which costs the main loop nothing.
  void take_outer_scales(Factor<Expr>& x, bool is_right, std::vector<Expr>& multipliers) const {
    const auto by_row = [&](const Expr& scales) {
      Indices column = shape_of(x.data);
      column.back() = 1;
      const Expr all =
          reshape_to(broadcast_to(scales, scales.rank() == 2 ? Indices{leading_rows(x.data), 1} : column), column);
      return is_right ? transpose(all) : all;
    };
    if (x.tensor_scale)
      multipliers.push_back(x.format.tensor_scale_per_row ? by_row(*x.tensor_scale) : named::single(*x.tensor_scale));
    if (!x.scales || x.zeros || x.format.block_columns != 0 || x.format.tiled_scales) return;
    if (x.format.block_rows == 0 && x.scales->rank() <= 2) {
      multipliers.push_back(widen(named::only_element(*x.scales)));
    } else if (x.format.block_rows == 1 && can_scale_result_by_row(is_right)) {
      multipliers.push_back(by_row(*x.scales));
    } else {
      return;
    }
    x.scales.reset();
  }

  /// With one right factor, a batch is just more rows.
  void merge_rows(Factor<Expr>& a) {
    if (a.scales && a.scales->rank() > 2) {
      if (a.format.block_rows != 1 || a.format.tiled_scales) return;
      a.scales = as_matrix(*a.scales);
      if (a.zeros) a.zeros = as_matrix(*a.zeros);
    }
    a.data = as_matrix(a.data);
    node_.shape = {shape_of(a.data)[0], node_.shape.back()};
  }

  void merge_batches(Factor<Expr>& a, Factor<Expr>& b) {
    if (a.scales || b.scales) reject("{}: a factor with block scales has more than two batch axes", names_.operation);
    const Indices all = node_.shape;
    const Index outer = product(std::span(all).first(all.size() - 3));
    for (Expr* data : {&a.data, &b.data}) {
      Indices own = all;
      std::copy(shape_of(*data).end() - 2, shape_of(*data).end(), own.end() - 2);
      if (data->rank() > 3)
        *data = reshape_to(broadcast_to(*data, own), {outer, own.end()[-3], own.end()[-2], own.back()});
    }
    node_.shape = {outer, all.end()[-3], all.end()[-2], all.back()};
  }

  void add_operands(const Factor<Expr>& a, const Factor<Expr>& b);

  Names names_;
  Routes routes_;
  Expr::Node node_{.kind = NodeKind::external};
  ProductNode::Form form_;
};

/// For the left factor and the right, of those that are plain.
std::array<std::optional<Expr>, 2> factor_gradients(const Factor<Expr>& a, const Factor<Expr>& b,
                                                    device::Grouping grouping, const Routes& routes,
                                                    ProductOptions options, const Expr& seed) {
  DType dtype = !is_plain(a)   ? b.data.dtype()
                : !is_plain(b) ? a.data.dtype()
                               : common_type(a.data.dtype(), b.data.dtype());
  // A seed that has been multiplied by a scale could underflow float16.
  if (dtype == f16 && (!is_plain(a) || !is_plain(b))) dtype = f32;
  const auto values = [&](const Factor<Expr>& x) { return is_plain(x) ? x.data : stored(values_of(x), dtype); };
  const Expr g = stored(seed, dtype);
  std::array<std::optional<Expr>, 2> parts;
  const auto gives = [&](const Factor<Expr>& x) {
    options.dtype = x.data.dtype();
    return is_plain(x);
  };
  if (grouping == device::kUngrouped) {
    const bool flat = b.data.rank() == 2;
    if (gives(a)) parts[0] = linear(g, transpose(values(b)), options);
    if (gives(b))
      parts[1] =
          linear(transpose(flat ? as_matrix(g) : g), transpose(flat ? as_matrix(values(a)) : values(a)), options);
    return parts;
  }
  // Going backward, what was gathered is scattered, and the copies of a row are added up.
  const Routing<Expr> reversed{routes->ends, routes->scatter, routes->gather};
  const auto input_gradient = [&](const Expr& grad, const Expr& weights) {
    const Expr copies = grouped_linear(grad, transpose(weights), reversed, options);
    const Indices& shape = shape_of(copies);
    return routes->top_k == 1
               ? copies
               : reduce(reshape_to(copies, {shape[0] / routes->top_k, routes->top_k, shape[1]}), Reduction::sum, {1});
  };
  if (grouping == device::kGroupedRows) {
    if (gives(a)) parts[0] = input_gradient(g, values(b));
    if (gives(b)) parts[1] = grouped_weight_gradient(g, values(a), *routes, options);
  } else {
    if (gives(a)) parts[0] = transpose(grouped_linear(transpose(b.data), g, *routes, options));
    if (gives(b)) parts[1] = transpose(input_gradient(transpose(a.data), g));
  }
  return parts;
}

void ProductBuilder::add_operands(const Factor<Expr>& a, const Factor<Expr>& b) {
  const auto add = [&](const std::optional<Expr>& part) {
    if (part) node_.operands.push_back(stored(*part, part->dtype()));
  };
  for (const Factor<Expr>* x : {&a, &b}) add(x->data), add(x->scales), add(x->zeros);
  form_.a = ProductNode::Side(a);
  form_.b = ProductNode::Side(b);
  if (routes_) {
    add(routes_->ends), add(routes_->gather), add(routes_->scatter);
    form_.gathers = routes_->gather.has_value();
    form_.scatters = routes_->scatter.has_value();
    form_.top_k = routes_->top_k;
  }
  node_.external = std::make_shared<ProductNode>(form_);
  node_.rule = [](const Expr& y, const Expr& g) {
    const ProductNode& own = *ProductNode::of(y);
    const std::span<const Expr> operands = y.node().operands;
    Gradients all(operands.size());
    if (!is_plain(own.factor(operands, 0)) && !is_plain(own.factor(operands, 1))) return all;
    const auto parts = factor_gradients(own.factor(operands, 0), own.factor(operands, 1), own.form.grouping,
                                        own.routing(operands), own.form.options, g);
    all[0] = parts[0];
    all[own.form.a.parts()] = parts[1];
    return all;
  };
}

void check_top_k(const char* operation, const Routing<Expr>& routing) {
  if (routing.top_k < 1 || routing.top_k > 1 << 20 || (routing.top_k > 1 && !routing.gather))
    reject("{}: top_k is {}; expected 1, or up to 2^20 with gather", operation, routing.top_k);
}

}  // namespace

Expr linear(const Factor<Expr>& x, const Factor<Expr>& weight, const ProductOptions& options) {
  Factor<Expr> rows = x;
  if (x.data.rank() == 1) rows.data = as_matrix(x.data);
  const Expr result = ProductBuilder({"linear", "x", "weight"}, device::kUngrouped, {}, options).build(rows, weight);
  Indices shape = shape_of(result);
  if (x.data.rank() == 1) shape.erase(shape.end() - 2);
  return Origin("linear", {}).with("x", x).with("weight", weight).with("", options).gives(reshape_to(result, shape));
}

Expr matmul(const Expr& a, const Expr& b, const ProductOptions& options) {
  if (a.rank() == 0 || b.rank() == 0)
    reject("matmul: the shapes are {} and {}; expected at least one axis", to_string(shape_of(a)),
           to_string(shape_of(b)));
  const Expr result = ProductBuilder({"matmul", "a", "b"}, device::kUngrouped, {}, options)
                          .build(a.rank() == 1 ? as_matrix(a) : a, b.rank() == 1 ? as_matrix(b) : transpose(b));
  Indices shape = shape_of(result);
  if (a.rank() == 1) shape.erase(shape.end() - 2);
  if (b.rank() == 1) shape.pop_back();
  return Origin("matmul", {a, b}).with("", options).gives(reshape_to(result, shape));
}

Expr complex_matmul(const Expr& a, const Expr& b, const ProductOptions& options) {
  const auto with_parts = [](const Expr& x) {
    Indices shape = shape_of(x);
    if (x.rank() < 3 || shape.back().constant().value_or(2) != 2)
      reject("complex_matmul: a factor is {}; expected [..., rows, columns, 2]", to_string(shape));
    shape.back() = 2;
    return broadcast_to(x, shape);
  };
  const auto interleaved = [](const Expr& x) {
    Indices shape(shape_of(x).begin(), shape_of(x).end() - 1);
    shape.back() = shape.back() * 2;
    return reshape_to(x, shape);
  };
  // Row (n, c) of the real weight gives part c of column n, and its column (k, d) meets part d of the input.
  const Expr right = with_parts(b);
  const Indices matrices(shape_of(right).begin(), shape_of(right).end() - 1);
  const auto part = [&](int which) {
    const Expr plane = transpose(reshape_to(narrow(right, right.rank() - 1, which, 1), matrices));
    Indices spread = shape_of(plane);
    spread.insert(spread.end() - 1, 1);
    spread.emplace_back(1);
    return reshape_to(plane, spread);
  };
  const Expr real = part(0), imaginary = part(1);
  const Expr c = index_value(Index::coordinate(0), Expr::Type::integer, {2, 1, 1}),
             d = index_value(Index::coordinate(0), Expr::Type::integer, {2});
  const Expr parts = where(c == d, real, where(c == 0, -imaginary, imaginary));
  Indices real_shape(shape_of(parts).begin(), shape_of(parts).end() - 4);
  real_shape.insert(real_shape.end(), {shape_of(parts).end()[-4] * 2, shape_of(parts).end()[-2] * 2});
  const Expr result = linear(interleaved(with_parts(a)), reshape_to(parts, real_shape), options);
  Indices shape = shape_of(result);
  shape.back() = shape_of(right).end()[-2];
  shape.emplace_back(2);
  return Origin("complex_matmul", {a, b}).with("", options).gives(reshape_to(result, shape));
}

Expr grouped_linear(const Factor<Expr>& x, const Factor<Expr>& weights, const Routing<Expr>& routing,
                    const ProductOptions& options) {
  check_top_k("grouped_linear", routing);
  const Expr result =
      ProductBuilder({"grouped_linear", "x", "weights"}, device::kGroupedRows, routing, options).build(x, weights);
  return Origin("grouped_linear", {})
      .with("x", x)
      .with("weights", weights)
      .with("", routing)
      .with("", options)
      .gives(result);
}

Expr grouped_weight_gradient(const Expr& grad, const Expr& x, const Routing<Expr>& routing,
                             const ProductOptions& options) {
  check_top_k("grouped_weight_gradient", routing);
  if (grad.rank() != 2 || x.rank() != 2 || !is_floating(grad.dtype()) || !is_floating(x.dtype()))
    reject("grouped_weight_gradient: grad is {} and x is {}; expected matrices of a floating type",
           to_string(shape_of(grad)), to_string(shape_of(x)));
  const Expr result = ProductBuilder({"grouped_weight_gradient", "grad", "x"}, device::kGroupedDepth, routing, options)
                          .build(transpose(grad), transpose(x));
  return Origin("grouped_weight_gradient", {grad, x}).with("", routing).with("", options).gives(result);
}

}  // namespace warploom
