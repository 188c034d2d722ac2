// What every operation across ranks does: agree on shapes, take staging memory, and start transfers.
#pragma once

#include <set>
#include <utility>

#include "core/fail.hpp"
#include "warploom/communicator.hpp"
#include "warploom/tuning.hpp"

namespace warploom {

struct Communicator::State {
  struct Block {
    std::shared_ptr<void> memory;
    std::size_t bytes;
  };
  struct Mark {
    std::size_t block = 0, offset = 0;
  };

  std::shared_ptr<Transport> transport;
  int rank, size;
  Device device;
  CommunicatorOptions options;
  std::set<std::string> agreed{};
  /// A stack of staging memory. No block is freed early, since a CUDA graph may hold its address.
  std::vector<Block> blocks{};
  Mark top{};
};

namespace dist {

/// Transfers under way. An exception must not free their tensors, so the destructor waits too.
class Pending {
 public:
  explicit Pending(std::function<void()> wait = {}) : wait_(std::move(wait)) {}
  Pending(Pending&& other) noexcept : wait_(std::exchange(other.wait_, {})) {}
  Pending& operator=(Pending&& other) noexcept {
    std::swap(wait_, other.wait_);
    return *this;
  }
  ~Pending();

  void wait() {
    if (wait_) std::exchange(wait_, {})();
  }

 private:
  std::function<void()> wait_;
};

/// One call on one rank.
class Step {
 public:
  /// Throws on every rank unless all have the same `operation` and `terms`. Checks that could fail on one rank alone
  /// come before it.
  Step(const Communicator& ranks, std::string_view operation, const Tensor& any, std::string_view terms, Stream stream);
  ~Step() { state_.top = mark_; }
  Step(const Step&) = delete;
  Step& operator=(const Step&) = delete;

  int rank() const { return state_.rank; }
  int size() const { return state_.size; }
  /// The rank so many places on, or back.
  int peer(int distance) const { return (rank() + distance + size()) % size(); }

  /// Row-major, until the step ends.
  Tensor stage(DType dtype, const Dims& shape);
  Tensor stage_like(const Tensor& x) { return stage(x.dtype(), x.shape()); }
  Tensor staged_copy(const Tensor& x);
  /// These convert between types.
  void copy(const Tensor& to, const Tensor& from) const;
  void add(const Tensor& total, const Tensor& part) const;
  [[nodiscard]] Pending start(const std::vector<Transfer>& transfers) const;
  /// From now on, products and attention leave NCCL's multiprocessors free, unless the caller has a `PlanScope`.
  void share_multiprocessors();

 private:
  Communicator::State& state_;
  Communicator::State::Mark mark_;
  Stream stream_;
  std::optional<PlanScope> scope_;
};

/// Its type and shape.
std::string terms_of(const Tensor& x);
/// `shape` with another size along one axis.
Dims resized(Dims shape, int axis, std::int64_t size);
/// The start of `x`'s memory, as a row-major tensor.
Tensor viewed(const Tensor& x, const Dims& shape);
void expect_shape(std::string_view operation, std::string_view name, const Tensor& x, const Dims& shape);
void expect_row_major(std::string_view operation, std::string_view name, const Tensor& x);

}  // namespace dist
}  // namespace warploom
