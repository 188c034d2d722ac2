#include "expr/index.hpp"

#include <algorithm>
#include <array>
#include <atomic>

#include "core/fail.hpp"

namespace warploom {
namespace {

using Kind = Index::Kind;

/// Each slice of a slice can multiply the terms.
constexpr int kMostTerms = 1'000'000;

std::uint64_t mix(std::uint64_t hash, std::uint64_t value) {
  hash = (hash ^ value) * 0x9e3779b97f4a7c15;
  hash = (hash ^ hash >> 32) * 0xd6e8feb86659fd93;
  return hash ^ hash >> 29;
}

/// Sizes that overflow wrap here, and are refused where they become a tensor's.
std::int64_t combine(Kind kind, std::int64_t a, std::int64_t b) {
  switch (kind) {
    case Kind::add: return static_cast<std::int64_t>(static_cast<std::uint64_t>(a) + b);
    case Kind::divide: return b <= 0 ? 0 : a / b;
    case Kind::modulo: return b <= 0 ? 0 : a % b;
    case Kind::minimum: return std::min(a, b);
    case Kind::maximum: return std::max(a, b);
    default: return static_cast<std::int64_t>(static_cast<std::uint64_t>(a) * b);
  }
}

/// A product of sizes, in an order that does not depend on how it was written.
struct Factors {
  void include(const Index& index) {
    if (index.kind() == Kind::multiply) {
      for (const Index& operand : index.operands()) include(operand);
    } else if (index.constant()) {
      constant = combine(Kind::multiply, constant, index.number());
    } else {
      others.insert(std::ranges::upper_bound(others, index.hash(), {}, &Index::hash), index);
    }
  }

