#include "runtime/scratch.hpp"

#include "core/fail.hpp"
#include "runtime/driver.hpp"
#include "runtime/gpu.hpp"

namespace warploom {

Scratch::Scratch(std::size_t bytes, Device device, Stream stream) : device_(device), stream_(stream) {
  if (bytes == 0 || device.is_target()) return;
  if (stream.allocator == nullptr) {
    check(driver().allocate_async(&data_, bytes, Gpu::of(device).scratch_pool(), stream.handle), "allocate workspace");
    return;
  }
  data_ = stream.allocator->allocate(bytes, device, stream.handle);
  if (data_ == nullptr) fail(ErrorKind::out_of_memory, "The allocator had no {} bytes on {}", bytes, to_string(device));
}

Scratch::~Scratch() {
  if (data_ == nullptr) return;
  if (stream_.allocator != nullptr) {
    stream_.allocator->release(data_, device_, stream_.handle);
  } else {
    driver().free_async(data_, stream_.handle);
  }
}

}  // namespace warploom
