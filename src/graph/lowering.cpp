// Turns nodes into the steps of one kernel. Views leave no step: they change the place at which their operand is taken.
#include "graph/lowering.hpp"

#include <algorithm>
#include <bit>
#include <map>

#include "graph/access_pattern.hpp"
#include "graph/cover.hpp"
#include "graph/kernel/arguments.cuh"

namespace warploom::graph {
namespace {

using Guards = std::vector<Guard>;
using Key = std::vector<std::uint64_t>;

/// Penalties. A kernel more is cheaper than sending each element to another line of memory.
constexpr int kDivisionCost = 1, kTileCost = 4, kSingleElementsCost = 16, kMissingCost = 40, kScatterCost = 200;

void add_to_key(Key& key, const Guards& guards) {
  for (const Guard& guard : guards) key.insert(key.end(), {guard.value.hash(), guard.limit.hash()});
}

int divisions_in(const Index& index) {
  if (index.coordinates() == 0) return 0;
  int count = index.kind() == Index::Kind::divide || index.kind() == Index::Kind::modulo ? 1 : 0;
  for (const Index& operand : index.operands()) count += divisions_in(operand);
  return count;
}

class Lowering {
 public:
  Lowering(const Space& space, std::span<const Expr> nodes, const Surroundings& around)
      : around_(around), covers_(space, nodes, around) {
    program_.extents = covers_.extents();
    program_.reduces_rows = space.reduces_rows;
    for (const Expr& x : nodes) {
      if (around.buffer_of(x) && x.rank() <= space.anchor.rank() && program_.repeats.constant() == 1)
        find_repeats(space, shape_of(x));
    }
  }

  bool add(const Sink& sink) {
    const bool shared = sink.value.node().kind == NodeKind::partial && sink.stored == &sink.value.node();
    const Expr& source = shared ? sink.value.node().operands[0] : sink.value;
    const std::optional<Cover> cover = covers_.of(source);
    if (!cover) return false;
    const bool itself = sink.stored == &source.node();
    Store store{{sink.buffer}, itself ? compute(source, cover->place, {}) : value(source, cover->place, {})};
    if (shared) return cover->grain == Grain{} && add_share(store, sink.value.node(), cover->place);
    const auto is_source = [&](const Expr& x) { return &x.node() == sink.stored; };
    if (std::ranges::any_of(program_.missing, is_source)) return false;
    store.access = {sink.buffer, around_.buffers[sink.buffer].offset(at(sink.target, cover->place)), {}, cover->grain};
    if (cover->grain.columns == 0 && (program_.steps[store.step].varies & kOnColumn) != 0) return false;
    program_.tiled |= cover->grain.rows > 1;
    program_.stores.push_back(store);
    return true;
  }

  std::optional<Program> finish() {
    std::vector<const Access*> all;
    for (const Step& step : program_.steps) {
      if (step.kind == Step::Kind::load) all.push_back(&step.access);
    }
    for (const Store& store : program_.stores) all.push_back(&store.access);
    const auto is_large = [&](Coordinate which) { return program_.extents[which].constant().value_or(32) >= 32; };
    int down = 0, across = 0;
    for (const Access* access : all) {
      program_.cost += kDivisionCost * std::min(divisions_in(access->offset), 4);
      if ((access->offset.coordinates() & kOnColumn) == 0 || access->grain != Grain{}) continue;
      std::vector<Multiple> needs;
      const bool full = (access->offset.coordinates() & (kOnBatch | kOnRow)) != 0;
      if (is_contiguous(*access, kRow)) {
        ++down;
      } else if (pattern_of(*access, around_.buffers[access->buffer], 1, 8, needs).column_span == 1) {
        program_.cost += kSingleElementsCost * (is_contiguous(*access, kColumn) || !is_large(kColumn) ? 1 : 2);
      }
      across += full && is_contiguous(*access, kColumn) ? 1 : 0;
    }
    if (program_.reduces_rows) {
      if (program_.tiled) return std::nullopt;
      program_.vertical = down > across && !program_.has_blocks() && !program_.has_share(true);
      program_.cost += program_.vertical ? kScatterCost * across + kTileCost : kScatterCost * down;
    } else {
      program_.tiled |= down > 0 && is_large(kRow) && is_large(kColumn);
      program_.cost += program_.tiled ? kTileCost + (across == 0 ? kTileCost : 0) : 2 * kSingleElementsCost * down;
    }
    for (const Expr& x : program_.missing) {
      // Some space always has room for a reduction over blocks.
      const bool blocks = x.node().kind == NodeKind::reduction && std::ranges::max(x.node().blocks) > 1;
      program_.cost += blocks ? kScatterCost : kMissingCost;
    }
    return std::move(program_);
  }

