#include "graph/access_pattern.hpp"

#include <algorithm>
#include <numeric>

namespace warploom::graph {
namespace {

using Kind = Index::Kind;

enum class Run { same, consecutive, other };

/// Looks at `width` steps along one coordinate, from a multiple of `width`.
struct Walk {
  Coordinate along;
  int width;
  std::vector<Multiple> needs{};

  /// Whether the value at the first step is a multiple of `of`, given `needs`.
  bool starts_at_multiple(const Index& index, int of) {
    if (of == 1) return true;
    if (index.constant()) return index.number() % of == 0;
    if (index.coordinates() == 0) {
      needs.push_back({index, of});
      return true;
    }
    const Indices& parts = index.operands();
    const auto scaled = [&] {
      return parts[1].constant() ? starts_at_multiple(parts[0], of / static_cast<int>(std::gcd(parts[1].number(), of)))
                                 : starts_at_multiple(parts[1], of);
    };
    switch (index.kind()) {
      case Kind::coordinate: return index.number() == along;
      case Kind::add:
      case Kind::modulo: return starts_at_multiple(parts[0], of) && starts_at_multiple(parts[1], of);
      case Kind::multiply: return scaled();
      case Kind::join: return scaled() && starts_at_multiple(parts[2], of);
      default: return false;
    }
  }

  Run run(const Index& index) {
    if ((index.coordinates() & 1U << along) == 0) return Run::same;
    if (index.kind() == Kind::coordinate) return Run::consecutive;
    const Indices& parts = index.operands();
    const Run first = run(parts[0]), last = run(parts.back());
    if (first == Run::same && (last == Run::same || index.kind() == Kind::add || index.kind() == Kind::join))
      return last;
    if (first != Run::consecutive || last != Run::same) return Run::other;
    if (index.kind() == Kind::add) return Run::consecutive;
    if ((index.kind() != Kind::divide && index.kind() != Kind::modulo) || !stays_within(parts[0], parts[1]))
      return Run::other;
    return index.kind() == Kind::divide ? Run::same : Run::consecutive;
  }

  Run run(const Access& access) {
    for (const Guard& guard : access.guards) {
      const Run own = run(guard.value);
      if (own == Run::other || (own == Run::consecutive && !stays_within(guard.value, guard.limit))) return Run::other;
    }
    return run(access.offset);
  }

  /// Whether consecutive values cross no multiple of `boundary`.
  bool stays_within(const Index& first, const Index& boundary) {
    return starts_at_multiple(first, width) && starts_at_multiple(boundary, width);
  }
};

}  // namespace

AccessPattern pattern_of(const Access& access, const Buffer& buffer, int rows, int columns,
                         std::vector<Multiple>& needs) {
  AccessPattern pattern;
  const auto span = [&](Coordinate along, int width, int grain, device::Direction direction) {
    if (width == 1 || grain != 1) return grain == 0 ? width : std::min(grain, width);
    Walk walk{along, width};
    const Run run = walk.run(access);
    if (run == Run::other) return 1;
    if (run == Run::consecutive) {
      const int size = size_of(buffer.dtype), together = std::min(width, 16 / size);
      if (pattern.direction != device::kApart || !walk.starts_at_multiple(access.offset, together)) return 1;
      walk.needs.push_back({Index::symbol(buffer.symbol), together * size, true});
      pattern.direction = direction;
    }
    needs.insert(needs.end(), walk.needs.begin(), walk.needs.end());
    return width;
  };
  pattern.column_span = span(kColumn, columns, access.grain.columns, device::kAcross);
  pattern.row_span = span(kRow, rows, access.grain.rows, device::kDown);
  return pattern;
}

bool is_contiguous(const Access& access, Coordinate along) {
  return Walk{along, 1}.run(access.offset) == Run::consecutive;
}

}  // namespace warploom::graph
