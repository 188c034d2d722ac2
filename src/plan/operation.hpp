#pragma once

#include <array>
#include <cstring>
#include <optional>
#include <span>
#include <type_traits>
#include <vector>

#include "warploom/system.hpp"

namespace warploom {

class Engine;

/// All that an engine may look at when it chooses and generates kernels, as plain bytes. Calls with equal signatures
/// share a plan, so lengths, batch sizes, strides and addresses stay out of it.
class Signature {
 public:
  template <class Traits>
  explicit Signature(const Traits& traits) {
    static_assert(std::has_unique_object_representations_v<Traits>, "padding would make equal traits differ");
    static_assert(sizeof(Traits) <= sizeof bytes_);
    std::memcpy(bytes_.data(), &traits, sizeof traits);
  }

  std::string_view bytes() const { return {bytes_.data(), bytes_.size()}; }
  // NOLINTNEXTLINE(modernize-use-nullptr): it misreads the comparison that the compiler writes.
  friend auto operator<=>(const Signature&, const Signature&) = default;

 private:
  std::array<char, 96> bytes_{};
};

/// What all calls of one operation have in common.
struct Family {
  const char* name;
  std::span<const Engine* const> engines;  ///< In order of preference.
};

/// Where a call stands in the tuning store. A result holds for nearby `rows`, and for exactly the `others`.
struct TuningSizes {
  std::int64_t rows;
  std::array<std::int64_t, 4> others;
  // NOLINTNEXTLINE(modernize-use-nullptr)
  friend auto operator<=>(const TuningSizes&, const TuningSizes&) = default;
};

/// One call whose arguments have been checked.
class Operation {
 public:
  virtual ~Operation() = default;

  virtual const Family& family() const = 0;
  virtual Device device() const = 0;
  virtual Signature signature() const = 0;
  /// Calls of different size classes favour different engines, though a plan made for one runs them all.
  virtual int size_class(const GpuInfo& /*gpu*/) const { return 0; }
  /// The signature in words, for logs and errors.
  virtual std::string describe() const = 0;
  /// Whether there is nothing to write.
  virtual bool empty() const = 0;
  /// Computes the result from CPU tensors.
  virtual void run_reference() const = 0;

  /// Nothing, if the call is not to be tuned, or to use what was.
  virtual std::optional<TuningSizes> tuning_sizes() const { return std::nullopt; }
  /// The part of the signature that a tuning result is kept under.
  virtual std::string describe_for_tuning() const { return describe(); }
  /// What every engine writes alike. Each has up to four axes.
  virtual std::vector<Tensor> results() const { return {}; }
  virtual bool reads_results() const { return false; }
};

}  // namespace warploom
