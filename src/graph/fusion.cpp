// Divides a graph among kernels. Each value that has to be written joins the recent kernel with which it shares most,
// or starts a new one. What that kernel cannot compute for itself is stored first.
#include "graph/fusion.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "graph/external.hpp"
#include "graph/spaces.hpp"

namespace warploom::graph {
namespace {

constexpr std::size_t kMostSinks = 10;
constexpr int kMostLoads = 12, kKernelsTried = 8;
/// What a launch is worth, among the penalties of lowering.cpp.
constexpr int kLaunchCost = 30;

bool is_linear(const Index& index) {
  const bool linear_kind = index.kind() != Index::Kind::divide && index.kind() != Index::Kind::modulo;
  return index.coordinates() == 0 || (linear_kind && std::ranges::all_of(index.operands(), is_linear));
}

/// Parts of different shapes would each need a kernel, where one can choose among a few light ones. Padding seldom
/// runs.
bool is_better_read(const Expr::Node& concatenation) {
  const auto differs = [&](const Expr& part) { return shape_of(part) != shape_of(concatenation.operands[0]); };
  const auto is_padding = [](const Expr& part) {
    return part.node().depth == 2 && part.node().operands[0].node().kind == NodeKind::constant;
  };
  return concatenation.depth <= 4 && std::ranges::any_of(concatenation.operands, differs) &&
         std::ranges::none_of(concatenation.operands, is_padding);
}

class Fuser {
 public:
  Fuser(const Definition& definition, std::span<const Layout> layouts, bool batch_invariant) {
    schedule_.symbols = static_cast<int>(definition.symbols.size());
    for (const std::vector<Named>* all : {&definition.inputs, &definition.outputs}) {
      for (const Named& named : *all)
        add_buffer(named.name, named.value.dtype(), shape_of(named.value), layouts[schedule_.buffers.size()]);
    }
    int buffer = 0;
    for (const Named& input : definition.inputs) {
      orders_.set(input.value, layouts[buffer]);
      homes_[&input.value.node()] = {buffer++, -1};
    }
    const std::vector<Expr> outputs = split_reductions(values_of(definition.outputs), orders_, batch_invariant,
                                                       [&] { return Index::symbol(schedule_.symbols++); });
    schedule_.formulas = outputs;
    cuts_ = choose_cuts(outputs);
    nodes_ = nodes_under(outputs);
    for (int own = buffer; const Expr& output : outputs) {
      const Layout& layout = layouts[own++];
      if (output.node().external && (layout == Layout{} || !output.node().external->needs_row_major(output)))
        written_directly_.emplace(&output.node(), own - 1);
    }
    for (const Expr& output : outputs) {
      if (const auto direct = written_directly_.find(&output.node());
          direct != written_directly_.end() && direct->second == buffer) {
        store(output);
      } else {
        write({output, buffer, coordinates_for(output.rank())});
      }
      ++buffer;
    }
  }

  Schedule take() { return std::move(schedule_); }

 private:
  struct Home {
    int buffer, stage;
  };

  int add_buffer(const std::string& name, DType dtype, const Indices& shape, const Layout& layout = {}) {
    schedule_.buffers.push_back({name, dtype, shape, layout, schedule_.symbols});
    schedule_.symbols += 1 + (layout.dense ? 0 : static_cast<int>(shape.size()));
    return static_cast<int>(schedule_.buffers.size()) - 1;
  }

  int add_temporary(const Expr& x, DType dtype) {
    return add_buffer(fmt::format("_{}", ++temporaries_), dtype, shape_of(x));
  }

  int stage_count() const { return static_cast<int>(schedule_.stages.size()); }

