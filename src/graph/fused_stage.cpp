#include "graph/fused_stage.hpp"

#include <algorithm>
#include <cstring>
#include <tuple>

#include "core/fail.hpp"

namespace warploom::graph {

FusedStage::FusedStage(const Program& program, std::span<const Buffer> buffers, const GpuInfo& gpu, const Gpu* device,
                       const GraphOptions& options)
    : program_(program),
      buffers_(buffers),
      device_(device),
      architecture_(gpu.architecture),
      most_shared_bytes_(gpu.shared_bytes_per_block),
      tuner_(program, buffers, gpu, options.config, options.batch_invariant) {}

const FusedStage::Compiled& FusedStage::compiled(Form form) const {
  Slot& slot = slots_[form.number()];
  if (const Compiled* ready = slot.ready.load(std::memory_order_acquire)) return *ready;
  const std::lock_guard lock(slot.mutex);
  if (slot.owner) return *slot.owner;
  const Tuning tuning = tuner_.tuning(form);
  Compiled made{tuning, fused_source(program_, buffers_, tuning)};
  const KernelRequest request{made.source.source.name(), made.source.source.text(), architecture_};
  if (device_ != nullptr && device_->is_target()) {
    made.rehearsed = std::make_shared<const KernelRequest>(request);
  } else {
    made.binary = obtain_kernel(request.stem, request.text, request.architecture);
    if (device_ != nullptr) made.kernel.emplace(made.binary, *device_);
  }
  slot.owner = std::make_unique<const Compiled>(std::move(made));
  slot.ready.store(slot.owner.get(), std::memory_order_release);
  return *slot.owner;
}

void FusedStage::add_kernels(std::vector<KernelInfo>& kernels) const {
  for (const Slot& slot : slots_) {
    const Compiled* ready = slot.ready.load(std::memory_order_acquire);
    if (ready != nullptr && !ready->rehearsed &&
        std::ranges::count(kernels, ready->binary.info.name, &KernelInfo::name) == 0)
      kernels.push_back(ready->binary.info);
  }
}

FusedStage::Launch FusedStage::prepare(std::int64_t* symbols, bool large, bool many) const {
  const auto is_empty = [&](Coordinate which) { return program_.extents[which].evaluate(symbols) == 0; };
  if (is_empty(kBatch) || is_empty(kRow) || (is_empty(kColumn) && !program_.reduces_rows))
    return {};  // The counts stay zero.
  Form form = tuner_.form_for(symbols);
  form.large = large;
  form.many = many;
  const Compiled& kernel = compiled(form);
  Launch launch{tuner_.launch(kernel.tuning, symbols, kernel.binary.info.registers), &kernel, symbols};
  launch.shape.shared_bytes =
      device::exchange_bytes(kernel.source.exchanged, launch.shape.threads) + kernel.source.staged_bytes;
  if (launch.shape.shared_bytes > most_shared_bytes_) {
    reject("Graph: a kernel that transposes blocks needs {} bytes of shared memory, and this GPU has {}",
           launch.shape.shared_bytes, most_shared_bytes_);
  }
  for (const Store& store : program_.stores) {
    if (store.share == nullptr) continue;
    const device::Geometry& geometry = launch.geometry;
    const std::int64_t parts = (store.folds_batch ? launch.batch : 1) * geometry.groups.value *
                               (store.access.grain.columns == 0 ? geometry.tiles.value : 1);
    symbols[store.share->shape[0].number()] = parts;
  }
  return launch;
}

void FusedStage::launch(std::span<Launch> launches, cuda::Stream stream) {
  const auto kind = [](const Launch& one) {
    return std::tuple(one.compiled, one.shape.threads, one.shape.cluster_size);
  };
  std::ranges::sort(launches, {}, kind);
  for (auto next = launches.begin(); next != launches.end();) {
    const Launch& first = *next;
    const FusedSource& source = first.compiled->source;
    // A `FusedArguments`.
    std::array<std::int64_t, device::kMostArgumentBytes / 8> arguments;
    constexpr std::size_t kGeometryWords = sizeof(device::Geometry) / 8;
    const std::size_t entry_words = kGeometryWords + std::max<std::size_t>(source.words.size(), 1);
    auto* first_blocks = reinterpret_cast<std::byte*>(&arguments[entry_words * source.entries]);
    LaunchShape shape = first.shape;
    shape.blocks = 0;
    for (int entry = 0; entry < source.entries; ++entry) {
      const bool taken =
          next != launches.end() && kind(*next) == kind(first) && next->shape.blocks <= INT32_MAX - shape.blocks;
      const int start = taken ? shape.blocks : INT32_MAX;
      std::memcpy(first_blocks + sizeof start * entry, &start, sizeof start);
      if (!taken) continue;
      std::int64_t* words = &arguments[entry_words * entry];
      std::memcpy(words, &next->geometry, sizeof next->geometry);
      words += kGeometryWords;
      for (const Index& word : source.words) *words++ = word.evaluate(next->symbols);
      shape.blocks += next++->shape.blocks;
    }
    if (first.compiled->rehearsed) {
      note_rehearsed(first.compiled->rehearsed);
    } else {
      first.compiled->kernel->launch(shape, arguments, stream);
    }
  }
}

}  // namespace warploom::graph
