// Named barriers, the cluster barrier, mbarriers and fences.
#include <cstring>
#include <utility>

#include "sim/machine.hpp"

namespace sim {
namespace {

Action named_barrier(Statement& s) {
  const std::string_view mode = s.take_one({"sync", "arrive", "red"});
  const bool reduces = mode == "red";
  require(!reduces || (s.take("or") && s.take("pred")), "only the .or reduction is simulated");
  s.collective = true;
  const std::vector<Operand> operands = s.operands;
  const bool counted = operands.size() == (reduces ? 4 : 2);
  return [=](Warp& w, Mask mask) {
    const auto value = [&](int operand) {
      return static_cast<int>(w[operands[operand + (reduces ? 1 : 0)].registers[0]][std::countr_zero(mask)]);
    };
    require(value(0) >= 0 && value(0) < 16, "there is no barrier {}", value(0));
    Rendezvous& barrier = w.block->named_barriers[value(0)];
    if (!w.barrier_ticket) {
      const int expected = counted ? value(1) : 0;
      require(barrier.arrived == 0 || barrier.expected == expected, "warps disagree on the size of barrier {}",
              value(0));
      w.barrier_ticket = barrier.generation;
      barrier.expected = expected;
      barrier.arrived += counted ? 32 : std::popcount(mask);
      if (reduces) {
        for_lanes(mask, [&](int lane) {
          barrier.any |= ((w[operands.back().registers[0]][lane] & 1) != 0) != operands.back().negated;
        });
      }
      barrier.settle(w.block->live_threads);
    }
    if (mode != "arrive" && barrier.generation == *w.barrier_ticket) {
      return w.wait(fmt::format("barrier {}, which has {} of its {} threads", value(0), barrier.arrived,
                                counted ? barrier.expected : w.block->live_threads));
    }
    w.barrier_ticket.reset();
    if (reduces) w[operands[0].registers[0]].fill(barrier.last_any ? 1 : 0);
    return true;
  };
}

Action cluster_arrive(Statement& s) {
  s.take("relaxed");
  return whole_warp(s, [](Warp& w) {
    Cluster& cluster = *w.block->cluster;
    w.cluster_ticket = cluster.barrier.generation;
    cluster.barrier.arrived += 32;
    cluster.barrier.settle(cluster.live_threads());
  });
}

Action cluster_wait(Statement& s) {
  s.collective = true;
  return [](Warp& w, Mask /*mask*/) {
    require(w.cluster_ticket.has_value(), "a wait on the cluster barrier with no arrival");
    return w.block->cluster->barrier.generation != *w.cluster_ticket || w.wait("the cluster barrier");
  };
}

Action init_mbarrier(Statement& s) {
  s.ignore({"shared::cta", "b64"});
  return per_lane([address = s.operands.at(0), count = s.reg(1)](Warp& w, int lane) {
    const auto arrivals = static_cast<int>(w[count][lane]);
    require(arrivals >= 1 && arrivals < 1 << 20, "an mbarrier for {} arrivals", arrivals);
    w.block->mbarriers[w.block->shared.offset_of(w.address(address, lane), 8)] = {arrivals, arrivals};
  });
}

Action arrive_on_mbarrier(Statement& s) {
  const bool remote = s.take("shared::cluster"), expects = s.take("expect_tx");
  s.ignore({"shared::cta", "b64"});
  require(s.operands.size() == (expects ? 3 : 2), "arrival counts are not simulated");
  return per_lane([=, address = s.operands[1], bytes = s.operands.back().registers[0]](Warp& w, int lane) {
    const auto at = static_cast<u32>(w.address(address, lane));
    w.announce_writes();
    (remote ? w.block->cluster->owner_of(at) : *w.block)
        .mbarrier(at)
        .update(1, expects ? static_cast<u32>(w[bytes][lane]) : 0);
  });
}

Action store_and_signal(Statement& s) {
  s.ignore({"weak", "shared::cluster", "mbarrier::complete_tx::bytes", "b32"});
  return per_lane([to = s.operands.at(0), value = s.reg(1), done = s.operands.at(2)](Warp& w, int lane) {
    const auto at = static_cast<u32>(w.address(to, lane)), word = static_cast<u32>(w[value][lane]);
    Block& owner = w.block->cluster->owner_of(at);
    Mbarrier& barrier = owner.mbarrier(w.address(done, lane));
    w.block->cluster->copies.push_back({&barrier, [=, &owner, &barrier] {
                                          std::memcpy(owner.shared.write(at, 4), &word, 4);
                                          barrier.update(0, -4);
                                        }});
  });
}

/// The hardware may return false after a time. Here the lanes sleep until the phase ends, so that a deadlock shows.
Action wait_on_mbarrier(Statement& s) {
  s.ignore({"shared::cta", "b64"});
  return [d = s.reg(0), address = s.operands.at(1), parity = s.reg(2)](Warp& w, Mask mask) {
    for (Mask rest = mask; rest != 0; rest &= rest - 1) {
      const int lane = std::countr_zero(rest);
      const auto at = static_cast<u32>(w.address(address, lane));
      Mbarrier& barrier = w.block->mbarrier(at);
      if (barrier.phase % 2 != w[parity][lane] % 2) continue;
      barrier.awaited = true;
      return w.wait(fmt::format("phase {} of the mbarrier at offset {}, which lacks {} arrivals and {} bytes",
                                barrier.phase, w.block->shared.offset_of(at, 8), barrier.pending,
                                barrier.pending_bytes));
    }
    for_lanes(mask, [&](int lane) { w[d][lane] = 1; });
    return true;
  };
}

Action fence_async_proxy(Statement& s) {
  s.take("shared::cta");
  return [](Warp& w, Mask /*mask*/) {
    for (auto* writes : {&w.unfenced_writes, &w.block->announced_writes}) {
      for (const auto& [address, bytes] : std::exchange(*writes, {})) w.block->shared.fence(address, bytes);
    }
    return true;
  };
}

Action fence_memory(Statement& s) {
  s.ignore({"mbarrier_init", "release", "acq_rel", "cluster", "cta", "sc", "gpu", "gl"});
  return do_nothing;
}

const InstructionFamily kFamily{
    {"bar", named_barrier},
    {"barrier.cluster.arrive", cluster_arrive},
    {"barrier.cluster.wait", cluster_wait},
    {"st.async", store_and_signal},
    {"mbarrier.init", init_mbarrier},
    {"mbarrier.arrive", arrive_on_mbarrier},
    {"mbarrier.try_wait.parity", wait_on_mbarrier},
    {"mbarrier.test_wait.parity", wait_on_mbarrier},
    {"fence.proxy.async", fence_async_proxy},
    {"fence", fence_memory},
    {"membar", fence_memory},
};

}  // namespace
}  // namespace sim
