// Hands the library its kernel sources, with the fault that WARPLOOM_PLANT names. The tests must notice each one.
#include <map>
#include <string>
#include <vector>

#include "runtime/diagnostics.hpp"
#include "runtime/embedded_sources.hpp"

namespace warploom {

std::span<const EmbeddedSource> original_sources();

namespace {

struct Edit {
  std::string_view path, before, after;
};

const std::map<std::string, Edit> kFaults{
    {"causal_off_by_one",
     {"ops/attention/scores.cuh", "args.window_right + 1 - offset", "args.window_right + 2 - offset"}},
    {"wrong_swizzle", {"device/tile.cuh", "^ (row % 8)", "^ (row % 4)"}},
    {"dropped_full_wait", {"ops/attention/hopper_consumer.cuh", "v_cursor_.wait_until_full(shared_.v_pipeline);", ""}},
    {"dropped_empty_wait", {"device/pipeline.cuh", "pipeline.empty[stage()].wait(lap_parity() ^ 1);", ""}},
    {"dropped_copy_wait", {"ops/attention/portable_kernel.cuh", "ptx::wait_for_copies<0>();", ""}},
};

std::vector<EmbeddedSource> planted_sources() {
  std::vector<EmbeddedSource> sources(original_sources().begin(), original_sources().end());
  const std::string name = environment("WARPLOOM_PLANT");
  if (name.empty()) return sources;
  const Edit& edit = kFaults.at(name);
  static std::string edited;
  for (EmbeddedSource& source : sources) {
    if (source.path != edit.path) continue;
    edited = source.text;
    source.text = edited.replace(edited.find(edit.before), edit.before.size(), edit.after).c_str();
  }
  return sources;
}

}  // namespace

std::span<const EmbeddedSource> embedded_sources() {
  static const std::vector<EmbeddedSource> sources = planted_sources();
  return sources;
}

}  // namespace warploom
