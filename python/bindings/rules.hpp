#pragma once

#include "call.hpp"
#include "warploom/attention_rules.hpp"

namespace warploom::python {

/// Reads the keys of a score rule and a mask rule, and then the list of the arrays that they look up.
struct Rules {
  explicit Rules(Call& call);

  std::optional<ScoreMod> score_mod;
  std::optional<MaskMod> mask_mod;
};

}  // namespace warploom::python
