#include "runtime/kernel.hpp"

#include <array>

#include "runtime/driver.hpp"
#include "runtime/once_map.hpp"

namespace warploom {
namespace {

// Modules are never unloaded: a captured graph may launch one at any later time.
cuda::Function load(const KernelBinary& binary, const Gpu& gpu) {
  static auto& loaded = *new OnceMap<std::pair<const Gpu*, std::string>, cuda::Function>;
  return loaded.get({&gpu, binary.info.name}, [&] {
    const RelaxedCaptureScope relaxed;
    const ContextScope scope(gpu);
    cuda::Module module = nullptr;
    cuda::Function function = nullptr;
    check(driver().load_module(&module, binary.cubin->data()), "load a kernel");
    check(driver().module_function(&function, module, binary.info.name.c_str()), "find a kernel's entry point");
    check(driver().set_function_attribute(function, cuda::kFunctionMaxDynamicShared, gpu.info().shared_bytes_per_block),
          "raise a kernel's shared memory limit");
    return function;
  });
}

}  // namespace

Kernel::Kernel(const KernelBinary& binary, const Gpu& gpu)
    : function_(load(binary, gpu)), overlaps_previous_(gpu.info().architecture >= 90) {}

void Kernel::launch_untyped(const LaunchShape& shape, const void* arguments, cuda::Stream stream) const {
  std::array<cuda::LaunchAttribute, 2> attributes{};
  cuda::LaunchConfig config{{static_cast<unsigned>(shape.blocks), 1, 1},
                            {static_cast<unsigned>(shape.threads), 1, 1},
                            static_cast<unsigned>(shape.shared_bytes),
                            stream,
                            attributes.data(),
                            0};
  if (overlaps_previous_) attributes[config.attribute_count++] = {cuda::kLaunchOverlapsPrevious, {1}};
  if (shape.cluster_size > 1) {
    attributes[config.attribute_count++] = {cuda::kLaunchClusterDimension,
                                            {static_cast<unsigned>(shape.cluster_size), 1, 1}};
  }
  void* parameter = const_cast<void*>(arguments);
  check(driver().launch(&config, function_, &parameter, nullptr), "launch a kernel");
}

}  // namespace warploom
