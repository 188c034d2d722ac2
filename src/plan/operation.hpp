#pragma once

#include <array>
#include <cstring>
#include <span>
#include <type_traits>

#include "warploom/tensor.hpp"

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
  friend bool operator==(const Signature&, const Signature&) = default;

 private:
  std::array<char, 96> bytes_{};
};

/// What all calls of one operation have in common.
struct Family {
  const char* name;
  std::span<const Engine* const> engines;  ///< In order of preference.
};

/// One call whose arguments have been checked.
class Operation {
 public:
  virtual ~Operation() = default;

  virtual const Family& family() const = 0;
  virtual Device device() const = 0;
  virtual Signature signature() const = 0;
  /// Calls of different size classes favour different engines, though a plan made for one runs them all.
  virtual int size_class() const { return 0; }
  /// The signature in words, for logs and errors.
  virtual std::string describe() const = 0;
  /// Whether there is nothing to write.
  virtual bool empty() const = 0;
  /// Computes the result from CPU tensors.
  virtual void run_reference() const = 0;
};

}  // namespace warploom
