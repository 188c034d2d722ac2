// Transfers on NCCL. Its communicators are our own and do not block, which is what NCCL asks of a program that may
// abort them. One carries data. The other compares shapes, so that a rank that is out of step cannot feed a transfer.
#include "dist/nccl_transport.hpp"

#include <chrono>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>

#include "core/fail.hpp"
#include "dist/nccl_api.hpp"
#include "runtime/gpu.hpp"
#include "runtime/handles.hpp"
#include "runtime/optional_library.hpp"

namespace warploom::dist {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;
using Ids = std::array<nccl::UniqueId, 2>;

constexpr std::size_t kTextBytes = 512;
constexpr auto kWatchPeriod = std::chrono::milliseconds(100);

const OptionalLibrary& library() {
  static const OptionalLibrary found = [] {
    OptionalLibrary own("WARPLOOM_NCCL", {"libnccl.so.2"});
    int version = 0;
    if (own.exists()) own.check("ncclGetVersion", &version);
    if (version < nccl::kOldestVersion)
      fail(ErrorKind::unavailable,
           "Ranks on GPUs need NCCL 2.19 or later. Install it, or give its path in WARPLOOM_NCCL");
    return own;
  }();
  return found;
}

void check_status(const char* what, int status) {
  if (status != nccl::kSuccess && status != nccl::kInProgress)
    fail(ErrorKind::driver, "{} failed: {}", what, library().call<const char*>("ncclGetErrorString", status));
}

template <class... Arguments>
void call(const char* name, Arguments... arguments) {
  check_status(name, library().call(name, arguments...));
}

[[noreturn]] void fail_waiting(double seconds) {
  fail(ErrorKind::driver, "Another rank did not answer in {} s: it has died, or is making other calls", seconds);
}

/// Throws if it has failed.
bool is_idle(nccl::Comm comm) {
  int status = 0;
  call("ncclCommGetAsyncError", comm, &status);
  check_status("A transfer between ranks", status);
  return status == nccl::kSuccess;
}

bool has_happened(cuda::Event event) {
  const cuda::Result result = driver().query_event(event);
  if (result != cuda::kNotReady) check(result, "finish a transfer");
  return result == cuda::kSuccess;
}

void poll(double seconds, const std::function<bool()>& is_done) {
  for (const auto start = Clock::now(); !is_done();) {
    const Seconds waited = Clock::now() - start;
    if (waited.count() > seconds) fail_waiting(seconds);
    if (waited > std::chrono::milliseconds(2)) std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
}

Owned<cuda::Event> recorded_on(cuda::Stream stream) {
  auto event = create(driver().create_event, driver().destroy_event, cuda::kEventUntimed);
  check(driver().record_event(event.get(), stream), "record an event");
  return event;
}

Owned<cuda::Stream> new_stream() {
  // CUDA takes any higher priority as its highest. A transfer then gets multiprocessors before the next kernel does.
  return create(driver().create_urgent_stream, driver().destroy_stream, cuda::kStreamNonBlocking, -100);
}

/// Gathers a few bytes from each rank's host, and waits for them.
class Exchanger {
 public:
  Exchanger(int ranks, std::size_t bytes) : ranks_(ranks) {
    void* memory = nullptr;
    check(driver().allocate_host(&memory, bytes * (ranks + 1), cuda::kHostMapped), "allocate host memory");
    memory_.reset(memory);
  }

  std::string gather(nccl::Comm comm, std::string_view own, double seconds) const {
    char* all = static_cast<char*>(memory_.get()) + own.size();
    std::memcpy(memory_.get(), own.data(), own.size());
    call("ncclAllGather", memory_.get(), all, own.size(), nccl::kUint8, comm, stream_.get());
    poll(seconds, [&] { return is_idle(comm); });
    const auto done = recorded_on(stream_.get());
    poll(seconds, [&] { return is_idle(comm) && has_happened(done.get()); });
    return {all, own.size() * ranks_};
  }

 private:
  int ranks_;
  Owned<void*> memory_{nullptr, driver().free_host};
  Owned<cuda::Stream> stream_ = new_stream();
};

int type_of(const Tensor& x) {
  switch (x.dtype()) {
    case f16: return nccl::kFloat16;
    case bf16: return nccl::kBfloat16;
    case f32: return nccl::kFloat32;
    case f64: return nccl::kFloat64;
    default: return nccl::kInt32;
  }
}

std::size_t count_of(const Tensor& x) { return x.element_count(); }
std::size_t bytes_of(const Tensor& x) { return count_of(x) * size_of(x.dtype()); }

class NcclTransport final : public Transport, public std::enable_shared_from_this<NcclTransport> {
 public:
  NcclTransport(const NcclPlace& place, const CommunicatorOptions& options)
      : gpu_(Gpu::of(place.device)), size_(place.size), seconds_(options.timeout_seconds) {
    Ids ids{};
    if (place.id.size() != sizeof ids)
      reject("Communicator: the id has {} bytes; expected {}", place.id.size(), sizeof ids);
    std::memcpy(ids.data(), place.id.data(), sizeof ids);
    guarded([&] {
      for (const int i : {kData, kControl}) {
        nccl::Config config{.most_blocks = i == kData ? options.multiprocessors : 1};
        call("ncclCommInitRankConfig", &comms_[i], size_, ids[i], place.rank, &config);
        poll(seconds_, [&] { return is_idle(comms_[i]); });
      }
    });
    watcher_ = std::jthread([this](const std::stop_token& stop) { watch(stop); });
  }

  ~NcclTransport() override {
    watcher_ = {};
    quietly([&] {
      poll(seconds_, [&] { return has_caught_up(); });
      for (nccl::Comm& comm : comms_) {
        call("ncclCommFinalize", comm);
        poll(seconds_, [&] { return is_idle(comm); });
        call("ncclCommDestroy", std::exchange(comm, nullptr));
      }
    });
  }

  std::function<void()> start(std::span<const Transfer> transfers, CUstream_st* stream) override {
    std::shared_ptr<cuda::EventHandle> done;
    guarded([&] {
      check(driver().wait_for_event(stream_.get(), recorded_on(stream).get(), 0), "order a transfer");
      call("ncclGroupStart");
      // An error inside a group comes from its end too.
      for (const Transfer& transfer : transfers) queue(transfer);
      call("ncclGroupEnd");
      poll(seconds_, [&] { return is_idle(comms_[kData]); });
      done = recorded_on(stream_.get());
      int is_captured = 0;
      check(driver().capture_status(stream_.get(), &is_captured), "examine a stream");
      if (is_captured == 0) {
        if (unfinished_.empty()) last_progress_ = Clock::now();
        unfinished_.push_back(done);
      }
    });
    return [this, done, stream] {
      const ContextScope context(gpu_);
      check(driver().wait_for_event(stream, done.get(), 0), "wait for a transfer");
    };
  }

  std::vector<std::string> compare(const std::string& text) override {
    std::string own = text.substr(0, kTextBytes - 1), all;
    own.resize(kTextBytes);
    guarded([&] { all = exchanger_.gather(comms_[kControl], own, seconds_); });
    std::vector<std::string> texts;
    texts.reserve(size_);
    for (int rank = 0; rank < size_; ++rank) texts.emplace_back(&all[rank * kTextBytes]);
    return texts;
  }

  /// The memory outlives the communicators, whose end undoes its registration.
  std::shared_ptr<void> allocate(std::size_t bytes, Device /*device*/) override {
    void *memory = nullptr, *registration = nullptr;
    guarded([&] {
      call("ncclMemAlloc", &memory, bytes);
      blocks_.emplace_back(memory, [](void* own) { library().call("ncclMemFree", own); });
      call("ncclCommRegister", comms_[kData], memory, bytes, &registration);
      poll(seconds_, [&] { return is_idle(comms_[kData]); });
    });
    return {shared_from_this(), memory};
  }

  void synchronize() override {
    guarded([&] { poll(HUGE_VAL, [&] { return has_caught_up(); }); });
  }

 private:
  static constexpr int kData = 0, kControl = 1;

  void queue(const Transfer& transfer) const {
    const auto& [kind, out, in, to, from] = transfer;
    const auto send = [&](const char* name, auto... arguments) {
      library().call(name, arguments..., comms_[kData], stream_.get());
    };
    switch (kind) {
      case Transfer::Kind::exchange:
        send("ncclSend", in.data(), bytes_of(in), nccl::kUint8, to);
        return send("ncclRecv", out.data(), bytes_of(out), nccl::kUint8, from);
      case Transfer::Kind::all_gather: return send("ncclAllGather", in.data(), out.data(), bytes_of(in), nccl::kUint8);
      case Transfer::Kind::reduce_scatter:
        return send("ncclReduceScatter", in.data(), out.data(), count_of(out), type_of(in), nccl::kSum);
      default:
        return send("ncclAllReduce", in.data(), out.data(), count_of(in), type_of(in),
                    kind == Transfer::Kind::sum ? nccl::kSum : nccl::kMax);
    }
  }

  /// Any failure ends the communicators, which lets their kernels exit, and is thrown again by every later call.
  void guarded(const std::function<void()>& work) {
    const std::scoped_lock lock(mutex_);
    if (failure_) std::rethrow_exception(failure_);
    const ContextScope context(gpu_);
    const RelaxedCaptureScope relaxed;
    try {
      work();
    } catch (const Error&) {
      failure_ = std::current_exception();
      for (nccl::Comm& comm : comms_) {
        if (comm != nullptr) library().call("ncclCommAbort", std::exchange(comm, nullptr));
      }
      throw;
    }
  }

  bool quietly(const std::function<void()>& work) {
    try {
      guarded(work);
      return true;
    } catch (const Error&) {
      return false;
    }
  }

  bool has_caught_up() {
    is_idle(comms_[kData]);
    for (; !unfinished_.empty() && has_happened(unfinished_.front().get()); unfinished_.pop_front())
      last_progress_ = Clock::now();
    if (!unfinished_.empty() && Seconds(Clock::now() - last_progress_).count() > seconds_) fail_waiting(seconds_);
    return unfinished_.empty();
  }

  /// The caller may be waiting on its own stream, and only an abort can end that.
  void watch(const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any stopped;
    while (!stopped.wait_for(lock, stop, kWatchPeriod, [&] { return stop.stop_requested(); })) {
      if (!quietly([&] { has_caught_up(); })) return;
    }
  }

  const Gpu& gpu_;
  int size_;
  double seconds_;
  Owned<cuda::Stream> stream_ = new_stream();
  Exchanger exchanger_{size_, kTextBytes};
  std::vector<std::shared_ptr<void>> blocks_;
  std::array<nccl::Comm, 2> comms_{};
  std::mutex mutex_;
  std::exception_ptr failure_;
  std::deque<std::shared_ptr<cuda::EventHandle>> unfinished_;
  Clock::time_point last_progress_;
  std::jthread watcher_;
};

}  // namespace

std::string new_nccl_id() {
  Ids ids{};
  for (nccl::UniqueId& id : ids) call("ncclGetUniqueId", &id);
  return {reinterpret_cast<const char*>(ids.data()), sizeof ids};
}

NcclPlace place_in(ncclComm* comm, double timeout_seconds) {
  if (comm == nullptr) reject("Communicator: the ncclComm_t is null");
  NcclPlace place{};
  call("ncclCommUserRank", comm, &place.rank);
  call("ncclCommCount", comm, &place.size);
  call("ncclCommCuDevice", comm, &place.device.gpu_index);
  const ContextScope context(Gpu::of(place.device));
  const std::string own = place.rank == 0 ? new_nccl_id() : std::string(sizeof(Ids), 0);
  auto exchanger = std::make_unique<Exchanger>(place.size, own.size());
  try {
    place.id = exchanger->gather(comm, own, timeout_seconds).substr(0, own.size());
  } catch (const Error&) {
    // Freeing its memory would wait for a kernel that only the owner of `comm` can abort.
    std::ignore = exchanger.release();
    throw;
  }
  return place;
}

std::shared_ptr<Transport> nccl_transport(const NcclPlace& place, const CommunicatorOptions& options) {
  if (!place.device.is_gpu()) reject("Communicator: the device is the CPU; NCCL needs a GPU");
  library();
  const ContextScope context(Gpu::of(place.device));
  return std::make_shared<NcclTransport>(place, options);
}

}  // namespace warploom::dist
