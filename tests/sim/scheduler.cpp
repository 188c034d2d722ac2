// Runs each warp as far as it can go before the next, which pulls warps as far apart as their barriers allow.
#include <algorithm>
#include <memory>
#include <utility>

#include "sim/machine.hpp"

namespace sim {
namespace {

std::string place(const Warp& warp, const Instruction& instruction) {
  return fmt::format("block {} warp {}, line {} ({})", warp.block->index, warp.index, instruction.line,
                     instruction.text);
}

class ClusterRun {
 public:
  ClusterRun(const LaunchSpec& spec, const u8* parameter, u32 first_block, std::vector<Lanes>& storage)
      : spec_(spec), program_(*spec.program), parameter_(parameter) {
    const u32 warps = (spec.threads + 31) / 32;
    storage.resize(std::max(storage.size(), std::size_t{warps} * spec.cluster_size * program_.register_count));
    for (u32 rank = 0; rank < spec.cluster_size; ++rank) {
      cluster_.blocks.push_back({&cluster_, SharedMemory(static_cast<int>(spec.shared_bytes)),
                                 static_cast<int>(first_block + rank), static_cast<int>(rank),
                                 static_cast<int>(spec.threads)});
      for (u32 index = 0; index < warps; ++index) {
        const auto registers =
            std::span(storage).subspan(warps_.size() * program_.register_count, program_.register_count);
        start(warps_.emplace_back(), index, registers);
      }
    }
    // Odd clusters run their warps in the other order, so that a race shows whichever way it leans.
    if (first_block / spec.cluster_size % 2 == 1) std::reverse(warps_.begin(), warps_.end());
  }

  void run() {
    while (cluster_.live_threads() > 0) {
      bool progressed = false;
      for (Warp& warp : warps_) progressed |= advance(warp);
      if (!progressed && !complete_a_copy()) report_deadlock();
    }
    require(cluster_.copies.empty(), "block {} exited while a bulk copy into it was unfinished",
            cluster_.blocks[0].index);
  }

 private:
  void start(Warp& warp, u32 index, std::span<Lanes> registers) {
    warp.block = &cluster_.blocks.back();
    warp.index = static_cast<int>(index);
    warp.registers = registers;
    warp.local.resize(std::size_t{32} * program_.local_bytes);
    warp.live = ~Mask{0} >> (32 - std::min(32U, spec_.threads - 32 * index));
    warp.paths = {{0, warp.live}};
    warp.may_touch_global = !spec_.overlaps_previous;
    warp.product_of_register.resize(program_.register_count);
    for (const auto& [value, reg] : program_.constants) warp[reg].fill(value);
    for (const auto& [name, reg] : program_.specials) {
      for (u32 lane = 0; lane < 32; ++lane) warp[reg][lane] = special(name, *warp.block, 32 * index + lane);
    }
  }

  u64 special(const std::string& name, const Block& block, u32 thread) const {
    if (name == "%tid.x") return thread;
    if (name == "%ntid.x") return spec_.threads;
    if (name == "%laneid") return thread % 32;
    if (name == "%ctaid.x") return block.index;
    if (name == "%nctaid.x") return spec_.blocks;
    if (name == "%cluster_ctarank") return block.rank;
    if (name == "%cluster_nctarank") return spec_.cluster_size;
    if (name == "parameter") return reinterpret_cast<u64>(parameter_);
    if (name == "shared") return SharedMemory::kStart + (block.rank << SharedMemory::kRankShift);
    require(name == "_", "unknown register or symbol {}", name);
    return 0;
  }

  /// The earliest path that can move goes first, which lets lanes that split meet again.
  bool advance(Warp& warp) {
    bool progressed = false;
    for (std::size_t candidate = 0; candidate < warp.paths.size();) {
      const bool moved = step(warp, candidate);
      candidate = moved ? 0 : candidate + 1;
      progressed |= moved;
    }
    return progressed;
  }

