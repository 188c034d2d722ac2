// Building nodes, with their types and shapes, and walking them.
#include <algorithm>
#include <array>
#include <cmath>
#include <unordered_map>
#include <unordered_set>

#include "core/fail.hpp"
#include "expr/node.hpp"
#include "expr/program.hpp"

namespace warploom {
namespace {

using Type = Expr::Type;
using Typing = ExprOperation::Typing;

void check_name(const std::string& name) {
  // Names are printed into kernels, so nothing but an identifier may pass.
  const auto is_letter = [](char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); };
  const auto is_inner = [&](char c) { return is_letter(c) || (c >= '0' && c <= '9') || c == '_'; };
  if (name.empty() || !is_letter(name[0]) || !std::all_of(name.begin(), name.end(), is_inner)) {
    reject("Expr: the name is '{}'; expected a letter followed by letters, digits and underscores", name);
  }
}

DType widest_for(Type type) { return type == Type::real ? f32 : type == Type::integer ? i32 : boolean; }

std::optional<DType> promoted(const std::vector<Expr>& operands, Type result) {
  std::optional<DType> floating;
  bool any = false;
  for (const Expr& operand : operands) {
    any |= operand.node().dtype.has_value();
    if (!operand.node().dtype || operand.type() != Type::real) continue;
    const DType own = is_floating(operand.dtype()) ? operand.dtype() : f32;
    floating = !floating || floating == own ? own : std::max({*floating, own, f32});
  }
  if (result == Type::real && floating) return floating;
  // A mask or an index leaves a choice between scalars as it is.
  const bool counts =
      std::ranges::any_of(operands, [](const Expr& x) { return x.node().dtype && x.type() == Type::integer; });
  return (result == Type::real ? counts : any) ? std::optional(widest_for(result)) : std::nullopt;
}

void broadcast_shapes(Expr::Node& node) {
  for (const Expr& operand : node.operands) {
    const Indices& shape = shape_of(operand);
    const Indices before = node.shape;
    node.shape.insert(node.shape.begin(), std::max(shape.size(), before.size()) - before.size(), 1);
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      Index& size = node.shape[node.shape.size() - shape.size() + axis];
      if (shape[axis].constant() == 1) continue;
      const std::optional<Index> both = size.constant() == 1 ? shape[axis] : equate(node, size, shape[axis]);
      if (!both) reject("Expr: the shapes {} and {} do not broadcast", to_string(before), to_string(shape));
      size = *both;
    }
  }
}

}  // namespace

Expr make_expr(Expr::Node node) {
  node.depth = 1;
  for (const Expr& operand : node.operands) node.depth = std::max(node.depth, operand.node().depth + 1);
  if (node.depth > kMaxDepth) reject("Expr: the formula is nested {} deep; the limit is {}", node.depth, kMaxDepth);
  if (node.shape.size() > Dims::kMaxRank)
    reject("{}: the result has {} axes; the limit is {}", node.name, node.shape.size(), Dims::kMaxRank);
  const auto keeps = [&](const Expr& operand) { return operand.node().exact && operand.dtype() == node.dtype; };
  switch (node.kind) {
    case NodeKind::constant: node.exact = node.value == 0; break;
    case NodeKind::variable:
    case NodeKind::external: node.exact = node.dtype.has_value(); break;
    case NodeKind::custom: node.exact = keeps(node.operands[0]); break;
    case NodeKind::view:
    case NodeKind::concatenation: node.exact = std::ranges::all_of(node.operands, keeps); break;
    default: node.exact = node.rounds;
  }
  return Expr(std::make_shared<const Expr::Node>(std::move(node)));
}

Expr::Expr(bool value) : Expr(make_expr({.type = Type::boolean, .value = value ? 1.0 : 0.0})) {}
Expr::Expr(int value) : Expr(make_expr({.type = Type::integer, .value = static_cast<double>(value)})) {}
Expr::Expr(double value) : Expr(make_expr({.type = Type::real, .value = value})) {}

Expr Expr::variable(const std::string& name, Type type) {
  check_name(name);
  return make_expr({.kind = NodeKind::variable, .type = type, .name = name});
}

Expr tensor_variable(const std::string& name, DType dtype, Indices shape) {
  check_name(name);
  if (dtype == i64) reject("{} is int64; expected int32, since expressions compute in 32 bits", name);
  return make_expr(
      {.kind = NodeKind::variable, .type = type_for(dtype), .dtype = dtype, .shape = std::move(shape), .name = name});
}

