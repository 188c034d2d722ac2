#include "dist/nccl_transport.hpp"
#include "dist/step.hpp"
#include "warploom/array.hpp"

namespace warploom {
namespace {

using namespace dist;

void check_options(int rank, int size, const CommunicatorOptions& options) {
  if (rank < 0 || rank >= size) reject("Communicator: it is rank {} of {}; expected 0 up to the size", rank, size);
  if (!(options.timeout_seconds > 0) || options.multiprocessors < 1 || options.chunks < 1)
    reject("Communicator: the timeout is {}, multiprocessors is {} and chunks is {}; expected all to be positive",
           options.timeout_seconds, options.multiprocessors, options.chunks);
}

Communicator joined(const NcclPlace& place, const CommunicatorOptions& options) {
  check_options(place.rank, place.size, options);
  return {nccl_transport(place, options), place.rank, place.size, place.device, options};
}

}  // namespace

std::shared_ptr<void> Transport::allocate(std::size_t bytes, Device device) {
  const auto array = std::make_shared<Array>(u8, Dims{static_cast<std::int64_t>(bytes)}, device);
  return {array, array->data()};
}

Communicator::Communicator(ncclComm* comm, const CommunicatorOptions& options)
    : Communicator(joined(place_in(comm, options.timeout_seconds), options)) {}

Communicator::Communicator(const std::string& id, int rank, int size, Device device, const CommunicatorOptions& options)
    : Communicator(joined({id, rank, size, device}, options)) {}

Communicator::Communicator(std::shared_ptr<Transport> transport, int rank, int size, Device device,
                           const CommunicatorOptions& options)
    : state_(std::make_shared<State>(State{std::move(transport), rank, size, device, options})) {
  check_options(rank, size, options);
  if (!state_->transport) reject("Communicator: the transport is null");
}

std::string Communicator::new_id() { return new_nccl_id(); }
int Communicator::rank() const { return state_->rank; }
int Communicator::size() const { return state_->size; }
void Communicator::synchronize() const { state_->transport->synchronize(); }

void collective(const Communicator& ranks, Transfer::Kind kind, const Tensor& out, const Tensor& x,
                const std::function<void()>& beside, Stream stream) {
  using enum Transfer::Kind;
  if (kind == exchange || kind > max)
    reject("collective: the kind is {}; expected a collective one", static_cast<int>(kind));
  const char* name = std::array{"all_gather", "reduce_scatter", "sum", "max"}[static_cast<int>(kind) - 1];
  if (kind <= reduce_scatter) {
    const Tensor& part = kind == all_gather ? x : out;
    if (part.rank() == 0) reject("{}: a rank's part is {}; expected at least one axis", name, to_string(part));
    expect_shape(name, "the whole", kind == all_gather ? out : x,
                 resized(part.shape(), 0, part.size(0) * ranks.size()));
  } else {
    expect_shape(name, "out", out, x.shape());
  }
  const bool can_add = is_floating(x.dtype()) || x.dtype() == i32;
  if (out.dtype() != x.dtype() || out.device() != x.device() || (kind != all_gather && !can_add))
    reject("{}: x is {} and out is {}; expected one device and one type, which to reduce is floating or int32", name,
           to_string(x), to_string(out));
  expect_row_major(name, "x", x);
  expect_row_major(name, "out", out);
  Step step(ranks, name, x, terms_of(x), stream);
  Pending pending = step.start({{kind, out, x}});
  if (beside) {
    step.share_multiprocessors();
    beside();
  }
  pending.wait();
}

}  // namespace warploom
