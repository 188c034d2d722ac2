// The state of a running kernel.
#pragma once

#include <array>
#include <deque>
#include <span>

#include "sim/fault.hpp"
#include "sim/memory.hpp"
#include "sim/program.hpp"

namespace sim {

using Lanes = std::array<u64, 32>;
using Deferred = std::function<void()>;

struct LaunchSpec {
  const Program* program;
  u32 blocks, threads, shared_bytes, cluster_size;
  bool overlaps_previous;
  std::vector<u8> parameter;
};

/// Runs the clusters one after another, to the end.
void run_launch(const LaunchSpec& spec);

struct Mbarrier {
  int arrivals = 0, pending = 0;
  i64 pending_bytes = 0;
  u32 phase = 0;
  bool awaited = false;

  void update(int arrived, i64 expected_bytes);
};

/// A named barrier, or the cluster's.
struct Rendezvous {
  int arrived = 0, expected = 0;  ///< Threads. Zero expected means all that have not exited.
  u32 generation = 0;
  bool any = false, last_any = false;

  /// Starts the next generation if everyone is there.
  void settle(int live_threads);
};

struct Cluster;

struct Block {
  Cluster* cluster;
  SharedMemory shared;
  int index, rank, live_threads;
  std::array<Rendezvous, 16> named_barriers{};
  std::map<u32, Mbarrier> mbarriers{};
  /// Writes that an mbarrier has announced, so that any warp can fence them.
  std::vector<std::pair<u32, u32>> announced_writes{};
  u64 atomics = 0;

  Mbarrier& mbarrier(u32 address);
};

/// A bulk copy that has started. It completes only when nothing else can run and someone waits for it.
struct BulkCopy {
  Mbarrier* barrier;
  Deferred complete;
};

struct Cluster {
  std::deque<Block> blocks;
  Rendezvous barrier;
  std::deque<BulkCopy> copies;

  /// The block that a shared::cluster address names.
  Block& owner_of(u32 address);
  int live_threads() const;
};

/// Work that waits, in committed groups, until the rules force it to complete.
class AsyncGroups {
 public:
  /// Groups are numbered from one.
  int open_group() const { return finished_ + static_cast<int>(groups_.size()); }
  bool is_finished(int group) const { return group <= finished_; }
  bool idle() const { return groups_.size() == 1 && groups_.back().empty(); }
  void add(int group, Deferred work) {
    groups_[group - finished_ - 1].push_back(std::move(work));
    ++added_;
  }
  u64 added() const { return added_; }
  /// Completes the first `count` pieces of work that were ever added.
  void finish_first(u64 count);
  void commit() { groups_.emplace_back(); }
  void finish_all_but(std::size_t pending);

 private:
  std::deque<std::deque<Deferred>> groups_{1};
  u64 added_ = 0, done_ = 0;
  int finished_ = 0;
};

/// Lanes that are at the same instruction.
struct Path {
  int next = 0;
  Mask lanes = 0;
};

struct Warp {
  Block* block = nullptr;
  int index = 0;
  std::span<Lanes> registers;
  std::vector<u8> local;
  std::vector<Path> paths;
  Mask live = 0;

  /// What `bra` and `ret` ask of the scheduler.
  Mask jumping = 0, exiting = 0;
  int jump_target = 0;

  std::optional<u32> barrier_ticket, cluster_ticket;  ///< The generation at which this warp arrived.
  std::string waiting_for;
  u64 atomics_seen = 0;  ///< Its block's count when it last slept.
  bool may_touch_global = true;

  AsyncGroups copies, products, stores;
  std::vector<int> product_of_register;  ///< The group that writes each register last.
  std::vector<std::pair<u32, u32>> unfenced_writes;

  Lanes& operator[](int reg) { return registers[reg]; }
  u64 address(const Operand& operand, int lane) { return registers[operand.registers[0]][lane] + operand.offset; }
  /// A checked pointer into global memory.
  u8* global(u64 address, std::size_t bytes, std::size_t alignment, bool may_be_early = false) const;
  /// Checked pointers into this block's shared memory.
  const u8* read_shared(u64 address, u32 bytes, SharedMemory::Proxy proxy = SharedMemory::Proxy::generic) const;
  u8* write_shared(u64 address, u32 bytes);
  void announce_writes();

  /// For an action that cannot go on. The reason shows in a deadlock report.
  bool wait(std::string reason) {
    waiting_for = std::move(reason);
    return false;
  }
};

/// An action that never waits and treats each lane alone.
template <class Body>
Action per_lane(Body body) {
  return [body](Warp& warp, Mask mask) {
    for_lanes(mask, [&](int lane) { body(warp, lane); });
    return true;
  };
}

/// An action that all 32 lanes perform together.
template <class Body>
Action whole_warp(Statement& statement, Body body) {
  statement.ignore({"sync", "aligned"});
  statement.collective = true;
  return [body](Warp& warp, Mask mask) {
    require(mask == ~Mask{0}, "only lanes {:#x} reached an instruction for the whole warp", mask);
    body(warp);
    return true;
  };
}

inline bool do_nothing(Warp& /*warp*/, Mask /*mask*/) { return true; }

}  // namespace sim
