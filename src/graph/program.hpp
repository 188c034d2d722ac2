// One fused kernel, before it is tuned and printed.
#pragma once

#include <array>
#include <optional>

#include "expr/node.hpp"
#include "graph/buffer.hpp"

namespace warploom::graph {

/// A kernel's threads cover batch x rows x columns.
enum Coordinate { kBatch, kRow, kColumn, kPart };
inline constexpr unsigned kOnBatch = 1 << kBatch, kOnRow = 1 << kRow, kOnColumn = 1 << kColumn;

/// Holds if 0 <= value < limit.
struct Guard {
  Index value, limit;
};

/// Some elements of the space that have one value between them. Zero is the whole extent.
struct Grain {
  int rows = 1, columns = 1;
  friend bool operator==(Grain, Grain) = default;
};

struct Access {
  int buffer = 0;
  Index offset;
  std::vector<Guard> guards{};
  Grain grain{};  ///< Of a store.
};

/// One value for each element of the space.
struct Step {
  enum class Kind {
    constant,
    scalar,  ///< The value of `access.buffer`.
    index,   ///< `access.offset` itself.
    load,
    operation,
    choice,     ///< The first operand where `access.guards` hold, else the second.
    reduction,  ///< Over `access.grain`.
  };

  Kind kind;
  const Expr::Node* node;
  std::vector<int> operands{};
  Access access{};

  unsigned varies = 0;        ///< The coordinates that it depends on.
  int pass = 0;               ///< How many reductions over whole rows come before it, one after another.
  bool after_blocks = false;  ///< A reduction over blocks has come since the last of those.

  bool reduces_row() const { return kind == Kind::reduction && access.grain.columns == 0; }
};

struct Store {
  Access access;
  int step = 0;
  /// If set, the step is folded over `access.grain` and this is a block's share of that.
  const Expr::Node* share = nullptr;
  bool folds_batch = false;
};

struct Program {
  std::array<Index, 3> extents;
  bool reduces_rows = false;  ///< One group of threads has each whole row.
  bool tiled = false;         ///< Threads hold square tiles.
  bool vertical = false;      ///< It reduces rows whose elements are far apart, so lanes go down.
  bool finishes = false;      ///< It reads partial results.
  /// A large input, such as a mask for all heads, has the same rows for this many periods of rows in turn.
  Index repeats = 1, repeat_period = 1;
  std::vector<Step> steps;
  std::vector<Store> stores;

  std::vector<Expr> missing;  ///< Values that other kernels have to store before this one can be made.
  int cost = 0;               ///< Penalties for slow access, by which alternatives are compared.

  Grain largest_block() const;
  bool has_blocks() const;
  bool has_share(bool of_columns) const;
  int loads() const;
};

}  // namespace warploom::graph
