#pragma once

#include <map>
#include <vector>

#include "sim/types.hpp"

namespace sim {

/// Device memory is host memory. This knows which parts of it a kernel may touch.
class GlobalMemory {
 public:
  /// Aligned to 256 bytes, as the driver's are, and filled with bits that read as NaN.
  void* allocate(std::size_t bytes);
  void free(void* address);
  /// Lets kernels reach memory that the simulator owns, such as their parameter.
  void expose(const void* address, std::size_t bytes) { regions_[reinterpret_cast<u64>(address)] = bytes; }
  void hide(const void* address);

  bool contains(u64 address, std::size_t bytes);
  /// Faults unless the range lies in one allocation and starts at a multiple of `alignment`.
  u8* checked(u64 address, std::size_t bytes, std::size_t alignment);

 private:
  std::map<u64, std::size_t> regions_;
  u64 last_begin_ = 0, last_end_ = 0;
};

GlobalMemory& global_memory();

/// One block's shared memory, with what is known of each byte.
class SharedMemory {
 public:
  /// The first kilobyte belongs to the system, as on the hardware. A block's rank in its cluster sits above bit 24.
  static constexpr u32 kStart = 1024, kRankShift = 24;

  /// Who reads or writes: a thread, or one of the asynchronous units (wgmma and the copy engine).
  enum class Proxy { generic, async };

  explicit SharedMemory(int bytes) : bytes_(bytes), states_(bytes, State::unwritten) {}

  const u8* read(u32 address, u32 bytes, Proxy proxy = Proxy::generic);
  u8* write(u32 address, u32 bytes, Proxy proxy = Proxy::generic);
  /// A copy has started. Nothing may touch the range until `finish_copy`.
  void begin_copy(u32 address, u32 bytes);
  u8* finish_copy(u32 address, u32 bytes, Proxy proxy);
  /// Makes a thread's write visible to the asynchronous units.
  void fence(u32 address, u32 bytes);
  bool is_unwritten(u32 address) const { return states_[offset_of(address, 1)] == State::unwritten; }
  /// Faults unless the range is inside, and aligned to its size or to 16 bytes.
  u32 offset_of(u32 address, u32 bytes) const;

 private:
  enum class State : u8 { unwritten, being_copied, unfenced, visible };

  std::vector<u8> bytes_;
  std::vector<State> states_;
};

}  // namespace sim
