#include "sim/machine.hpp"

namespace sim {

void Mbarrier::update(int arrived, i64 expected_bytes) {
  pending -= arrived;
  pending_bytes += expected_bytes;
  require(pending >= 0, "an mbarrier for {} arrivals got one more in the same phase", arrivals);
  require(std::abs(pending_bytes) < 1 << 20, "an mbarrier's byte count reached {}", pending_bytes);
  if (pending != 0 || pending_bytes != 0) return;
  ++phase;
  pending = arrivals;
  awaited = false;
}

void Rendezvous::settle(int live_threads) {
  if (arrived == 0 || arrived < (expected == 0 ? live_threads : expected)) return;
  *this = {.generation = generation + 1, .last_any = any};
}

Mbarrier& Block::mbarrier(u32 address) {
  const auto found = mbarriers.find(shared.offset_of(address, 8));
  require(found != mbarriers.end(), "no mbarrier was initialised at offset {}", shared.offset_of(address, 8));
  return found->second;
}

Block& Cluster::owner_of(u32 address) {
  const u32 rank = address >> SharedMemory::kRankShift;
  require(rank < blocks.size(), "an address names block {} of a cluster of {}", rank, blocks.size());
  require(blocks[rank].live_threads > 0, "access to the shared memory of block {}, which has exited",
          blocks[rank].index);
  return blocks[rank];
}

int Cluster::live_threads() const {
  int threads = 0;
  for (const Block& block : blocks) threads += block.live_threads;
  return threads;
}

void AsyncGroups::finish_all_but(std::size_t pending) {
  for (; groups_.size() > pending + 1; ++finished_) {
    for (const Deferred& work : groups_.front()) work();
    done_ += groups_.front().size();
    groups_.pop_front();
  }
}

void AsyncGroups::finish_first(u64 count) {
  for (auto& group : groups_) {
    for (; done_ < count && !group.empty(); ++done_, group.pop_front()) group.front()();
  }
}

u8* Warp::global(u64 address, std::size_t bytes, std::size_t alignment, bool may_be_early) const {
  require(may_touch_global || may_be_early,
          "access to global memory before griddepcontrol.wait, while the previous kernel may still run");
  return global_memory().checked(address, bytes, alignment);
}

const u8* Warp::read_shared(u64 address, u32 bytes, SharedMemory::Proxy proxy) const {
  return block->shared.read(static_cast<u32>(address), bytes, proxy);
}

void Warp::announce_writes() {
  block->announced_writes.insert(block->announced_writes.end(), unfenced_writes.begin(), unfenced_writes.end());
  unfenced_writes.clear();
}

u8* Warp::write_shared(u64 address, u32 bytes) {
  unfenced_writes.emplace_back(address, bytes);
  return block->shared.write(static_cast<u32>(address), bytes);
}

}  // namespace sim
