#pragma once

#include <unordered_map>

#include "graph/lowering.hpp"

namespace warploom::graph {

/// Which element of a node each point of a kernel's space has. Each element occurs once, or once for each `grain`.
struct Cover {
  Indices place;
  Grain grain{};
};

/// The covers that follow from the anchor's, through operations that neither drop nor repeat elements, and reductions.
class Covers {
 public:
  Covers(const Space& space, std::span<const Expr> nodes, const Surroundings& around);

  const std::array<Index, 3>& extents() const { return extents_; }
  std::optional<Cover> of(const Expr& x) const;
  /// A point's number along one coordinate; zero if that has a single value.
  Index coordinate(Coordinate which) const {
    return extents_[which].constant() == 1 ? Index() : Index::coordinate(which);
  }

 private:
  void spread(const Expr& x);
  std::optional<Cover> after_reduction(const Expr::Node& node, const Indices& place) const;

  std::array<Index, 3> extents_;
  bool reduces_rows_;
  std::unordered_map<const Expr::Node*, Cover> covers_;
};

}  // namespace warploom::graph
