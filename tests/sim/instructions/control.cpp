// Branches, exits, and what orders kernels and shares out registers.
#include <utility>

#include "sim/machine.hpp"

namespace sim {
namespace {

Action branch(Statement& s) {
  s.take("uni");
  return [target = static_cast<int>(s.operands.at(0).offset)](Warp& warp, Mask mask) {
    warp.jumping = mask;
    warp.jump_target = target;
    return true;
  };
}

Action leave(Statement& /*s*/) {
  return [](Warp& warp, Mask mask) {
    warp.exiting = mask;
    return true;
  };
}

Action wait_for_previous_kernel(Statement& /*s*/) {
  return per_lane([](Warp& warp, int /*lane*/) { warp.may_touch_global = true; });
}

/// In a loop that waits for a counter. The lanes sleep until there is an atomic, so that a deadlock shows.
Action sleep(Statement& s) {
  s.take("u32");
  return [](Warp& w, Mask /*mask*/) {
    return std::exchange(w.atomics_seen, w.block->atomics) != w.block->atomics || w.wait("a counter to change");
  };
}

Action set_register_count(Statement& s) {
  s.ignore({"inc", "dec", "u32"});
  return whole_warp(s, [](Warp& /*warp*/) {});
}

const InstructionFamily kFamily{
    {"bra", branch},
    {"ret", leave},
    {"exit", leave},
    {"griddepcontrol.wait", wait_for_previous_kernel},
    {"griddepcontrol.launch_dependents", [](Statement& /*s*/) -> Action { return do_nothing; }},
    {"nanosleep", sleep},
    {"setmaxnreg", set_register_count},
};

}  // namespace
}  // namespace sim
