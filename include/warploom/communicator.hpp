// Ranks that work together, one to a GPU. Every rank makes the same calls in the same order, with equal shapes unless a
// function says otherwise. A communicator serves one thread at a time, and streams that are ordered with each other.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "warploom/stream.hpp"

struct ncclComm;  // What ncclComm_t points to.

namespace warploom {

/// Both tensors are row-major.
struct Transfer {
  enum class Kind : std::uint8_t {
    exchange,        ///< `in` goes to rank `to`, and `out` comes from rank `from`.
    all_gather,      ///< `out` is every rank's `in`, in order.
    reduce_scatter,  ///< `out` is this rank's part of the sum of `in`.
    sum,             ///< Over all ranks. The two tensors may be the same.
    max,
  };
  Kind kind;
  Tensor out, in;
  int to = 0, from = 0;
};

/// What moves the data. Warploom brings NCCL's; another serves the CPU, or tests.
class WARPLOOM_API Transport {
 public:
  virtual ~Transport() = default;
  /// Starts these together, after what is queued on `stream`. The result makes `stream` wait for them.
  virtual std::function<void()> start(std::span<const Transfer> transfers, CUstream_st* stream) = 0;
  /// Waits for every rank's text, apart from any transfers. A text has under 512 bytes.
  virtual std::vector<std::string> compare(const std::string& text) = 0;
  /// Memory that suits transfers, aligned to 16 bytes.
  virtual std::shared_ptr<void> allocate(std::size_t bytes, Device device);
  /// Waits for all transfers, and throws if one has failed.
  virtual void synchronize() {}
};

struct CommunicatorOptions {
  /// How long NCCL may wait for another rank. After that, and after any error of NCCL's, results are undefined and
  /// every further call throws.
  double timeout_seconds = 300;
  int multiprocessors = 16;  ///< For NCCL. Kernels that run beside a transfer leave them free.
  int chunks = 4;            ///< Of `linear_all_reduce`.
  /// Ranks compare their shapes when they first meet them, which makes the host wait. This does so at every call.
  bool compares_every_call = false;
};

/// Copies share one state. Making one, and destroying the last copy, are collective.
class WARPLOOM_API Communicator {
 public:
  /// Has the ranks and the GPUs of `comm`, which it uses only here.
  explicit Communicator(ncclComm* comm, const CommunicatorOptions& options = {});
  /// With no `ncclComm_t`: one rank calls `new_id`, and sends the bytes to the others.
  Communicator(const std::string& id, int rank, int size, Device device, const CommunicatorOptions& options = {});
  Communicator(std::shared_ptr<Transport> transport, int rank, int size, Device device,
               const CommunicatorOptions& options = {});
  static std::string new_id();

  int rank() const;
  int size() const;
  /// Waits for all transfers, and throws if one has failed. Call it before you trust results that leave the job.
  void synchronize() const;

  struct State;
  State& state() const { return *state_; }

 private:
  std::shared_ptr<State> state_;
};

/// A collective of row-major tensors, joined or split along their first axis. What `beside` queues on the stream runs
/// at the same time, and may touch neither tensor but to read `x`.
WARPLOOM_API void collective(const Communicator& ranks, Transfer::Kind kind, const Tensor& out, const Tensor& x,
                             const std::function<void()>& beside = {}, Stream stream = {});

}  // namespace warploom
