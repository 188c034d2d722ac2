#include "warploom/array.hpp"

#include <cstdlib>
#include <cstring>

#include "core/fail.hpp"
#include "core/threads.hpp"
#include "runtime/driver.hpp"
#include "runtime/gpu.hpp"

namespace warploom {
namespace {

std::size_t byte_count(const Tensor& tensor) { return tensor.element_count() * size_of(tensor.dtype()); }

std::shared_ptr<void> allocate(std::size_t bytes, Device device) {
  if (bytes == 0 || device.is_target()) return nullptr;
  if (!device.is_gpu()) {
    std::shared_ptr<void> memory(std::malloc(bytes), std::free);
    if (!memory) fail(ErrorKind::out_of_memory, "Array: could not allocate {} bytes on the CPU", bytes);
    return memory;
  }
  const Gpu& gpu = Gpu::of(device);
  const ContextScope scope(gpu);
  void* memory = nullptr;
  check(driver().allocate(&memory, bytes), fmt::format("allocate {} bytes", bytes));
  return {memory, driver().free};
}

void finish_work_on(Device device) {
  if (!device.is_gpu()) return;
  const ContextScope scope(Gpu::of(device));
  check(driver().synchronize_context(), "finish the queued work");
}

}  // namespace

Array::Array(DType dtype, const Dims& shape, Device device)
    : memory_(allocate(byte_count(Tensor(nullptr, dtype, shape)), device)) {
  Tensor::operator=(Tensor(memory_.get(), dtype, shape, device));
}

Array::Array(DType dtype, const Dims& shape, std::span<const double> values, Device device) : Array(dtype, shape) {
  if (std::ssize(values) != element_count()) {
    reject("Array: got {} values; expected {} for shape {}", values.size(), element_count(), to_string(shape));
  }
#pragma omp parallel for num_threads(loop_threads()) if (element_count() > 1 << 16)
  for (std::int64_t i = 0; i < element_count(); ++i) {
    store_element(dtype, static_cast<std::byte*>(data()) + i * size_of(dtype), values[i]);
  }
  if (device.is_gpu()) *this = to(device);
}

Array Array::to(Device device) const {
  Array copy(dtype(), shape(), device);
  if (element_count() == 0 || device.is_target()) return copy;
  if (this->device().is_target()) reject("Array: it is on a target, where it has no values");
  if (!device.is_gpu() && !this->device().is_gpu()) {
    std::memcpy(copy.data(), data(), byte_count(copy));
    return copy;
  }
  finish_work_on(this->device());
  const ContextScope scope(Gpu::of(device.is_gpu() ? device : this->device()));
  check(driver().copy(copy.data(), data(), byte_count(copy)), "copy an array");
  finish_work_on(device);
  return copy;
}

std::vector<double> Array::values() const {
  const Array host = device().is_gpu() ? to(cpu) : *this;
  std::vector<double> result(element_count());
  for (std::size_t i = 0; i < result.size(); ++i) {
    result[i] = load_element(dtype(), static_cast<std::byte*>(host.data()) + i * size_of(dtype()));
  }
  return result;
}

}  // namespace warploom
