#pragma once

#include <array>
#include <bit>

#include "warploom/attention_rules.hpp"

namespace warploom {

/// There is one for each distinct formula, and it lasts as long as the process.
struct Rule::Formula {
  Expr written;
  Expr body;  ///< Its lookups hold only the place, type and rank of their tensor.
  std::string key;
  int tables;
  std::array<bool, 3> reads;  ///< The batch, the head and the query.
};

namespace attention_ops {

/// A formula as part of a signature. Null if there is none.
class RuleId {
 public:
  RuleId() = default;
  template <class Mod>
  explicit RuleId(const std::optional<Mod>& rule) : bytes_(std::bit_cast<Bytes>(rule ? &rule->formula() : nullptr)) {}

  const Rule::Formula* operator->() const { return std::bit_cast<const Rule::Formula*>(bytes_); }
  explicit operator bool() const { return operator->() != nullptr; }
  int tables() const { return *this ? (*this)->tables : 0; }

 private:
  using Bytes = std::array<std::byte, sizeof(void*)>;  // A pointer's alignment would pad the signature.
  Bytes bytes_{};
};

}  // namespace attention_ops
}  // namespace warploom