Type type_for(DType dtype) { return dtype == boolean ? Type::boolean : dtype <= i64 ? Type::integer : Type::real; }

Type Expr::type() const { return node_->type; }
DType Expr::dtype() const { return node_->dtype.value_or(widest_for(type())); }
int Expr::rank() const { return static_cast<int>(node_->shape.size()); }

Dims Expr::shape() const {
  std::vector<std::int64_t> sizes;
  sizes.reserve(rank());
  for (const Index& size : node_->shape) sizes.push_back(size.constant().value_or(dynamic));
  return Dims(sizes);
}

double Expr::evaluate(const std::map<std::string, double>& variables) const {
  std::vector<std::string> names;
  std::vector<double> values;
  for (const auto& [name, value] : variables) {
    names.push_back(name);
    values.push_back(value);
  }
  return ExprProgram(*this, names).evaluate(values);
}

std::string Expr::to_string() const { return formula_text(*this); }

std::optional<Index> equate(Expr::Node& node, const Index& a, const Index& b) {
  if (a == b) return a;
  if (a.constant() && b.constant()) return std::nullopt;
  node.equal_sizes.emplace_back(a, b);
  return b.constant() ? b : a;
}

Expr apply(const ExprOperation& operation, std::vector<Expr> operands) {
  const Typing typing = operation.typing;
  Type common = typing == Typing::real ? Type::real : typing == Typing::arithmetic ? Type::integer : Type::boolean;
  for (const Expr& operand : operands) {
    const bool is_condition = typing == Typing::logic || (typing == Typing::selection && &operand == operands.data());
    if (is_condition && operand.type() != Type::boolean) {
      reject("Expr: {:.200} is a number; expected a boolean, such as a comparison", operand.to_string());
    }
    if (typing == Typing::bits && operand.type() == Type::real)
      reject("Expr: {:.200} is real; expected an integer or a boolean", operand.to_string());
    common = std::max(common, operand.type());
  }
  const Type type = typing == Typing::comparison ? Type::boolean : common;
  const std::optional<DType> dtype = promoted(operands, type);
  Expr::Node node{.kind = NodeKind::pointwise,
                  .type = type,
                  .dtype = dtype,
                  .operands = std::move(operands),
                  .name = "broadcast",
                  .operation = &operation,
                  .operand_type = common};
  broadcast_shapes(node);
  return make_expr(std::move(node));
}

double finish_value(const Expr::Node& node, double value) {
  if (node.rounds) {
    std::array<std::byte, 8> element{};
    store_element(*node.dtype, element.data(), value);
    return load_element(*node.dtype, element.data());
  }
  if (node.type == Type::boolean) return value != 0 ? 1 : 0;
  return node.type == Type::integer ? static_cast<std::int32_t>(std::llrint(std::trunc(value))) : value;
}

Indices broadcast_place(const Indices& shape, const Indices& place) {
  Indices own(place.end() - std::ssize(shape), place.end());
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis].constant() == 1) own[axis] = 0;
  }
  return own;
}

std::vector<Expr> nodes_under(std::span<const Expr> roots, const std::function<bool(const Expr&)>& stop) {
  std::vector<Expr> order;
  std::unordered_set<const Expr::Node*> seen;
  const std::function<void(const Expr&)> visit = [&](const Expr& x) {
    if (!seen.insert(&x.node()).second) return;
    if (!stop || !stop(x)) std::ranges::for_each(x.node().operands, std::cref(visit));
    order.push_back(x);
  };
  std::ranges::for_each(roots, std::cref(visit));
  return order;
}

bool reads(const Expr& x, std::initializer_list<std::string_view> variables) {
  return std::ranges::any_of(nodes_under({&x, 1}), [&](const Expr& part) {
    return part.node().kind == NodeKind::variable && std::ranges::count(variables, part.node().name) != 0;
  });
}

std::vector<Expr> rewrite(std::span<const Expr> roots, const std::function<Expr(const Expr&, Expr::Node)>& change) {
  std::unordered_map<const Expr::Node*, Expr> copies;
  for (const Expr& x : nodes_under(roots)) {
    Expr::Node copy = x.node();
    for (Expr& operand : copy.operands) operand = copies.at(&operand.node());
    copies.emplace(&x.node(), change(x, std::move(copy)));
  }
  std::vector<Expr> results;
  results.reserve(roots.size());
  for (const Expr& root : roots) results.push_back(copies.at(&root.node()));
  return results;
}

}  // namespace warploom
