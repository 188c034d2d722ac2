#include "support/support.hpp"

#include <cstring>

#include "runtime/kernel.hpp"
#include "runtime/tensor_map.hpp"

namespace warploom::test {

bool simulated() { return gpu_info(gpu()).name.starts_with("simulated"); }
bool on_hopper() { return gpu_info(gpu()).architecture == 90; }

testing::AssertionResult fails_with(std::string_view text, const std::function<void()>& call, ErrorKind kind) {
  try {
    call();
  } catch (const Error& error) {
    if (error.kind() == kind && std::string_view(error.what()).find(text) != std::string_view::npos) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure() << "the error was: " << error.what();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

std::vector<std::uint32_t> Probe::run() const {
  const std::string text = fmt::format(R"(
#include "device/math.cuh"
#include "device/pipeline.cuh"
#include "device/warp_product.cuh"
#include "device/warpgroup_product.cuh"
using namespace warploom::device;
struct Arguments {{ TensorMap map; u32* data; }};
{}
extern "C" __global__ void WL_KERNEL_NAME(const __grid_constant__ Arguments arguments) {{
  ptx::wait_for_previous_kernel();
  u32* data = arguments.data;
  const TensorMap& map = arguments.map;
  u8* shared = &shared_memory<u8>();
  const int thread = threadIdx.x;
  {}
}})",
                                       declarations, body);
  const Gpu& device = Gpu::of(gpu());
  const Kernel kernel(obtain_kernel("probe", text, device.info().architecture), device);

  const Array host(i32, {std::ssize(data)});
  std::memcpy(host.data(), data.data(), 4 * data.size());
  const Array words = host.to(gpu());
  const ContextScope scope(device);
  struct {
    device::TensorMap map;
    void* data;
  } arguments{{}, words.data()};
  if (mapped) arguments.map = make_tensor_map(*mapped, {1, 1, box_rows, 128 / size_of(mapped->dtype())});
  kernel.launch({cluster_size, threads, std::min(96 << 10, device.info().shared_bytes_per_block), cluster_size},
                arguments, nullptr);
  const Array result = words.to(cpu);
  const auto* first = static_cast<const std::uint32_t*>(result.data());
  return {first, first + data.size()};
}

}  // namespace warploom::test
