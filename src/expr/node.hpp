#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "expr/index.hpp"
#include "warploom/expr.hpp"

namespace warploom {

/// Walking and destroying an expression recurse, so depth is bounded well inside a thread's stack.
inline constexpr int kMaxDepth = 2000;

/// The gradients for a node's operands, given the node `y` and its own gradient `g`. One that is left out is zero.
/// A rule keeps no `Expr` or size of its own, since nodes are copied with new operands.
using GradientRule = std::function<std::vector<std::optional<Expr>>(const Expr& y, const Expr& g)>;

/// Everything about one scalar operation. Adding an operation is adding one of these, in operations.cpp.
struct ExprOperation {
  enum class Typing {
    arithmetic,  ///< Integer or real operands; the result has their type.
    real,        ///< Operands and result are real.
    bits,        ///< Boolean or integer operands; the result has their type.
    comparison,  ///< Operands of one type; the result is boolean.
    logic,       ///< Operands and result are boolean.
    selection,   ///< A boolean, then two operands of the result's type.
    conversion,  ///< The node says to what.
    unchanged,
  };

  Typing typing;
  /// Format strings over the operands: for people, and for device code (see device/math.cuh).
  std::string_view text, code;
  double (*evaluate)(double, double, double);
  std::vector<std::optional<Expr>> (*gradient)(const Expr& y, const Expr& g);
};

class ExternalOperation;

struct Expr::Node {
  enum class Kind {
    constant,
    variable,
    index,          ///< The value of `source[0]`.
    pointwise,      ///< `operation` on operands that broadcast.
    view,           ///< The operand's element at `source`. If it has each one once, `target` is the reverse.
                    ///< Where one of `bounds` fails, it is `value`.
    concatenation,  ///< Along `axis`.
    reduction,      ///< Folds `blocks` of the operand with `operation`, starting from `value`.
    partial,        ///< The same, but leaves [parts, elements] for another reduction to finish. Made by fusion.
    custom,         ///< The first operand. The others are only for `rule`.
    lookup,         ///< The element of `table` at the operands. In a rule, `axis` numbers the table.
    external,       ///< An operation with kernels of its own.
  };

  Kind kind = Kind::constant;
  Type type = Type::real;
  std::optional<DType> dtype{};  ///< Scalars and constants have none.
  Indices shape{};
  std::vector<Expr> operands{};
  std::string name{};  ///< Of a variable, or of what made the node.

  const ExprOperation* operation = nullptr;
  Type operand_type = Type::real;  ///< What the operands are converted to.
  bool rounds = false;             ///< The result is rounded to `dtype`.
  bool kept = false;               ///< See `kept_in_memory`.
  double value = 0;

  /// In these, coordinate n is axis n: of the node in `source`, and of the operand in `target`.
  Indices source{};
  std::optional<Indices> target{};
  std::vector<std::pair<Index, Index>> bounds{};  ///< Each first has to be from zero up to its second.
  int axis = 0;
  std::vector<int> blocks{};  ///< For each axis, how many elements fold into one. Zero is all.
  bool unsplit = false;       ///< One group of threads must fold each result, whatever the sizes.

  std::vector<std::pair<Index, Index>> equal_sizes{};  ///< What has to hold when the graph runs.
  GradientRule rule{};
  bool sole_rule = false;  ///< Of a custom node whose value cannot be derived without it.
  std::shared_ptr<const ExternalOperation> external{};
  std::shared_ptr<const Tensor> table{};

  // Set by `make_expr`.
  int depth = 1;
  bool exact = false;  ///< Storing the value as `dtype` loses nothing.
};

using NodeKind = Expr::Node::Kind;

Expr make_expr(Expr::Node node);
Expr apply(const ExprOperation& operation, std::vector<Expr> operands);
Expr tensor_variable(const std::string& name, DType dtype, Indices shape);
/// Notes in `node` that two sizes are equal, and gives the better known. Gives nothing if they cannot be.
std::optional<Index> equate(Expr::Node& node, const Index& a, const Index& b);

Expr::Type type_for(DType dtype);
/// What a node's value becomes once `operation` has given it.
double finish_value(const Expr::Node& node, double value);

/// A cast, or another change of type alone.
inline bool is_conversion(const Expr::Node& node) {
  return node.kind == NodeKind::pointwise && node.operation->typing == ExprOperation::Typing::conversion;
}
inline const Indices& shape_of(const Expr& x) { return x.node().shape; }
/// Where an operand of `shape` is read for the result at `place`.
Indices broadcast_place(const Indices& shape, const Indices& place);

/// Each node that `roots` need, once, after its operands. It does not look beneath those that `stop` accepts.
std::vector<Expr> nodes_under(std::span<const Expr> roots, const std::function<bool(const Expr&)>& stop = {});
/// Whether the formula has a variable with one of these names.
bool reads(const Expr& x, std::initializer_list<std::string_view> variables);
/// A copy of the formulas. `change` gets each original node, and its copy with new operands, and gives what replaces
/// it.
std::vector<Expr> rewrite(std::span<const Expr> roots, const std::function<Expr(const Expr&, Expr::Node)>& change);

}  // namespace warploom
