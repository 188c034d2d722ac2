// Asynchronous copies. One into shared memory takes its destination at once, and reads its source as late as it may.
#include <cstring>

#include "sim/machine.hpp"
#include "sim/tensor_map.hpp"

namespace sim {
namespace {

using Proxy = SharedMemory::Proxy;

Action copy_chunk(Statement& s) {
  s.ignore({"cg", "ca", "shared", "global", "L2::128B", "L2::cache_hint"});
  const auto bytes = static_cast<u32>(s.operands.at(2).offset);
  return per_lane([=, to = s.operands[0], from = s.operands[1],
                   wanted = s.operands[s.operands.size() > 3 ? 3 : 2].registers[0]](Warp& w, int lane) {
    const auto destination = static_cast<u32>(w.address(to, lane)), count = static_cast<u32>(w[wanted][lane]);
    require(count <= bytes, "cp.async reads {} bytes for a copy of {}", count, bytes);
    // Like compute-sanitizer, count a part of a word as the whole.
    const u8* source = count == 0 ? nullptr : w.global(w.address(from, lane), bytes == 4 ? 4 : count, bytes);
    w.block->shared.begin_copy(destination, bytes);
    w.copies.add(w.copies.open_group(), [=, &w] {
      u8* out = w.block->shared.finish_copy(destination, bytes, Proxy::generic);
      std::fill(std::copy_n(source, count, out), out + bytes, 0);
      w.unfenced_writes.emplace_back(destination, bytes);
    });
  });
}

Action commit_chunks(Statement& s) {
  return whole_warp(s, [](Warp& w) { w.copies.commit(); });
}

Action wait_for_chunks(Statement& s) {
  return whole_warp(s, [pending = s.operands.at(0).offset](Warp& w) { w.copies.finish_all_but(pending); });
}

/// Like a bulk copy, the lane's copies so far land only once someone waits for the barrier.
Action hold_barrier_for_chunks(Statement& s) {
  s.ignore({"shared::cta", "b64"});
  return per_lane([address = s.operands.at(0)](Warp& w, int lane) {
    Mbarrier& barrier = w.block->mbarrier(w.address(address, lane));
    ++barrier.pending;
    w.block->cluster->copies.push_back({&barrier, [&w, &barrier, started = w.copies.added()] {
                                          w.copies.finish_first(started);
                                          w.announce_writes();
                                          barrier.update(1, 0);
                                        }});
  });
}

/// `read` gives the bytes in the order in which they lie before the swizzle.
void start_bulk_copy(Block& block, u32 destination, u32 bytes, u32 swizzle_bytes, u32 barrier_address,
                     const std::function<void(u8*)>& read) {
  Mbarrier& barrier = block.mbarrier(barrier_address);
  for (u32 at = 0; at < bytes; at += 16) block.shared.begin_copy(swizzled(destination + at, swizzle_bytes), 16);
  block.cluster->copies.push_back(
      {&barrier, [=, &block, &barrier] {
         std::vector<u8> data(bytes);
         read(data.data());
         for (u32 at = 0; at < bytes; at += 16) {
           std::memcpy(block.shared.finish_copy(swizzled(destination + at, swizzle_bytes), 16, Proxy::async), &data[at],
                       16);
         }
         barrier.update(0, -i64{bytes});
       }});
}

void take_direction(Statement& s) {
  require(s.take("shared::cluster") && s.take("global") && s.take("mbarrier::complete_tx::bytes"),
          "only loads are simulated");
  s.take("L2::cache_hint");
}

Action copy_bytes(Statement& s) {
  take_direction(s);
  return per_lane([operands = s.operands](Warp& w, int lane) {
    const auto destination = static_cast<u32>(w.address(operands[0], lane)),
               bytes = static_cast<u32>(w[operands[2].registers[0]][lane]);
    require(bytes % 16 == 0, "a bulk copy of {} bytes is not a multiple of 16", bytes);
    const u8* source = w.global(w.address(operands[1], lane), bytes, 16);
    start_bulk_copy(w.block->cluster->owner_of(destination), destination, bytes, 0, w.address(operands[3], lane),
                    [=](u8* out) { std::memcpy(out, source, bytes); });
  });
}

/// An operand of the form [map, {coordinates}].
std::pair<TensorMap, std::vector<int>> box_at(Warp& w, const Operand& operand, int lane) {
  TensorMap map{};
  std::memcpy(&map, w.global(w.address(operand, lane), 128, 64), sizeof map);
  require(map.magic == TensorMap::kMagic, "this is not an encoded tensor map");
  std::vector<int> origin;
  for (const int reg : std::span(operand.registers).subspan(1)) origin.push_back(static_cast<int>(w[reg][lane]));
  require(origin.size() == map.rank, "{} coordinates for a tensor map of rank {}", origin.size(), map.rank);
  require(origin[0] * map.element_bytes % 16 == 0, "misaligned box: it starts at column {}", origin[0]);
  return {map, origin};
}

/// It reads its source only when it is waited for, and is lost if it never is.
Action store_box(Statement& s) {
  s.ignore({"global", "shared::cta"});
  return per_lane([operands = s.operands](Warp& w, int lane) {
    const auto source = static_cast<u32>(w.address(operands[1], lane));
    require(source % 128 == 0, "misaligned box: its source is not a multiple of 128");
    w.stores.add(w.stores.open_group(), [box = box_at(w, operands[0], lane), source, &w] {
      std::vector<u8> data(box.first.box_bytes());
      for (u32 at = 0; at < data.size(); at += 16)
        std::memcpy(&data[at], w.read_shared(swizzled(source + at, box.first.swizzle_bytes), 16, Proxy::async), 16);
      box.first.scatter(box.second, data.data());
    });
  });
}

Action add_floats(Statement& s) {
  require(s.take("global") && s.take("shared::cta") && s.take("bulk_group") && s.take("add") && s.take("f32"),
          "only sums of floats are simulated");
  return per_lane([operands = s.operands](Warp& w, int lane) {
    const auto source = static_cast<u32>(w.address(operands[1], lane)),
               bytes = static_cast<u32>(w[operands[2].registers[0]][lane]);
    auto* sums = reinterpret_cast<float*>(w.global(w.address(operands[0], lane), bytes, 16));
    w.stores.add(w.stores.open_group(), [=, &w] {
      for (u32 at = 0; at < bytes; at += 4)
        sums[at / 4] += *reinterpret_cast<const float*>(w.read_shared(source + at, 4, Proxy::async));
    });
  });
}

Action commit_stores(Statement& s) {
  return whole_warp(s, [](Warp& w) { w.stores.commit(); });
}

Action wait_for_stores(Statement& s) {
  s.take("read");
  return whole_warp(s, [pending = s.operands.at(0).offset](Warp& w) { w.stores.finish_all_but(pending); });
}

Action copy_box(Statement& s) {
  s.take_one({"1d", "2d", "3d", "4d", "5d"});
  if (s.take("bulk_group")) return store_box(s);
  take_direction(s);
  return per_lane([multicast = s.take("multicast::cluster"), operands = s.operands](Warp& w, int lane) {
    const auto box = box_at(w, operands[1], lane);
    const TensorMap& map = box.first;
    const auto destination = static_cast<u32>(w.address(operands[0], lane));
    require(destination % 128 == 0, "misaligned box: its destination is not a multiple of 128");

    const Mask blocks = multicast ? static_cast<u16>(w[operands[3].registers[0]][lane])
                                  : 1U << (destination >> SharedMemory::kRankShift);
    for_lanes(blocks, [&](int rank) {
      start_bulk_copy(w.block->cluster->owner_of(rank << SharedMemory::kRankShift), destination, map.box_bytes(),
                      map.swizzle_bytes, w.address(operands[2], lane),
                      [box](u8* out) { box.first.gather(box.second, out); });
    });
  });
}

Action prefetch(Statement& s) {
  s.modifiers.clear();
  return do_nothing;
}

const InstructionFamily kFamily{
    {"cp.async", copy_chunk},
    {"cp.async.commit_group", commit_chunks},
    {"cp.async.wait_group", wait_for_chunks},
    {"cp.async.bulk", copy_bytes},
    {"cp.async.bulk.tensor", copy_box},
    {"cp.reduce.async.bulk", add_floats},
    {"cp.async.bulk.commit_group", commit_stores},
    {"cp.async.bulk.wait_group", wait_for_stores},
    {"cp.async.bulk.prefetch", prefetch},
    {"prefetch", prefetch},
    {"createpolicy", prefetch},
    {"cp.async.mbarrier.arrive", hold_barrier_for_chunks},
};

}  // namespace
}  // namespace sim
