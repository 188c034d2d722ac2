// Each expression remembers the public call that gave it. A graph is saved as those calls, so that its file does not
// depend on how they are built, and loading it checks all that they check.
#pragma once

#include "expr/options.hpp"

namespace warploom {

/// An optional operand may have no value.
using Operands = std::vector<std::optional<Expr>>;

struct Expr::Origin {
  /// `name` is in the table of saving/calls.cpp.
  Origin(std::string_view called, Operands given) : name(called), operands(std::move(given)) {}

  template <class T>
  Origin&& with(const std::string& option, const T& value) && {
    write_options(options, option, value);
    return std::move(*this);
  }

  /// The same values, which now remember this call.
  std::vector<std::optional<Expr>> gives_all(std::vector<std::optional<Expr>> results) &&;
  std::vector<Expr> gives_each(const std::vector<Expr>& results) &&;
  Expr gives(const Expr& result) && { return *std::move(*this).gives_all({result})[0]; }

  /// Null for constants and variables, which say all about themselves.
  static const Origin* of(const Expr& x) { return x.origin_.get(); }
  /// Which of its call's results `x` is.
  static int place_of(const Expr& x) { return x.place_; }

  std::string_view name;
  Operands operands;
  Options options;
  int depth = 1;
};

using Origin = Expr::Origin;

}  // namespace warploom
