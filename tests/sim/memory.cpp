#include "sim/memory.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <new>

#include "sim/fault.hpp"

namespace sim {

GlobalMemory& global_memory() {
  static auto& memory = *new GlobalMemory;
  return memory;
}

void* GlobalMemory::allocate(std::size_t bytes) {
  // The gap keeps an overrun from landing in a neighbour.
  void* address = std::aligned_alloc(256, (bytes / 256 + 2) * 256);
  if (address == nullptr) throw std::bad_alloc();
  // Huge buffers, which tests use sparsely, stay uncommitted.
  if (bytes <= std::size_t{64} << 20) std::memset(address, 0xff, bytes);
  expose(address, bytes);
  return address;
}

void GlobalMemory::free(void* address) {
  hide(address);
  std::free(address);
}

void GlobalMemory::hide(const void* address) {
  require(regions_.erase(reinterpret_cast<u64>(address)) == 1, "{} is not the start of an allocation", address);
  last_begin_ = last_end_ = 0;
}

bool GlobalMemory::contains(u64 address, std::size_t bytes) {
  if (address < last_begin_ || address >= last_end_) {
    auto region = regions_.upper_bound(address);
    if (region == regions_.begin()) return false;
    --region;
    last_begin_ = region->first;
    last_end_ = region->first + region->second;
  }
  return address < last_end_ && bytes <= last_end_ - address;
}

u8* GlobalMemory::checked(u64 address, std::size_t bytes, std::size_t alignment) {
  require(address % alignment == 0, "misaligned access to global memory: {:#x} is not a multiple of {}", address,
          alignment);
  if (!contains(address, bytes)) {
    fault("access outside an allocation: {} bytes at {:#x}; the nearest allocation is {:#x} to {:#x}", bytes, address,
          last_begin_, last_end_);
  }
  return std::bit_cast<u8*>(address);
}

u32 SharedMemory::offset_of(u32 address, u32 bytes) const {
  const u32 offset = address % (1 << kRankShift) - kStart;
  require(u64{offset} + bytes <= bytes_.size(), "access outside shared memory: {} bytes at offset {} of {}", bytes,
          static_cast<int>(offset), bytes_.size());
  require(offset % std::min(bytes, 16U) == 0, "misaligned access to shared memory: {} bytes at offset {}", bytes,
          offset);
  return offset;
}

const u8* SharedMemory::read(u32 address, u32 bytes, Proxy proxy) {
  const u32 offset = offset_of(address, bytes);
  const State worst = *std::min_element(&states_[offset], &states_[offset] + bytes);
  require(worst != State::unwritten, "read of shared memory that nothing wrote, at offset {}", offset);
  require(worst != State::being_copied, "read of shared memory at offset {} before the copy into it was waited for",
          offset);
  require(worst == State::visible || proxy == Proxy::generic,
          "asynchronous read of shared memory at offset {} that a thread wrote with no fence.proxy.async", offset);
  return &bytes_[offset];
}

u8* SharedMemory::write(u32 address, u32 bytes, Proxy proxy) {
  const u32 offset = offset_of(address, bytes);
  require(std::count(&states_[offset], &states_[offset] + bytes, State::being_copied) == 0,
          "write to shared memory at offset {} before the copy into it was waited for", offset);
  return finish_copy(address, bytes, proxy);
}

void SharedMemory::begin_copy(u32 address, u32 bytes) {
  write(address, bytes);
  std::fill_n(&states_[offset_of(address, bytes)], bytes, State::being_copied);
}

u8* SharedMemory::finish_copy(u32 address, u32 bytes, Proxy proxy) {
  const u32 offset = offset_of(address, bytes);
  std::fill_n(&states_[offset], bytes, proxy == Proxy::async ? State::visible : State::unfenced);
  return &bytes_[offset];
}

void SharedMemory::fence(u32 address, u32 bytes) {
  State* first = &states_[offset_of(address, bytes)];
  std::replace(first, first + bytes, State::unfenced, State::visible);
}

}  // namespace sim