  bool step(Warp& warp, std::size_t which) {
    const Path path = warp.paths[which];
    const Instruction& instruction = program_.instructions.at(path.next);
    if (instruction.collective && path.lanes != warp.live) return warp.wait("the other lanes of its warp");
    Mask mask = path.lanes;
    if (instruction.guard >= 0) {
      for_lanes(mask, [&](int lane) {
        if (((warp[instruction.guard][lane] & 1) != 0) == instruction.guard_negated) mask &= ~(1U << lane);
      });
    }
    try {
      if (mask != 0 && !defer_behind_products(warp, instruction, mask) && !instruction.action(warp, mask)) return false;
    } catch (const Fault& reason) {
      fault("{}, in {}", reason.what(), place(warp, instruction));
    }
    warp.paths[which] = {path.next + 1, path.lanes & ~warp.jumping & ~warp.exiting};
    if (warp.jumping != 0) warp.paths.push_back({warp.jump_target, std::exchange(warp.jumping, 0)});
    if (warp.exiting != 0) retire(warp, std::exchange(warp.exiting, 0));
    if (warp.paths.size() > 1 || warp.live == 0) merge_paths(warp.paths);
    return true;
  }

  /// PTX copies registers freely, and the assembler removes the copies; so one that depends on a running product
  /// follows it. Any other use is a missing wait.
  static bool defer_behind_products(Warp& warp, const Instruction& instruction, Mask mask) {
    if (warp.products.idle() || instruction.text.starts_with("wgmma")) return false;
    int group = 0;
    for (const int reg : instruction.registers) group = std::max(group, warp.product_of_register[reg]);
    if (warp.products.is_finished(group)) return false;
    require(instruction.text.starts_with("mov"), "use of a register before its wgmma was waited for");
    warp.product_of_register[instruction.registers[0]] = group;
    warp.products.add(group, [&warp, &instruction, mask] { instruction.action(warp, mask); });
    return true;
  }

  static void merge_paths(std::vector<Path>& paths) {
    std::sort(paths.begin(), paths.end(), [](Path a, Path b) { return a.next < b.next; });
    for (std::size_t i = 1; i < paths.size(); ++i) {
      if (paths[i].next == paths[i - 1].next) paths[i].lanes |= std::exchange(paths[i - 1].lanes, 0);
    }
    std::erase_if(paths, [](Path path) { return path.lanes == 0; });
  }

  void retire(Warp& warp, Mask lanes) {
    warp.live &= ~lanes;
    warp.block->live_threads -= std::popcount(lanes);
    for (Rendezvous& barrier : warp.block->named_barriers) barrier.settle(warp.block->live_threads);
    cluster_.barrier.settle(cluster_.live_threads());
  }

  bool complete_a_copy() {
    auto& copies = cluster_.copies;
    const auto awaited =
        std::find_if(copies.begin(), copies.end(), [](const BulkCopy& copy) { return copy.barrier->awaited; });
    if (awaited == copies.end()) return false;
    awaited->complete();
    copies.erase(awaited);
    return true;
  }

  [[noreturn]] void report_deadlock() const {
    std::string report = "deadlock:";
    for (const Warp& warp : warps_) {
      if (warp.live == 0) continue;
      report += fmt::format("\n  {} waits for {}", place(warp, program_.instructions[warp.paths.back().next]),
                            warp.waiting_for);
    }
    throw Fault(report);
  }

  const LaunchSpec& spec_;
  const Program& program_;
  const u8* parameter_;
  Cluster cluster_;
  std::vector<Warp> warps_;
};

}  // namespace

void run_launch(const LaunchSpec& spec) {
  const std::shared_ptr<void> parameter(global_memory().allocate(spec.parameter.size()),
                                        [](void* done) { global_memory().free(done); });
  std::copy(spec.parameter.begin(), spec.parameter.end(), static_cast<u8*>(parameter.get()));
  static std::vector<Lanes> registers;  // Kept, since clearing megabytes for each block would take most of the time.
  for (u32 block = 0; block < spec.blocks; block += spec.cluster_size) {
    ClusterRun(spec, static_cast<u8*>(parameter.get()), block, registers).run();
  }
}

}  // namespace sim
