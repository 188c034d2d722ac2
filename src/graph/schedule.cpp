// Questions about a finished schedule.
#include <algorithm>

#include "core/fail.hpp"
#include "graph/external.hpp"
#include "graph/fusion.hpp"

namespace warploom::graph {
namespace {

std::vector<int> sorted_once(std::vector<int> buffers) {
  std::ranges::sort(buffers);
  buffers.erase(std::unique(buffers.begin(), buffers.end()), buffers.end());
  return buffers;
}

std::string describe(const Stage& stage) {
  if (const auto* call = std::get_if<ExternalCall>(&stage)) return call->node->external->describe(*call->node);
  const auto& program = std::get<Program>(stage);
  std::vector<std::string> parts;
  for (const Step& step : program.steps) {
    const Grain grain = step.access.grain;
    if (step.kind != Step::Kind::reduction) continue;
    parts.push_back(step.reduces_row() ? "row " + step.node->name
                                       : fmt::format("{}x{} {}", grain.rows, grain.columns, step.node->name));
  }
  for (const Store& store : program.stores) {
    if (store.share != nullptr)
      parts.push_back(
          fmt::format("partial {} {}", store.access.grain.columns == 0 ? "total" : "column", store.share->name));
  }
  const Indices extents(program.extents.begin() + (program.extents[kBatch].constant() == 1 ? 1 : 0),
                        program.extents.end());
  return fmt::format("{} kernel over {}{}{}",
                     program.reduces_rows ? "row"
                     : program.tiled      ? "tile"
                                          : "map",
                     to_string(extents), parts.empty() ? "" : " with ", fmt::join(parts, ", "));
}

std::string names(const Schedule& schedule, const std::vector<int>& buffers) {
  std::vector<std::string_view> all;
  all.reserve(buffers.size());
  for (const int buffer : buffers) all.push_back(schedule.buffers[buffer].name);
  return fmt::format("{}", fmt::join(all, ", "));
}

}  // namespace

std::vector<int> buffers_read(const Stage& stage) {
  std::vector<int> buffers;
  if (const auto* call = std::get_if<ExternalCall>(&stage)) {
    for (const View& view : call->operands) buffers.push_back(view.buffer);
  } else {
    for (const Step& step : std::get<Program>(stage).steps) {
      if (step.kind == Step::Kind::load || step.kind == Step::Kind::scalar) buffers.push_back(step.access.buffer);
    }
  }
  return sorted_once(buffers);
}

std::vector<int> buffers_written(const Stage& stage) {
  std::vector<int> buffers;
  if (const auto* call = std::get_if<ExternalCall>(&stage)) {
    for (const View& view : call->results) buffers.push_back(view.buffer);
  } else {
    for (const Store& store : std::get<Program>(stage).stores) buffers.push_back(store.access.buffer);
  }
  return sorted_once(buffers);
}

bool may_overwrite(const Schedule& schedule, int output, int input) {
  bool written = false;
  for (const Stage& stage : schedule.stages) {
    const bool reads = std::ranges::count(buffers_read(stage), input) != 0,
               writes = std::ranges::count(buffers_written(stage), output) != 0;
    if (reads && written) return false;
    written |= writes;
    if (!reads || !writes) continue;
    if (const auto* call = std::get_if<ExternalCall>(&stage)) {
      for (std::size_t i = 0; i < call->operands.size(); ++i) {
        if (call->operands[i].buffer == input && !call->node->external->reads_in_place(i)) return false;
      }
      continue;
    }
    // Each thread must overwrite just what it alone has read.
    const auto& program = std::get<Program>(stage);
    const Buffer &from = schedule.buffers[input], &to = schedule.buffers[output];
    const auto with_strides_of_output = [&](const Index& leaf) {
      const std::int64_t axis = leaf.number() - from.symbol - 1;
      const bool is_stride =
          leaf.kind() == Index::Kind::symbol && !from.layout.dense && axis >= 0 && axis < std::ssize(from.shape);
      return is_stride ? Index::symbol(to.symbol + 1 + axis) : leaf;
    };
    for (const Store& store : program.stores) {
      const auto clashes = [&](const Step& step) {
        return step.kind == Step::Kind::load && step.access.buffer == input &&
               (store.access.grain != Grain{} || step.access.offset.map(with_strides_of_output) != store.access.offset);
      };
      if (store.access.buffer == output && std::ranges::any_of(program.steps, clashes)) return false;
    }
  }
  return true;
}

std::string explain(const Schedule& schedule) {
  std::string text;
  int number = 0;
  for (const Stage& stage : schedule.stages) {
    text += fmt::format("{}. {}: ({}) -> ({})\n", ++number, describe(stage), names(schedule, buffers_read(stage)),
                        names(schedule, buffers_written(stage)));
  }
  return text;
}

// Names are identifiers, so nothing here needs escaping.
std::string graphviz(const Schedule& schedule) {
  std::string text = "digraph {\n";
  for (const Buffer& buffer : schedule.buffers) {
    text += fmt::format("  \"{0}\" [label=\"{0}\\n{1} {2}\"];\n", buffer.name, name_of(buffer.dtype),
                        to_string(buffer.shape));
  }
  int number = 0;
  for (const Stage& stage : schedule.stages) {
    text += fmt::format("  {} [shape=box, label=\"{}\"];\n", ++number, describe(stage));
    for (const int buffer : buffers_read(stage))
      text += fmt::format("  \"{}\" -> {};\n", schedule.buffers[buffer].name, number);
    for (const int buffer : buffers_written(stage))
      text += fmt::format("  {} -> \"{}\";\n", number, schedule.buffers[buffer].name);
  }
  return text + "}\n";
}

}  // namespace warploom::graph
