#pragma once

#include <concepts>
#include <span>

#include "warploom/expr.hpp"
#include "warploom/stream.hpp"

namespace warploom {

/// An element of `table`, for use in a rule. It takes an integer for each of up to four axes. A negative one counts
/// from the end, and one that is still outside reads the last. Of int64, the low 32 bits are read.
WARPLOOM_API Expr lookup(const Tensor& table, const std::vector<Expr>& indices = {});

/// A formula over a score's place, with the tensors that it looks up. The formula is compiled into kernels, numbers
/// included. The tensors are read at each call, so their values, sizes and addresses are free to change.
class WARPLOOM_API Rule {
 public:
  struct Formula;

  /// In the order of their first use.
  std::span<const Tensor> tensors() const { return tensors_; }
  /// Puts others of the same types and ranks in their place.
  void rebind(std::span<const Tensor> tensors);
  /// Equal for rules that differ only in their tensors, in any process.
  const std::string& key() const;
  /// As it was written, over the variables score, batch, head, query and key.
  const Expr& expression() const;
  const Formula& formula() const { return *formula_; }

 protected:
  /// `formula` reads the variables score, batch, head, query and key.
  Rule(const Expr& formula, Expr::Type type);
  static Expr place(const char* name) { return Expr::variable(name, Expr::Type::integer); }

 private:
  const Formula* formula_;
  std::vector<Tensor> tensors_;
};

/// Gives a new score from (score, batch, head, query, key), as FlexAttention's `score_mod` does.
struct ScoreMod : Rule {
  template <std::invocable<Expr, Expr, Expr, Expr, Expr> Function>
  ScoreMod(const Function& function)
      : Rule(function(Expr::variable("score"), place("batch"), place("head"), place("query"), place("key")),
             Expr::Type::real) {}
};

/// Says whether to keep the score at (batch, head, query, key).
struct MaskMod : Rule {
  template <std::invocable<Expr, Expr, Expr, Expr> Function>
  MaskMod(const Function& function)
      : Rule(function(place("batch"), place("head"), place("query"), place("key")), Expr::Type::boolean) {}
};

/// A block mask has a byte for each square of so many queries and keys.
inline constexpr int kMaskBlock = 128;

enum class BlockState : std::uint8_t {
  empty,    ///< Skipped.
  partial,  ///< `mask` and `mask_mod` decide.
  full,     ///< They are not consulted.
};

struct BlockMaskOptions {
  std::optional<Tensor> mask{};  ///< boolean; broadcasts to [batch, head, query, key].
  std::optional<MaskMod> mask_mod{};
};

/// Finds which blocks a mask and a rule leave empty or full. `out` is uint8 [batch, head, query block, key block].
WARPLOOM_API void block_mask(const Tensor& out, std::int64_t queries, std::int64_t keys,
                             const BlockMaskOptions& options, Stream stream = {});

}  // namespace warploom