  void store(const Expr& x) {
    const Expr::Node& node = x.node();
    if (homes_.contains(&node)) return;
    if (node.external) return call(x);
    const DType unrounded = node.type == Expr::Type::real ? f32 : node.type == Expr::Type::integer ? i32 : boolean;
    const int buffer = add_temporary(x, node.exact ? x.dtype() : unrounded);
    const int stage = write({x, buffer, coordinates_for(x.rank()), &node});
    homes_[&node] = {buffer, stage};
    if (node.kind != NodeKind::partial) return;
    // Like shares of one kernel have as many parts, so one kernel can finish them all.
    const std::vector<Store>& stores = std::get<Program>(schedule_.stages[stage]).stores;
    const auto like = std::ranges::find_if(stores, [&](const Store& other) {
      return other.share != nullptr && other.access.grain == stores.back().access.grain &&
             other.folds_batch == stores.back().folds_batch;
    });
    same_parts_[node.shape[0].hash()] = like->share->shape[0].hash();
  }

  /// Layout changes and concatenation go into the store's address. Gives the last stage that writes.
  int write(Sink sink) {
    const Expr::Node& node = sink.value.node();
    const bool open = !homes_.contains(&node) && (!cuts_.contains(&node) || sink.stored == &node);
    if (open && node.rounds && node.dtype == schedule_.buffers[sink.buffer].dtype)
      return write({node.operands[0], sink.buffer, sink.target, sink.stored});
    if (open && node.target) return write({node.operands[0], sink.buffer, at(sink.target, *node.target), sink.stored});
    // A concatenation that is too wide to read is never too wide to write.
    const bool simple = std::ranges::all_of(sink.target, [](const Index& index) { return index.terms() <= 3; });
    const bool in_parts = node.kind == NodeKind::concatenation && !homes_.contains(&node) &&
                          (cuts_.contains(&node) ? open || simple : !is_better_read(node));
    if (!in_parts) return place(sink);
    Indices shifted = coordinates_for(node.shape.size());
    int last = -1;
    for (const Expr& part : node.operands) {
      last = std::max(last, write({part, sink.buffer, at(sink.target, shifted), sink.stored}));
      shifted[node.axis] = shifted[node.axis] + shape_of(part)[node.axis];
    }
    return last;
  }

  int place(const Sink& sink) {
    while (true) {
      Program alone = fused({sink}, stage_count()).value_or(Program{});
      if (alone.stores.empty())
        fail(ErrorKind::compilation, "Graph: no kernel can compute {:.200}", sink.value.to_string());
      if (const std::optional<int> stage = join(sink, alone)) return *stage;
      if (alone.missing.empty()) {
        sinks_[stage_count()] = {sink};
        schedule_.stages.emplace_back(std::move(alone));
        return stage_count() - 1;
      }
      store(alone.missing.front());
    }
  }

  std::optional<int> join(const Sink& sink, const Program& alone) {
    std::optional<int> best;
    Program best_program;
    int least_added = kMostLoads;
    for (int stage = stage_count() - 1; stage >= std::max(stage_count() - kKernelsTried, 0); --stage) {
      const Program* old = std::get_if<Program>(&schedule_.stages[stage]);
      if (old == nullptr || sinks_[stage].size() == kMostSinks) continue;
      std::vector<Sink> sinks = sinks_[stage];
      sinks.push_back(sink);
      std::optional<Program> both = fused(sinks, stage);
      if (!both || !both->missing.empty() || both->loads() > kMostLoads ||
          both->cost > old->cost + alone.cost + kLaunchCost)
        continue;
      if (const int added = both->loads() - old->loads(); added < least_added) {
        best = stage;
        least_added = added;
        best_program = std::move(*both);
      }
    }
    if (!best) return best;
    sinks_[*best].push_back(sink);
    schedule_.stages[*best] = std::move(best_program);
    return best;
  }

