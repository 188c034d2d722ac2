#include "dist/step.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"
#include "named/recipes.hpp"
#include "warploom/system.hpp"

namespace warploom::dist {
namespace {

/// All ranks forget together, since they have seen the same calls.
constexpr std::size_t kMostRemembered = 4096;
constexpr std::size_t kAlignment = 256;

void agree(Communicator::State& state, const std::string& terms) {
  if (state.agreed.contains(terms)) return;
  const std::vector<std::string> all = state.transport->compare(terms);
  for (std::size_t rank = 0; rank < all.size(); ++rank) {
    if (all[rank] != all[0])
      reject("The ranks disagree: rank 0 calls {}, and rank {} calls {}", all[0], rank, all[rank]);
  }
  if (state.agreed.size() == kMostRemembered) state.agreed.clear();
  if (!state.options.compares_every_call) state.agreed.insert(terms);
}

}  // namespace

Pending::~Pending() {
  try {
    wait();
  } catch (...) {  // NOLINT(bugprone-empty-catch): an earlier error is on its way, and says more.
  }
}

Step::Step(const Communicator& ranks, std::string_view operation, const Tensor& any, std::string_view terms,
           Stream stream)
    : state_(ranks.state()), mark_(state_.top), stream_(stream) {
  if (any.device() != state_.device)
    reject("{}: a tensor is {}; expected it on {}, as the communicator is", operation, to_string(any),
           to_string(state_.device));
  agree(state_, fmt::format("{} of {}", operation, terms));
}

Tensor Step::stage(DType dtype, const Dims& shape) {
  const std::size_t bytes =
      round_up<std::size_t>(Tensor(nullptr, dtype, shape).element_count() * size_of(dtype), kAlignment);
  auto& [block, offset] = state_.top;
  std::size_t passed = 0;
  for (; block < state_.blocks.size() && offset + bytes > state_.blocks[block].bytes; ++block, offset = 0)
    passed = state_.blocks[block].bytes;
  if (block == state_.blocks.size()) {
    // Sizes that creep up would otherwise leave a block each.
    const std::size_t room = std::max({bytes, passed + passed / 2, kAlignment});
    state_.blocks.push_back({state_.transport->allocate(room, state_.device), room});
  }
  return {static_cast<std::byte*>(state_.blocks[block].memory.get()) + std::exchange(offset, offset + bytes), dtype,
          shape, state_.device};
}

Tensor Step::staged_copy(const Tensor& x) {
  const Tensor staged = stage_like(x);
  copy(staged, x);
  return staged;
}

void Step::copy(const Tensor& to, const Tensor& from) const {
  named::Call({.operation = "copy"}).in("matrix", from).out("out", to).run(stream_);
}

void Step::add(const Tensor& total, const Tensor& part) const {
  named::Call({.operation = "add"}).in("total", total).in("part", part).out("out", total).run(stream_);
}

Pending Step::start(const std::vector<Transfer>& transfers) const {
  return transfers.empty() ? Pending() : Pending(state_.transport->start(transfers, stream_.handle));
}

void Step::share_multiprocessors() {
  if (!state_.device.is_gpu() || size() == 1) return;
  for (const char* family : {"matmul", "attention", "attention_backward"}) {
    if (PlanScope::options_for(family) != nullptr) return;
  }
  const int all = gpu_info(state_.device).multiprocessors;
  scope_.emplace("",
                 PlanOptions{.max_multiprocessors = std::max(all - state_.options.multiprocessors, divide_up(all, 2))});
}

std::string terms_of(const Tensor& x) { return fmt::format("{} {}", name_of(x.dtype()), to_string(x.shape())); }

Dims resized(Dims shape, int axis, std::int64_t size) {
  shape[axis] = size;
  return shape;
}

Tensor viewed(const Tensor& x, const Dims& shape) { return {x.data(), x.dtype(), shape, x.device()}; }

void expect_shape(std::string_view operation, std::string_view name, const Tensor& x, const Dims& shape) {
  if (x.shape() != shape) reject("{}: {} is {}; expected {}", operation, name, to_string(x), to_string(shape));
}

void expect_row_major(std::string_view operation, std::string_view name, const Tensor& x) {
  const Tensor dense = viewed(x, x.shape());
  for (int axis = 0; axis < x.rank() && x.element_count() > 0; ++axis) {
    if (x.size(axis) > 1 && x.stride(axis) != dense.stride(axis))
      reject("{}: the strides of {} are {}; expected it row-major", operation, name, to_string(x.strides()));
  }
}

}  // namespace warploom::dist
