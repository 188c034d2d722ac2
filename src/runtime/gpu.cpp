#include "runtime/gpu.hpp"

#include <array>
#include <atomic>
#include <mutex>

#include "core/fail.hpp"
#include "runtime/driver.hpp"

namespace warploom {
namespace {

int device_handle(int index) {
  int handle = 0;
  check(driver().device(&handle, index), "open a GPU");
  return handle;
}

GpuInfo query(int index) {
  const int handle = device_handle(index);
  const auto attribute = [&](int which) {
    int value = 0;
    check(driver().device_attribute(&value, which, handle), "read a GPU's properties");
    return value;
  };
  std::array<char, 256> name{};
  check(driver().device_name(name.data(), name.size(), handle), "read a GPU's name");
  GpuInfo info{.name = name.data(),
               .architecture = attribute(cuda::kCapabilityMajor) * 10 + attribute(cuda::kCapabilityMinor),
               .multiprocessors = attribute(cuda::kMultiprocessorCount),
               .shared_bytes_per_block = attribute(cuda::kSharedBytesOptIn),
               .l2_bytes = attribute(cuda::kL2Bytes)};
  check(driver().device_memory(&info.memory_bytes, handle), "read a GPU's memory size");
  return info;
}

const std::vector<GpuInfo>& all_gpus() {
  static const std::vector<GpuInfo> gpus = [] {
    int count = 0;
    check(driver().device_count(&count), "count GPUs");
    std::vector<GpuInfo> found(count);
    for (int index = 0; index < count; ++index) found[index] = query(index);
    return found;
  }();
  return gpus;
}

struct Targets {
  static Targets& all() {
    static auto& targets = *new Targets;
    return targets;
  }

  std::mutex mutex;
  std::vector<const Gpu*> gpus;
};

}  // namespace

Device target_gpu(const GpuInfo& info) {
  if (info.multiprocessors < 2 || info.multiprocessors > 4096 || info.shared_bytes_per_block < 48 << 10) {
    reject(
        "target_gpu: it has {} multiprocessors with {} bytes of shared memory; expected 2 to 4096, with 48 KiB or more",
        info.multiprocessors, info.shared_bytes_per_block);
  }
  Targets& targets = Targets::all();
  const std::lock_guard lock(targets.mutex);
  const auto place = std::ranges::find(targets.gpus, info, &Gpu::info) - targets.gpus.begin();
  if (place == std::ssize(targets.gpus)) targets.gpus.push_back(new Gpu(info));
  return gpu(Device::kFirstTarget + static_cast<int>(place));
}

int gpu_count() {
  try {
    driver();  // Refuses after a fork.
    return static_cast<int>(all_gpus().size());
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::unavailable) throw;
    return 0;
  }
}

const GpuInfo& gpu_info(Device device) {
  if (!device.is_gpu()) reject("gpu_info: the device is cpu; expected a GPU");
  if (device.is_target()) return Gpu::of(device).info();
  if (device.gpu_index >= std::ssize(all_gpus())) {
    fail(ErrorKind::unavailable, "{} does not exist: this process sees {} GPUs (check CUDA_VISIBLE_DEVICES)",
         to_string(device), all_gpus().size());
  }
  return all_gpus()[device.gpu_index];
}

const Gpu& Gpu::of(Device device) {
  if (device.is_target()) {
    Targets& targets = Targets::all();
    const std::lock_guard lock(targets.mutex);
    if (device.gpu_index - Device::kFirstTarget >= std::ssize(targets.gpus))
      fail(ErrorKind::unavailable, "{} does not exist", to_string(device));
    return *targets.gpus[device.gpu_index - Device::kFirstTarget];
  }
  gpu_info(device);  // Refuses a device that does not exist.
  static auto& gpus = *new std::vector<std::atomic<const Gpu*>>(all_gpus().size());
  static std::mutex creation;
  auto& slot = gpus[device.gpu_index];
  if (slot == nullptr) {
    const std::lock_guard lock(creation);
    if (slot == nullptr) slot = new Gpu(device);
  }
  return *slot;
}

Gpu::Gpu(Device device) : info_(gpu_info(device)) {
  const RelaxedCaptureScope relaxed;
  check(driver().retain_primary_context(&context_, device_handle(device.gpu_index)), "create a context");
  const ContextScope scope(*this);
  const cuda::PoolProperties properties{cuda::kAllocationPinned, 0, cuda::kLocationDevice, device.gpu_index, {}};
  check(driver().create_pool(&scratch_pool_, &properties), "create a memory pool");
  // By default a pool gives its memory back at each synchronisation, and the next call pays to map it again.
  std::uint64_t keep_bytes = std::uint64_t{256} << 20;
  check(driver().set_pool_attribute(scratch_pool_, cuda::kPoolReleaseThreshold, &keep_bytes), "set up a memory pool");
  check(driver().allocate_host(reinterpret_cast<void**>(&error_flag_), sizeof(int), cuda::kHostMapped),
        "allocate the error flag");
  *error_flag_ = 0;
}

int* index_error_flag(Device device) {
  static int cpu_flag = 0;
  return device.is_gpu() && !device.is_target() ? Gpu::of(device).error_flag_ : &cpu_flag;
}

bool take_index_error(Device device) { return std::atomic_ref(*index_error_flag(device)).exchange(0) != 0; }

void synchronize(Device device, Stream stream) {
  if (!device.is_gpu() || device.is_target()) return;
  const ContextScope scope(Gpu::of(device));
  check(driver().synchronize_stream(stream.handle), "finish the queued work");
}

GpuInfo typical_gpu(int architecture) {
  const auto make = [&](int multiprocessors, int shared_kib, int l2_mib) {
    return GpuInfo{fmt::format("sm_{}", architecture), architecture, multiprocessors, shared_kib << 10, l2_mib << 20};
  };
  switch (architecture) {
    case 70: return make(80, 96, 6);
    case 75: return make(40, 64, 4);
    case 80: return make(108, 163, 40);
    case 86: return make(84, 99, 6);
    case 89: return make(142, 99, 96);
    case 90: return make(132, 227, 50);
    case 100: return make(148, 227, 126);
    case 120: return make(170, 99, 96);
    default: reject("the target is {}; expected 70, 75, 80, 86, 89, 90, 100 or 120", architecture);
  }
}

ContextScope::ContextScope(const Gpu& gpu) {
  if (gpu.is_target()) return;
  check(driver().current_context(&previous_), "read the current context");
  switched_ = previous_ != gpu.context();
  if (switched_) check(driver().set_context(gpu.context()), "switch context");
}

ContextScope::~ContextScope() {
  if (switched_) driver().set_context(previous_);
}

RelaxedCaptureScope::RelaxedCaptureScope() { check(driver().exchange_capture_mode(&mode_), "set the capture mode"); }
RelaxedCaptureScope::~RelaxedCaptureScope() { driver().exchange_capture_mode(&mode_); }

}  // namespace warploom
