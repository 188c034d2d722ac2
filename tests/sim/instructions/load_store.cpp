// Loads, stores, atomics, and addresses.
#include <cstring>

#include "sim/machine.hpp"

namespace sim {
namespace {

enum class Space { generic, global, parameter, shared, local };

/// Where shared and local memory appear among generic addresses.
constexpr u64 kSharedWindow = u64{0x7e} << 56, kLocalWindow = u64{0x7f} << 56;

Space take_space(Statement& s) {
  const std::string_view name = s.take_one({"global", "param", "const", "shared", "shared::cta", "local"});
  if (name.empty()) return Space::generic;
  if (name.starts_with("shared")) return Space::shared;
  return name == "global" ? Space::global : name == "local" ? Space::local : Space::parameter;
}

u8* locate(Warp& warp, int lane, Space space, u64 address, u32 bytes, bool writing, bool may_be_early = false) {
  if (space == Space::generic) {
    const u64 window = address >> 56 << 56;
    space = window == kSharedWindow ? Space::shared : window == kLocalWindow ? Space::local : Space::global;
    if (space != Space::global) address -= window;
  }
  switch (space) {
    case Space::shared:
      return writing ? warp.write_shared(address, bytes) : const_cast<u8*>(warp.read_shared(address, bytes));
    case Space::parameter: return global_memory().checked(address, bytes, bytes);
    case Space::local:
      require(address + bytes <= warp.local.size() / 32 && address % bytes == 0, "bad access to local memory at {}",
              address);
      return &warp.local[warp.local.size() / 32 * lane + address];
    default: return warp.global(address, bytes, bytes, may_be_early);
  }
}

void ignore_ordering(Statement& s) {
  s.ignore({"nc", "volatile", "relaxed", "acquire", "release", "acq_rel", "cta", "gpu", "cg", "v2", "v4"});
}

template <bool kStore>
Action transfer(Statement& s) {
  // A relaxed load accepts a stale value, so it need not wait for the previous kernel.
  const bool may_be_early = !kStore && s.take("relaxed");
  ignore_ordering(s);
  const Operand address = s.operands.at(kStore ? 0 : 1);
  const std::vector<int> values = s.operands.at(kStore ? 1 : 0).registers;
  return per_lane([=, space = take_space(s), type = s.take_type()](Warp& w, int lane) {
    u8* memory = locate(w, lane, space, w.address(address, lane), type.bytes() * values.size(), kStore, may_be_early);
    for (const int reg : values) {
      u64& value = w[reg][lane];
      std::memcpy(kStore ? static_cast<void*>(memory) : &value, kStore ? static_cast<void*>(&value) : memory,
                  type.bytes());
      if (!kStore) value = type.extend(value);
      memory += type.bytes();
    }
  });
}

Action atomic(Statement& s) {
  ignore_ordering(s);
  const std::string_view mode = s.take_one({"add", "inc", "max"});
  return per_lane([=, space = take_space(s), type = s.take_type(), d = s.reg(0), address = s.operands.at(1),
                   b = s.reg(2)](Warp& w, int lane) {
    u64 old = 0;
    std::memcpy(&old, locate(w, lane, space, w.address(address, lane), type.bytes(), false), type.bytes());
    const u64 operand = type.truncate(w[b][lane]);
    const u64 updated = mode == "inc"       ? (old >= operand ? 0 : old + 1)
                        : mode == "max"     ? std::max(old, operand)
                        : type.is_integer() ? old + operand
                                            : type.encode(type.decode(old) + type.decode(operand));
    std::memcpy(locate(w, lane, space, w.address(address, lane), type.bytes(), true), &updated, type.bytes());
    w[d][lane] = old;
    ++w.block->atomics;
  });
}

Action convert_address(Statement& s) {
  const bool from_generic = s.take("to");
  const Space space = take_space(s);
  s.take("u64");
  const u64 window = space == Space::shared ? kSharedWindow : space == Space::local ? kLocalWindow : 0;
  return per_lane([=, d = s.reg(0), a = s.reg(1)](Warp& w, int lane) {
    w[d][lane] = from_generic ? w[a][lane] - window : w[a][lane] + window;
  });
}

Action map_to_block(Statement& s) {
  s.ignore({"shared::cluster", "u32"});
  return per_lane([d = s.reg(0), a = s.reg(1), rank = s.reg(2)](Warp& w, int lane) {
    w[d][lane] = w[a][lane] % (1 << SharedMemory::kRankShift) | w[rank][lane] << SharedMemory::kRankShift;
  });
}

const InstructionFamily kFamily{
    {"ld", transfer<false>},   {"st", transfer<true>}, {"atom", atomic},
    {"cvta", convert_address}, {"mapa", map_to_block},
};

}  // namespace
}  // namespace sim