  /// The best kernel for `sinks` at that place in the list.
  std::optional<Program> fused(const std::vector<Sink>& sinks, int stage) {
    const auto parts = [&](const Index& size) {
      return same_parts_.contains(size.hash()) ? same_parts_.at(size.hash()) : size.hash();
    };
    const Surroundings around{.buffers = schedule_.buffers,
                              .buffer_of =
                                  [&](const Expr& x) {
                                    const auto home = homes_.find(&x.node());
                                    return home != homes_.end() && home->second.stage < stage
                                               ? std::optional(home->second.buffer)
                                               : std::nullopt;
                                  },
                              .must_be_stored = [&](const Expr& x) { return cuts_.contains(&x.node()); },
                              .same_size = [&](const Index& a, const Index& b) { return parts(a) == parts(b); }};
    std::vector<Expr> roots;
    for (const Sink& sink : sinks) {
      if (sink.stored == &sink.value.node())
        roots.insert(roots.end(), sink.value.node().operands.begin(), sink.value.node().operands.end());
      roots.push_back(sink.value);
    }
    const std::vector<Expr> nodes = nodes_under(roots, [&](const Expr& x) { return around.is_leaf(x); });
    std::optional<Program> best;
    for (const Space& space : candidate_spaces(sinks, nodes, orders_, around)) {
      std::optional<Program> program = lower(space, sinks, nodes, around);
      if (program && (!best || program->cost < best->cost)) best = std::move(program);
      if (best && best->cost == 0) break;
    }
    return best;
  }

  void call(const Expr& x) {
    ExternalCall call{&x.node()};
    for (const Expr& operand : x.node().operands) call.operands.push_back(strided(operand));
    for (const Expr& result : results_with(x, nodes_)) {
      const auto direct = written_directly_.find(&result.node());
      const int buffer = direct != written_directly_.end() ? direct->second : add_temporary(result, result.dtype());
      call.results.push_back(view_of(buffer, result, coordinates_for(result.rank())));
      homes_[&result.node()] = {buffer, stage_count()};
    }
    schedule_.stages.emplace_back(std::move(call));
  }

  /// A transpose, slice or split of a tensor needs no copy.
  View strided(const Expr& x) {
    const Expr* base = &x;
    Indices place = coordinates_for(x.rank());
    const auto is_plain_view = [&](const Expr::Node& node) {
      return node.kind == NodeKind::view && node.bounds.empty() && !cuts_.contains(&node);
    };
    for (; is_plain_view(base->node()); base = base->node().operands.data()) place = at(base->node().source, place);
    // Several calls may read it, in different views.
    if (base->node().external || (x.node().exact && (base->node().kind == NodeKind::pointwise || base->node().kept)))
      store(*base);
    const auto home = homes_.find(&base->node());
    if ((x.node().exact || x.node().kind == NodeKind::variable) && home != homes_.end() &&
        is_linear(schedule_.buffers[home->second.buffer].offset(place)))
      return view_of(home->second.buffer, x, place);
    const int buffer = add_temporary(x, x.dtype());
    write({x, buffer, coordinates_for(x.rank())});
    return view_of(buffer, x, coordinates_for(x.rank()));
  }

  View view_of(int buffer, const Expr& x, const Indices& place) const {
    const Index offset = schedule_.buffers[buffer].offset(place);
    View view{buffer, shape_of(x), {}, offset.at(Indices(x.rank()))};
    for (int axis = 0; axis < x.rank(); ++axis) {
      Indices step(x.rank());
      step[axis] = 1;
      view.strides.push_back(offset.at(step) - view.offset);
    }
    return view;
  }

  Schedule schedule_;
  MemoryOrders orders_;
  std::vector<Expr> nodes_;
  std::map<const Expr::Node*, int> written_directly_;  ///< The output buffers that external calls write.
  std::set<const Expr::Node*> cuts_;
  std::map<const Expr::Node*, Home> homes_;
  std::map<int, std::vector<Sink>> sinks_;
  std::map<std::uint64_t, std::uint64_t> same_parts_;
  int temporaries_ = 0;
};

}  // namespace

Schedule fuse(const Definition& definition, std::span<const Layout> layouts, bool batch_invariant) {
  return Fuser(definition, layouts, batch_invariant).take();
}

}  // namespace warploom::graph
