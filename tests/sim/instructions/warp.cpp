// Shuffles, votes and election. Only masks that name every lane are simulated.
#include "sim/machine.hpp"

namespace sim {
namespace {

template <class Body>
Action among_all_lanes(Statement& s, Body body) {
  return whole_warp(s, [body, members = s.operands.back().registers.at(0)](Warp& w) {
    require(static_cast<u32>(w[members][0]) == ~0U, "the member mask {:#x} is not simulated",
            static_cast<u32>(w[members][0]));
    body(w);
  });
}

Action shuffle(Statement& s) {
  const std::string_view mode = s.take_one({"up", "down", "bfly", "idx"});
  s.take("b32");
  return among_all_lanes(s, [mode, out = s.operands[0].registers, a = s.reg(1), b = s.reg(2), c = s.reg(3)](Warp& w) {
    const Lanes values = w[a], operands = w[b];
    for (int lane = 0; lane < 32; ++lane) {
      const int operand = static_cast<int>(operands[lane] % 32), segment = static_cast<int>(w[c][lane] >> 8) & 31;
      const int bound = (lane & segment) | (static_cast<int>(w[c][lane] % 32) & ~segment);
      const int source = mode == "up"     ? lane - operand
                         : mode == "down" ? lane + operand
                         : mode == "bfly" ? lane ^ operand
                                          : (lane & segment) | (operand & ~segment);
      const bool in_range = mode == "up" ? source >= bound : source <= bound;
      w[out[0]][lane] = values[in_range ? source : lane];
      if (out.size() > 1) w[out[1]][lane] = in_range ? 1 : 0;
    }
  });
}

Action vote(Statement& s) {
  const std::string_view mode = s.take_one({"any", "all", "ballot"});
  s.take_type();
  return among_all_lanes(s, [mode, d = s.reg(0), a = s.reg(1), negated = s.operands[1].negated](Warp& w) {
    Mask votes = negated ? ~Mask{0} : 0;
    for (int lane = 0; lane < 32; ++lane) votes ^= (w[a][lane] & 1) << lane;
    w[d].fill(mode == "ballot" ? votes : static_cast<u64>(mode == "any" ? votes != 0 : votes == ~Mask{0}));
  });
}

Action elect(Statement& s) {
  return among_all_lanes(s, [out = s.operands[0].registers](Warp& w) {
    w[out.at(0)].fill(0);
    w[out.at(1)] = {1};
  });
}

const InstructionFamily kFamily{
    {"shfl", shuffle},
    {"vote", vote},
    {"elect", elect},
    {"bar.warp", [](Statement& s) { return among_all_lanes(s, [](Warp& /*w*/) {}); }},
};

}  // namespace
}  // namespace sim