  std::int64_t constant = 1;
  Indices others;
};

std::optional<Index> exact_quotient(const Index& a, const Index& b) {
  Factors top, bottom;
  top.include(a);
  bottom.include(b);
  // A symbol may be zero, so only constants cancel.
  if (!bottom.others.empty() || bottom.constant <= 0 || top.constant % bottom.constant != 0) return std::nullopt;
  return product(top.others) * (top.constant / bottom.constant);
}

}  // namespace

Index::Index(Kind kind, std::int64_t number, std::vector<Index> operands) {
  unsigned coordinates = kind == Kind::coordinate ? 1U << number : 0;
  std::uint64_t hash = mix(mix(1, static_cast<std::uint64_t>(kind)), number);
  int terms = 1;
  for (const Index& operand : operands) {
    terms += operand.terms();
    coordinates |= operand.coordinates();
    hash = mix(hash, operand.hash());
  }
  if (terms > kMostTerms)
    reject("Expr: the formula for a dynamic size has {} terms; the limit is {}", terms, kMostTerms);
  node_ = std::make_shared<const Node>(Node{kind, number, std::move(operands), coordinates, terms, hash});
}

Index Index::make(Kind kind, std::vector<Index> operands) {
  if (operands[0].constant() && operands[1].constant())
    return combine(kind, operands[0].number(), operands[1].number());
  return {kind, 0, std::move(operands)};
}

Index Index::fresh_symbol() {
  static std::atomic<std::int64_t> count;
  return symbol(count++);
}

std::optional<std::int64_t> Index::constant() const {
  return kind() == Kind::constant ? std::optional(number()) : std::nullopt;
}

bool Index::holds(const Index& part) const {
  return *this == part || std::ranges::any_of(operands(), [&](const Index& operand) { return operand.holds(part); });
}

Index operator+(const Index& a, const Index& b) {
  if (a.constant() == 0) return b;
  if (b.constant() == 0) return a;
  if (b.constant() && a.kind() == Kind::add && a.operands()[1].constant())
    return a.operands()[0] + (a.operands()[1] + b);
  return Index::make(Kind::add, a.constant() ? Indices{b, a} : Indices{a, b});
}

Index operator*(const Index& a, const Index& b) {
  if (a.constant() == 0 || b.constant() == 1) return a;
  if (b.constant() == 0 || a.constant() == 1) return b;
  if (a.coordinates() != 0) return Index::make(Kind::multiply, {a, b});
  if (b.coordinates() != 0) return Index::make(Kind::multiply, {b, a});
  Factors factors;
  factors.include(a);
  factors.include(b);
  Index result = factors.constant;
  for (const Index& factor : factors.others)
    result = result.constant() == 1 ? factor : Index::make(Kind::multiply, {result, factor});
  return result;
}

Index operator/(const Index& a, const Index& b) {
  if (a.constant() == 0 || b.constant() == 1) return a;
  if (a.kind() == Kind::join && a.operands()[1] == b) return a.operands()[0];
  if (const auto quotient = a.coordinates() == 0 ? exact_quotient(a, b) : std::nullopt) return *quotient;
  return Index::make(Kind::divide, {a, b});
}

Index operator%(const Index& a, const Index& b) {
  if (a.constant() == 0 || b.constant() == 1) return 0;
  if (a.kind() == Kind::join && a.operands()[1] == b) return a.operands()[2];
  return Index::make(Kind::modulo, {a, b});
}

Index Index::join(const Index& high, const Index& size, const Index& low) {
  if (high.constant() == 0) return low;
  if (size.constant() == 1) return high;
  if (high.kind() == Kind::divide && low.kind() == Kind::modulo && high.operands() == low.operands() &&
      low.operands()[1] == size) {
    return low.operands()[0];
  }
  if (high.coordinates() == 0 && low.coordinates() == 0) return high * size + low;
  return {Kind::join, 0, {high, size, low}};
}

Index Index::map(const std::function<Index(const Index&)>& leaf) const {
  if (operands().empty()) return constant() ? *this : leaf(*this);
  const Index a = operands()[0].map(leaf), b = operands()[1].map(leaf);
  switch (kind()) {
    case Kind::add: return a + b;
    case Kind::multiply: return a * b;
    case Kind::divide: return a / b;
    case Kind::modulo: return a % b;
    case Kind::join: return join(a, b, operands()[2].map(leaf));
    default: return make(kind(), {a, b});
  }
}

Index Index::at(std::span<const Index> place) const {
  if (coordinates() == 0) return *this;
  return map([&](const Index& leaf) { return leaf.kind() == Kind::coordinate ? place[leaf.number()] : leaf; });
}

std::int64_t Index::evaluate(const std::int64_t* symbols, const std::int64_t* place) const {
  if (operands().empty())
    return kind() == Kind::constant ? number() : (kind() == Kind::symbol ? symbols : place)[number()];
  const std::int64_t value =
      combine(kind(), operands()[0].evaluate(symbols, place), operands()[1].evaluate(symbols, place));
  return kind() == Kind::join ? combine(Kind::add, value, operands()[2].evaluate(symbols, place)) : value;
}

std::string Index::text(const std::function<std::string(const Index&)>& leaf) const {
  if (operands().empty()) return constant() ? std::to_string(number()) : leaf(*this);
  constexpr std::array kPatterns{"({} + {})",   "({} * {})",   "({} // {})",    "({} % {})",
                                 "min({}, {})", "max({}, {})", "({} * {} + {})"};
  return fmt::format(fmt::runtime(kPatterns.at(static_cast<int>(kind()) - static_cast<int>(Kind::add))),
                     operands()[0].text(leaf), operands()[1].text(leaf),
                     kind() == Kind::join ? operands()[2].text(leaf) : "");
}

Index product(std::span<const Index> sizes) {
  Index result = 1;
  for (const Index& size : sizes) result = result * size;
  return result;
}

Indices coordinates_for(std::size_t rank) {
  Indices place;
  while (place.size() < rank) place.push_back(Index::coordinate(static_cast<int>(place.size())));
  return place;
}

Index linearise(std::span<const Index> place, std::span<const Index> shape) {
  Index position;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis].constant() != 1) position = Index::join(position, shape[axis], place[axis]);
  }
  return position;
}

Indices delinearise(Index position, std::span<const Index> shape) {
  Indices place(shape.size());
  const std::ptrdiff_t first =
      std::ranges::find_if(shape, [](const Index& size) { return size.constant() != 1; }) - shape.begin();
  for (std::ptrdiff_t axis = std::ssize(shape) - 1; axis >= first; --axis) {
    place[axis] = axis == first ? position : position % shape[axis];
    position = position / shape[axis];
  }
  return place;
}

Indices at(const Indices& formulas, std::span<const Index> place) {
  Indices result;
  for (const Index& formula : formulas) result.push_back(formula.at(place));
  return result;
}

std::string to_string(const Indices& shape) {
  std::vector<std::string> sizes;
  for (const Index& size : shape) sizes.push_back(size.constant() ? std::to_string(size.number()) : "?");
  return fmt::format("[{}]", fmt::join(sizes, ", "));
}

}  // namespace warploom
