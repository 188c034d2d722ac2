// A rule crosses PyTorch's dispatcher as its key. It is traced over stand-ins, whose addresses number its arrays.
#include "rules.hpp"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <bit>

#include "bindings.hpp"

namespace warploom::python {
namespace {

/// Guarded by the GIL.
template <class Mod>
std::map<std::string, Mod, std::less<>>& traced() {
  static auto& rules = *new std::map<std::string, Mod, std::less<>>;
  return rules;
}

/// Gives the key, and the numbers of the arrays in the rule's own order.
template <class Mod>
std::pair<std::string, std::vector<std::size_t>> remember(const Expr& formula) {
  const Mod rule([&](const auto&... /*variables*/) { return formula; });
  std::vector<std::size_t> numbers;
  for (const Tensor& table : rule.tensors()) numbers.push_back(std::bit_cast<std::size_t>(table.data()));
  traced<Mod>().try_emplace(rule.key(), rule);
  return {rule.key(), numbers};
}

template <class Mod>
std::optional<Mod> bound(const Call& call, const std::optional<std::string_view>& key,
                         std::span<const Tensor>& arrays) {
  if (!key || call.needs_dispatcher()) return std::nullopt;
  const auto found = traced<Mod>().find(*key);
  if (found == traced<Mod>().end())
    reject("{}: a rule was traced in another process; expected it to be made in this one", call.operation());
  Mod rule = found->second;
  const std::size_t count = std::min(rule.tensors().size(), arrays.size());
  rule.rebind(arrays.first(count));
  arrays = arrays.subspan(count);
  return rule;
}

}  // namespace

Rules::Rules(Call& call) {
  const auto score_key = call.optional<std::string_view>("score_mod"),
             mask_key = call.optional<std::string_view>("mask_mod");
  const std::vector<Tensor> arrays = call.tensors("an array of a rule");
  std::span<const Tensor> rest = arrays;
  score_mod = bound<ScoreMod>(call, score_key, rest);
  mask_mod = bound<MaskMod>(call, mask_key, rest);
}

void bind_rules(nb::module_& module) {
  module.def("score_rule", remember<ScoreMod>);
  module.def("score_rule_arrays", [](const std::string& key) { return traced<ScoreMod>().at(key).tensors().size(); });
  module.def("mask_rule", remember<MaskMod>);
  module.def("lookup", [](std::size_t number, std::string_view dtype, std::size_t rank,
                          const std::vector<Expr>& indices) {
    return lookup(Tensor(std::bit_cast<void*>(number), dtype_named(dtype), Dims(std::vector<std::int64_t>(rank, 1))),
                  indices);
  });
}

}  // namespace warploom::python