 private:
  /// Supposes that an input of this shape broadcasts to the anchor. If it does not, only the order of blocks suffers.
  void find_repeats(const Space& space, Indices shape) {
    shape.insert(shape.begin(), space.anchor.rank() - shape.size(), 1);
    const Indices& full = shape_of(space.anchor);
    const auto matches = [&](int axis) { return shape[axis] == full[axis]; };
    Index period = 1, repeats = 1;
    auto axis = space.axes[kRow].rbegin();
    for (; axis != space.axes[kRow].rend() && matches(*axis); ++axis) period = period * full[*axis];
    for (; axis != space.axes[kRow].rend() && shape[*axis].constant() == 1; ++axis) repeats = repeats * full[*axis];
    if (period.constant() == 1 || !std::ranges::all_of(space.axes[kColumn], matches)) return;
    program_.repeats = repeats;
    program_.repeat_period = period;
  }

  bool add_share(Store store, const Expr::Node& node, const Indices& place) {
    Indices kept_place, kept_shape;
    unsigned kept = 0, folded = 0;
    for (std::size_t axis = 0; axis < place.size(); ++axis) {
      (node.blocks[axis] == 0 ? folded : kept) |= place[axis].coordinates();
      if (node.blocks[axis] == 0) continue;
      kept_place.push_back(place[axis]);
      kept_shape.push_back(shape_of(node.operands[0])[axis]);
    }
    if ((kept & (folded | kOnRow)) != 0) return false;
    store.access.offset =
        around_.buffers[store.access.buffer].offset({Index::coordinate(kPart), linearise(kept_place, kept_shape)});
    store.access.grain = {0, (kept & kOnColumn) != 0 ? 1 : 0};
    store.share = &node;
    store.folds_batch = (kept & kOnBatch) == 0;
    program_.stores.push_back(store);
    return true;
  }

  /// The step that gives `x` at `place`. Where a guard fails, it reads no memory and may give anything.
  int value(const Expr& x, const Indices& place, const Guards& guards) {
    Key key{reinterpret_cast<std::uintptr_t>(&x.node())};
    for (const Index& index : place) key.push_back(index.hash());
    add_to_key(key, guards);
    if (const auto found = values_.find(key); found != values_.end()) return found->second;
    const std::optional<int> buffer = around_.buffer_of(x);
    program_.finishes |= x.node().kind == NodeKind::partial;
    const bool is_scalar = x.node().kind == NodeKind::variable && !x.node().dtype;
    return values_[key] =
               is_scalar ? add_step({Step::Kind::scalar, &x.node(), {}, {buffer.value_or(0)}})
               : buffer
                   ? add_step(
                         {Step::Kind::load, &x.node(), {}, {*buffer, around_.buffers[*buffer].offset(place), guards}})
               : around_.must_be_stored(x) ? missing(x)
                                           : compute(x, place, guards);
  }

  int compute(const Expr& x, const Indices& place, const Guards& guards) {
    const Expr::Node& node = x.node();
    switch (node.kind) {
      case NodeKind::index: return add_step({Step::Kind::index, &node, {}, {0, node.source[0].at(place)}});
      case NodeKind::view: return view(node, place, guards);
      case NodeKind::concatenation: return concatenation(node, place, guards);
      case NodeKind::reduction: return guards.empty() ? reduction(x, place) : missing(x);
      case NodeKind::pointwise: {
        Step step{Step::Kind::operation, &node};
        for (const Expr& operand : node.operands)
          step.operands.push_back(value(operand, broadcast_place(shape_of(operand), place), guards));
        return add_step(std::move(step));
      }
      default: return add_step({Step::Kind::constant, &node});
    }
  }

  int view(const Expr::Node& node, const Indices& place, Guards guards) {
    Guards own;
    for (const auto& [formula, limit] : node.bounds) {
      const Index at = formula.at(place);
      const bool holds = at.constant() >= 0 && limit.constant() > at.constant();
      if (!holds) own.push_back({at, limit});
    }
    guards.insert(guards.end(), own.begin(), own.end());
    const int inside =
        value(node.operands[0], broadcast_place(shape_of(node.operands[0]), at(node.source, place)), guards);
    if (own.empty()) return inside;
    return add_step({Step::Kind::choice, &node, {inside, add_step({Step::Kind::constant, &node})}, {0, 0, own}});
  }

  int concatenation(const Expr::Node& node, const Indices& place, const Guards& guards) {
    int result = -1;
    Index start;
    for (const Expr& part : node.operands) {
      Indices own = place;
      own[node.axis] = place[node.axis] - start;
      Guards inner = guards;
      const Guard guard = inner.emplace_back(Guard{own[node.axis], shape_of(part)[node.axis]});
      const int chosen = value(part, broadcast_place(shape_of(part), own), inner);
      result = result < 0 ? chosen : add_step({Step::Kind::choice, &node, {chosen, result}, {0, 0, {guard}}});
      start = start + guard.limit;
    }
    return result;
  }

