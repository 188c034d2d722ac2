#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace warploom {

/// An integer formula: a size, a position along an axis, or an offset in memory.
///
/// A symbol is known when a call is made; a coordinate varies within the call. Formulas simplify as they are built, so
/// that equal ones mostly compare equal. Two that do not cost a missed fusion, never a wrong result.
class Index {
 public:
  enum class Kind { constant, symbol, coordinate, add, multiply, divide, modulo, minimum, maximum, join };

  Index(std::int64_t value = 0) : Index(Kind::constant, value) {}
  static Index symbol(std::int64_t number) { return {Kind::symbol, number}; }
  static Index coordinate(int number) { return {Kind::coordinate, number}; }
  /// A symbol with a higher number than any before it.
  static Index fresh_symbol();
  /// `high * size + low`, where `low` is known to be under `size`. Division and modulo by `size` undo it.
  static Index join(const Index& high, const Index& size, const Index& low);

  Kind kind() const { return node_->kind; }
  /// A constant's value, or the number of a symbol or a coordinate.
  std::int64_t number() const { return node_->number; }
  const std::vector<Index>& operands() const { return node_->operands; }
  std::optional<std::int64_t> constant() const;
  /// Bit n is set if coordinate n occurs.
  unsigned coordinates() const { return node_->coordinates; }
  int terms() const { return node_->terms; }
  bool holds(const Index& part) const;
  std::uint64_t hash() const { return node_->hash; }

  /// Replaces each symbol and coordinate by what `leaf` gives for it.
  Index map(const std::function<Index(const Index&)>& leaf) const;
  /// Replaces coordinate n by `place[n]`.
  Index at(std::span<const Index> place) const;
  std::int64_t evaluate(const std::int64_t* symbols, const std::int64_t* place = nullptr) const;
  /// In Python's syntax, with `leaf` printing symbols and coordinates.
  std::string text(const std::function<std::string(const Index&)>& leaf) const;

  friend bool operator==(const Index& a, const Index& b) { return a.hash() == b.hash(); }
  friend Index operator+(const Index& a, const Index& b);
  friend Index operator-(const Index& a, const Index& b) { return a + b * -1; }
  friend Index operator*(const Index& a, const Index& b);
  /// For operands that are not negative. A divisor of zero gives zero.
  friend Index operator/(const Index& a, const Index& b);
  friend Index operator%(const Index& a, const Index& b);
  friend Index least(const Index& a, const Index& b) { return make(Kind::minimum, {a, b}); }
  friend Index greatest(const Index& a, const Index& b) { return make(Kind::maximum, {a, b}); }

 private:
  struct Node {
    Kind kind;
    std::int64_t number;
    std::vector<Index> operands;
    unsigned coordinates;
    int terms;
    std::uint64_t hash;
  };

  Index(Kind kind, std::int64_t number, std::vector<Index> operands = {});
  static Index make(Kind kind, std::vector<Index> operands);

  std::shared_ptr<const Node> node_;
};

/// A size or a position for each axis.
using Indices = std::vector<Index>;

inline Index blocks_in(const Index& size, const Index& block) { return (size + (block - 1)) / block; }
Index product(std::span<const Index> sizes);
/// Coordinate n for axis n.
Indices coordinates_for(std::size_t rank);
/// Between a place and its number in row-major order.
Index linearise(std::span<const Index> place, std::span<const Index> shape);
Indices delinearise(Index position, std::span<const Index> shape);
Indices at(const Indices& formulas, std::span<const Index> place);
/// Such as "[?, 4096]".
std::string to_string(const Indices& shape);

}  // namespace warploom