  /// A reduction stays in the kernel if it runs over exactly the columns, or over blocks of the rows and columns.
  int reduction(const Expr& x, Indices place) {
    const Expr::Node& node = x.node();
    const Indices& shape = shape_of(node.operands[0]);
    Step step{Step::Kind::reduction, &node};
    Grain& grain = step.access.grain;
    unsigned kept = 0, folded = 0;
    Indices sizes;
    for (int axis = x.rank() - 1; axis >= 0; --axis) {
      const int block = node.blocks[axis];
      if (block == 1) kept |= place[axis].coordinates();
      if (block == 0) sizes.insert(sizes.begin(), shape[axis]);
      if (block <= 1) continue;
      const auto fits = [&](Coordinate which) {
        return (folded & 1U << which) == 0 && program_.extents[which] == shape[axis] &&
               (node.shape[axis].constant() == 1 || place[axis] == Index::coordinate(which) / block);
      };
      const Coordinate which = fits(kColumn) ? kColumn : kRow;
      if (!fits(which) || (which == kRow && program_.reduces_rows)) return missing(x);
      (which == kRow ? grain.rows : grain.columns) = block;
      place[axis] = Index::coordinate(which);
      folded |= 1U << which;
    }
    if (!sizes.empty()) {
      if (!program_.reduces_rows || !around_.same_size(product(sizes), program_.extents[kColumn]) ||
          (kept & kOnColumn) != 0)
        return missing(x);
      if (std::ranges::count_if(program_.steps, &Step::reduces_row) >= device::kMostRowReductions) return missing(x);
      grain.columns = 0;
      // Any order of the elements will do, but the one that other steps use shares their loads.
      const std::optional<Cover> cover = covers_.of(node.operands[0]);
      bool usual = cover && cover->grain == Grain{};
      for (int axis = 0; usual && axis < x.rank(); ++axis) {
        usual = node.blocks[axis] == 0 ? (cover->place[axis].coordinates() & ~kOnColumn) == 0
                                       : (cover->place[axis].coordinates() & kOnColumn) == 0;
      }
      const Indices plain = delinearise(covers_.coordinate(kColumn), sizes);
      for (int axis = 0, next = 0; axis < x.rank(); ++axis) {
        if (node.blocks[axis] == 0) place[axis] = usual ? cover->place[axis] : plain[next++];
      }
    }
    if ((kept & folded) != 0) return missing(x);
    program_.tiled |= grain.rows > 1;
    step.operands = {value(node.operands[0], place, {})};
    return add_step(std::move(step));
  }

  int missing(const Expr& x) {
    const auto same = [&](const Expr& other) { return &other.node() == &x.node(); };
    if (std::ranges::none_of(program_.missing, same)) program_.missing.push_back(x);
    return add_step({Step::Kind::constant, &x.node()});
  }

  int add_step(Step step) {
    const Expr::Node& node = *step.node;
    const Access& access = step.access;
    Key key{static_cast<std::uint64_t>(step.kind), reinterpret_cast<std::uintptr_t>(node.operation),
            std::bit_cast<std::uint64_t>(node.value), access.offset.hash()};
    for (const int part : {static_cast<int>(node.type), node.dtype ? static_cast<int>(*node.dtype) : -1,
                           node.rounds ? 1 : 0, access.buffer, access.grain.rows, access.grain.columns})
      key.push_back(part);
    key.insert(key.end(), step.operands.begin(), step.operands.end());
    add_to_key(key, access.guards);
    const auto [known, added] = steps_.try_emplace(key, program_.steps.size());
    if (!added) return known->second;

    step.varies = access.offset.coordinates();
    for (const Guard& guard : access.guards) step.varies |= guard.value.coordinates();
    for (const int operand : step.operands) {
      step.varies |= program_.steps[operand].varies;
      step.pass = std::max(step.pass, program_.steps[operand].pass);
      step.after_blocks |= program_.steps[operand].after_blocks;
    }
    if (step.reduces_row()) {
      step.varies &= ~kOnColumn;
      step.after_blocks = false;
      ++step.pass;
    } else if (step.kind == Step::Kind::reduction) {
      step.varies |= kOnRow | kOnColumn;
      step.after_blocks = true;
    }
    program_.steps.push_back(std::move(step));
    return known->second;
  }

  const Surroundings& around_;
  Covers covers_;
  Program program_;
  std::map<Key, int> values_, steps_;
};

}  // namespace

bool Program::has_blocks() const { return largest_block() != Grain{}; }

Grain Program::largest_block() const {
  Grain largest;
  const auto include = [&](Grain grain) {
    largest = {std::max(largest.rows, grain.rows), std::max(largest.columns, grain.columns)};
  };
  for (const Step& step : steps) include(step.access.grain);
  for (const Store& store : stores) include(store.access.grain);
  return largest;
}

bool Program::has_share(bool of_columns) const {
  return std::ranges::any_of(stores, [&](const Store& store) {
    return store.share != nullptr && (store.access.grain.columns == 1) == of_columns;
  });
}

int Program::loads() const { return static_cast<int>(std::ranges::count(steps, Step::Kind::load, &Step::kind)); }

std::optional<Program> lower(const Space& space, std::span<const Sink> sinks, std::span<const Expr> nodes,
                             const Surroundings& around) {
  Lowering lowering(space, nodes, around);
  return std::ranges::all_of(sinks, [&](const Sink& sink) { return lowering.add(sink); }) ? lowering.finish()
                                                                                          : std::nullopt;
}

}  // namespace warploom::graph
